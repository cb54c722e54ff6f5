//! A trail: one origin's records, in append-only, checksummed segment files in one folder.
//!
//! One [`Appender`] writes, any number of [`Reader`]s follow, and another thread calls
//! [`Trail::sync`] to fsync for all of them. A record can be read once it is whole, and survives a
//! crash once it is durable. Always `start <= durable_end <= end`, unless nothing is durable yet.
//!
//! All calls do blocking I/O. Only [`Reader::next_record`] holds more than one chunk in memory.
//! The caller sees to it that one process at a time opens a folder for writing.

mod appender;
mod error;
mod folder;
mod format;
mod reader;
mod recovery;
mod segment;
mod store;
mod trail;

pub use appender::Appender;
pub use error::{Damage, TrailError};
pub use reader::Reader;
pub use trail::{Extent, Trail};
