//! Frames on a QUIC stream.

use futures_util::StreamExt;
use quinn::{Connection, RecvStream, SendStream, VarInt};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use toklat_protocol::{Frame, MAX_FRAME_BYTES};

#[derive(Debug, Clone, thiserror::Error)]
pub enum LinkError {
    /// The other side sent what it must not. Nothing more on that connection is trusted.
    #[error("protocol violation: {0}")]
    Violation(String),
    #[error("{0}")]
    Broken(String),
}

impl LinkError {
    pub fn violation(what: &str) -> LinkError {
        LinkError::Violation(what.to_owned())
    }

    pub fn broken(cause: impl std::fmt::Display) -> LinkError {
        LinkError::Broken(cause.to_string())
    }

    /// Closes the connection if this is a violation.
    pub fn enforce(&self, connection: &Connection) {
        if let (LinkError::Violation(what), None) = (self, connection.close_reason()) {
            tracing::warn!(peer = %connection.remote_address(), "closing the connection: {self}");
            metrics::counter!("toklat_protocol_violations_total").increment(1);
            connection.close(VarInt::from_u32(1), what.as_bytes());
        }
    }
}

pub struct FrameSender(SendStream);

pub struct FrameReceiver {
    frames: FramedRead<RecvStream, LengthDelimitedCodec>,
    connection: Connection,
}

pub async fn open_stream(
    connection: &Connection,
) -> Result<(FrameSender, FrameReceiver), LinkError> {
    connection.open_bi().await.map(|stream| framed(connection, stream)).map_err(LinkError::broken)
}

pub async fn accept_stream(
    connection: &Connection,
) -> Result<(FrameSender, FrameReceiver), LinkError> {
    connection.accept_bi().await.map(|stream| framed(connection, stream)).map_err(LinkError::broken)
}

fn framed(
    connection: &Connection,
    (send, receive): (SendStream, RecvStream),
) -> (FrameSender, FrameReceiver) {
    let codec = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
    (
        FrameSender(send),
        FrameReceiver { frames: FramedRead::new(receive, codec), connection: connection.clone() },
    )
}

impl FrameSender {
    /// Waits while the other side's window is full, which is all the back-pressure there is.
    pub async fn send(&mut self, frame: &Frame) -> Result<(), LinkError> {
        let body = frame.encode();
        let length = (body.len() as u32).to_be_bytes().to_vec().into();
        self.0.write_all_chunks(&mut [length, body]).await.map_err(LinkError::broken)
    }

    pub fn finish(&mut self) {
        // This fails only if the stream has ended already.
        self.0.finish().ok();
    }

    /// Resolves when the other side no longer listens.
    pub async fn abandoned(&self) {
        self.0.stopped().await.ok();
    }
}

impl FrameReceiver {
    /// `None` at the end of the stream. Loses nothing if it is cancelled. A bad frame closes the
    /// connection at once, so that its sender never sees the stream end as if all were well.
    pub async fn receive(&mut self) -> Result<Option<Frame>, LinkError> {
        self.next_frame().await.inspect_err(|error| error.enforce(&self.connection))
    }

    async fn next_frame(&mut self) -> Result<Option<Frame>, LinkError> {
        match self.frames.next().await {
            None => Ok(None),
            Some(Ok(bytes)) => Frame::decode(bytes.freeze())
                .map(Some)
                .map_err(|error| LinkError::Violation(format!("a corrupt frame: {error}"))),
            Some(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => {
                Err(LinkError::Violation(format!("a frame of over {MAX_FRAME_BYTES} bytes")))
            }
            Some(Err(error)) => Err(match error.get_ref().and_then(|inner| inner.source()) {
                Some(cause) => LinkError::broken(cause),
                None => LinkError::broken(error),
            }),
        }
    }
}
