//! What travels on a QUIC stream. Each frame is led by its length (four bytes, big-endian).
//!
//! The side that opens a stream says what it is for: `Subscribe`, or a request in `Admin` frames.

use bytes::Bytes;

use crate::chunk::MAX_CHUNK_BYTES;
use crate::encoding::{DecodeError, Input, put_fields};
use crate::{Chunk, Clock, Frontiers, Origin};

/// The version of this protocol, agreed in the TLS handshake.
pub const ALPN: &[u8] = b"toklat/1";
pub const MAX_FRAME_BYTES: usize = MAX_CHUNK_BYTES + 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Frame {
    /// Send me the records of `origin` that end above `after`, and go on as more arrive.
    Subscribe {
        origin: Origin,
        after: Clock,
    },
    Chunk(Chunk),
    /// Both sides of a subscription say how much of that trail they have fsynced, and pass on
    /// the highest committed watermark that they know of each site.
    Progress {
        durable: Clock,
        watermarks: Frontiers,
    },
    /// Why the subscription ends.
    Refusal(String),
    /// A piece of an operator's request or its answer. The sender's last piece ends the stream.
    Admin(Bytes),
}

const SUBSCRIBE: u8 = 1;
const CHUNK: u8 = 2;
const PROGRESS: u8 = 3;
const REFUSAL: u8 = 4;
const ADMIN: u8 = 5;

impl Frame {
    /// Without the length.
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        match self {
            Frame::Subscribe { origin, after } => put_fields(&mut out, &(SUBSCRIBE, origin, after)),
            Frame::Progress { durable, watermarks } => {
                put_fields(&mut out, &(PROGRESS, durable, watermarks));
            }
            Frame::Refusal(reason) => out = [&[REFUSAL], reason.as_bytes()].concat(),
            Frame::Chunk(chunk) => out = [&[CHUNK], &chunk.as_bytes()[..]].concat(),
            Frame::Admin(piece) => out = [&[ADMIN], &piece[..]].concat(),
        }
        out.into()
    }

    pub fn decode(bytes: Bytes) -> Result<Frame, DecodeError> {
        let mut input = Input(&bytes);
        Ok(match input.byte()? {
            SUBSCRIBE => {
                let (origin, after) = input.fields("subscription")?;
                Frame::Subscribe { origin, after }
            }
            PROGRESS => {
                let (durable, watermarks) = input.fields("progress report")?;
                Frame::Progress { durable, watermarks }
            }
            REFUSAL => Frame::Refusal(String::from_utf8_lossy(input.0).into_owned()),
            CHUNK => Frame::Chunk(Chunk::parse(bytes.slice(1..))?),
            ADMIN => Frame::Admin(bytes.slice(1..)),
            _ => return Err(DecodeError::Malformed("frame")),
        })
    }
}
