//! What nodes store and say to each other: logical change records (LCRs), their values and
//! stamps, and the encodings for trails and the wire. Nothing here does I/O.
//!
//! One origin's transactions are packed into *records*. A record holds whole transactions and is
//! cut into compressed, checksummed [`Chunk`]s, which are stored and sent unchanged.

mod chunk;
mod decoder;
mod encoding;
mod lcr;
mod marker;
mod record;
mod stamp;
mod table;
mod value;
mod wire;

pub use chunk::{CHUNK_PAYLOAD_BYTES, Checkpoint, Chunk, MAX_CHUNK_BYTES, Witness};
pub use decoder::{RecordDecoder, decode_record};
pub use encoding::{DecodeError, Stored};
pub use lcr::{Edit, Lcr, LogPosition, Part, TrailPosition, Transaction, TransactionHeader};
pub use marker::Marker;
pub use record::{RecordEncoder, pack_transaction, unpack_transaction};
pub use stamp::{Clock, Frontiers, Origin, Stamp};
pub use table::{
    Catalog, ColumnGroup, Equality, Handler, KeyColumn, OnDelete, Shape, TableName, TableRules,
};
pub use value::{Row, Value, Values};
pub use wire::{ALPN, Frame, MAX_FRAME_BYTES};
