//! One request and its answer on one QUIC stream.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use toklat_protocol::{CHUNK_PAYLOAD_BYTES, Frame};

use super::api::{AdminError, Request};
use crate::net::{FrameReceiver, FrameSender, LinkError, open_stream};

pub const MOST_REQUEST_BYTES: usize = 16 << 20;
const MOST_ANSWER_BYTES: usize = 1 << 30;

pub async fn call<T: DeserializeOwned>(
    connection: &quinn::Connection,
    request: &Request,
) -> Result<Result<T, AdminError>, LinkError> {
    let (mut sender, mut receiver) = open_stream(connection).await?;
    send(&mut sender, request).await?;
    receive(&mut receiver, Bytes::new(), MOST_ANSWER_BYTES).await
}

pub async fn send(sender: &mut FrameSender, message: &impl Serialize) -> Result<(), LinkError> {
    let json = Bytes::from(serde_json::to_vec(message).expect("messages are plain data"));
    for piece in json.chunks(CHUNK_PAYLOAD_BYTES) {
        sender.send(&Frame::Admin(json.slice_ref(piece))).await?;
    }
    sender.finish();
    Ok(())
}

/// `first` is the piece that has been read already.
pub async fn receive<T: DeserializeOwned>(
    receiver: &mut FrameReceiver,
    first: Bytes,
    most_bytes: usize,
) -> Result<T, LinkError> {
    let mut json = first.to_vec();
    while let Some(frame) = receiver.receive().await? {
        match frame {
            Frame::Admin(piece) if json.len() + piece.len() <= most_bytes => json.extend(piece),
            Frame::Admin(_) => return Err(LinkError::violation("a message is too long")),
            _ => return Err(LinkError::violation("an unexpected frame")),
        }
    }
    serde_json::from_slice(&json)
        .map_err(|error| LinkError::Violation(format!("a message is not understood: {error}")))
}
