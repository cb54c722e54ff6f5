//! The encoding of transactions inside a record.
//!
//! A record is a run of entries, each led by a kind byte, and needs nothing outside itself: it
//! defines a shape or `seen` before the first use. Numbers in `BEGIN` are differences from the
//! transaction before, which makes them short.

use std::sync::Arc;

use bytes::Bytes;

use crate::chunk::CHUNK_PAYLOAD_BYTES;
use crate::encoding::{DecodeError, Input, put_fields, put_signed, put_sized, put_unsigned};
use crate::{
    Checkpoint, Chunk, Clock, Edit, Frontiers, Lcr, LogPosition, Origin, Row, Shape, Transaction,
    TransactionHeader,
};

const SHAPE: u8 = 1;
const SEEN: u8 = 2;
const BEGIN: u8 = 3;
const BEGIN_GROUP: u8 = 4;
const TAG: u8 = 5;
/// Raises the clock within a group.
const TICK: u8 = 6;
const INSERT: u8 = 7;
const UPDATE: u8 = 8;
const DELETE: u8 = 9;
const TRUNCATE: u8 = 10;

/// The numbers that the next `BEGIN` is relative to.
#[derive(Debug, Default)]
struct Previous {
    clock: u64,
    id: u64,
    position: u64,
}

/// Encodes one origin's transactions as they come, record after record, holding about one chunk.
#[derive(Debug)]
pub struct RecordEncoder {
    origin: Origin,
    after: Clock,
    payload: Vec<u8>,
    chunks_cut: u32,
    shapes: Vec<Arc<Shape>>,
    seen: Option<Arc<Frontiers>>,
    previous: Previous,
}

impl RecordEncoder {
    /// `after` is where the origin's trail ends.
    pub fn new(origin: Origin, after: Clock) -> Self {
        RecordEncoder {
            origin,
            after,
            payload: Vec::new(),
            chunks_cut: 0,
            shapes: Vec::new(),
            seen: None,
            previous: Previous::default(),
        }
    }

    /// The size of the open record, before compression.
    pub fn record_bytes(&self) -> usize {
        self.chunks_cut as usize * CHUNK_PAYLOAD_BYTES + self.payload.len()
    }

    /// `clock` is that of the first LCR.
    pub fn begin(&mut self, clock: Clock, header: &TransactionHeader, seen: &Arc<Frontiers>) {
        let out = &mut self.payload;
        if self.seen.as_ref() != Some(seen) {
            out.push(SEEN);
            put_fields(out, seen);
            self.seen = Some(seen.clone());
        }
        out.push(if header.is_group { BEGIN_GROUP } else { BEGIN });
        put_unsigned(out, clock.0 - self.previous.clock);
        put_signed(out, header.commit_time.0.wrapping_sub(clock.0) as i64);
        put_signed(out, header.id.wrapping_sub(self.previous.id) as i64);
        put_signed(out, header.position.0.wrapping_sub(self.previous.position) as i64);
        self.previous = Previous { clock: clock.0, id: header.id, position: header.position.0 };
        if let Some(tag) = &header.tag {
            out.push(TAG);
            put_sized(out, tag.as_bytes());
        }
    }

    /// Each row is what `Value::encode` wrote, one value for each column of `shape`.
    pub fn lcr(&mut self, clock: Clock, shape: &Arc<Shape>, edit: &Edit<&[u8]>) {
        let out = &mut self.payload;
        if clock.0 != self.previous.clock {
            out.push(TICK);
            put_unsigned(out, clock.0 - self.previous.clock);
            self.previous.clock = clock.0;
        }
        let known = self.shapes.iter().rposition(|known| Arc::ptr_eq(known, shape));
        let shape_number = known.unwrap_or_else(|| {
            out.push(SHAPE);
            put_fields(out, shape);
            self.shapes.push(shape.clone());
            self.shapes.len() - 1
        });
        out.push(match edit {
            Edit::Insert { .. } => INSERT,
            Edit::Update { .. } => UPDATE,
            Edit::Delete { .. } => DELETE,
            Edit::Truncate => TRUNCATE,
        });
        put_unsigned(out, shape_number as u64);
        for row in edit.before().into_iter().chain(edit.after()) {
            out.extend_from_slice(row);
        }
    }

    /// Adds a whole transaction.
    pub fn transaction(&mut self, transaction: &Transaction) {
        self.begin(transaction.stamp().clock, &transaction.header, &transaction.seen);
        for lcr in &transaction.lcrs {
            self.lcr(lcr.clock, &lcr.shape, &lcr.edit.map(Row::as_bytes));
        }
    }

    /// Takes the chunks that are full. The record stays open.
    pub fn cut_full_chunks(&mut self) -> Vec<Chunk> {
        let full = self.payload.chunks_exact(CHUNK_PAYLOAD_BYTES).zip(self.chunks_cut..);
        let chunks: Vec<Chunk> = full
            .map(|(payload, index)| Chunk::pack(self.origin, self.after, index, payload, None))
            .collect();
        self.payload.drain(..chunks.len() * CHUNK_PAYLOAD_BYTES);
        self.chunks_cut += chunks.len() as u32;
        chunks
    }

    /// Closes the record, which must hold a transaction, and takes its remaining chunks.
    pub fn finish(&mut self, checkpoint: Checkpoint) -> Vec<Chunk> {
        assert_eq!(checkpoint.clock.0, self.previous.clock, "a record ends at its last clock");
        let mut chunks = self.cut_full_chunks();
        let next = RecordEncoder::new(self.origin, checkpoint.clock);
        let (origin, after, index) = (self.origin, self.after, self.chunks_cut);
        chunks.push(Chunk::pack(origin, after, index, &self.payload, Some(checkpoint)));
        *self = next;
        chunks
    }
}

/// Decodes all the chunks of one record, leaving out whatever is stamped at or below `after`.
///
/// Two captures of one log give the same LCRs but may cut records, and groups, in other places.
/// That is why a reader can find itself in the middle of one.
pub fn decode_record(chunks: &[Chunk], after: Clock) -> Result<Vec<Transaction>, DecodeError> {
    let last = chunks.last().ok_or(DecodeError::Truncated)?;
    let checkpoint = last.checkpoint().ok_or(DecodeError::Truncated)?;
    let mut payload = Vec::new();
    for (chunk, index) in chunks.iter().zip(0..) {
        if (chunk.index(), chunk.after(), chunk.origin()) != (index, last.after(), last.origin()) {
            return Err(DecodeError::Malformed("run of chunks"));
        }
        chunk.expand_onto(&mut payload)?;
    }
    let mut transactions = decode_entries(last.origin(), &payload.into())?;
    if transactions.last().map(|last| last.clock) != Some(checkpoint.clock) {
        return Err(DecodeError::Malformed("record"));
    }
    transactions.retain(|transaction| transaction.clock > after);
    if let Some(first) = transactions.first_mut() {
        first.lcrs.retain(|lcr| lcr.clock > after);
    }
    Ok(transactions)
}

fn decode_entries(origin: Origin, payload: &Bytes) -> Result<Vec<Transaction>, DecodeError> {
    const MALFORMED: DecodeError = DecodeError::Malformed("record entry");
    let mut input = Input(payload);
    let mut transactions: Vec<Transaction> = Vec::new();
    let mut shapes: Vec<Arc<Shape>> = Vec::new();
    let mut seen: Arc<Frontiers> = Arc::default();
    let mut previous = Previous::default();
    let advance = |clock: u64, by: u64| clock.checked_add(by).filter(|_| by > 0).ok_or(MALFORMED);
    while !input.0.is_empty() {
        match input.byte()? {
            SHAPE => shapes.push(input.fields("table shape")?),
            SEEN => seen = input.fields("frontiers")?,
            kind @ (BEGIN | BEGIN_GROUP) => {
                let clock = advance(previous.clock, input.unsigned()?)?;
                let commit_time = Clock(clock.wrapping_add_signed(input.signed()?));
                let id = previous.id.wrapping_add_signed(input.signed()?);
                let position = previous.position.wrapping_add_signed(input.signed()?);
                previous = Previous { clock, id, position };
                let (position, is_group) = (LogPosition(position), kind == BEGIN_GROUP);
                let header = TransactionHeader { id, position, commit_time, tag: None, is_group };
                let (clock, seen) = (Clock(clock), seen.clone());
                transactions.push(Transaction { origin, clock, header, seen, lcrs: Vec::new() });
            }
            TAG => {
                let tag = str::from_utf8(input.sized()?).map_err(|_| MALFORMED)?;
                transactions.last_mut().ok_or(MALFORMED)?.header.tag = Some(tag.to_owned());
            }
            TICK => previous.clock = advance(previous.clock, input.unsigned()?)?,
            kind => {
                let shape = shapes.get(input.unsigned()? as usize).ok_or(MALFORMED)?.clone();
                let mut row = || Row::decode(payload, &mut input, shape.columns.len());
                let edit = match kind {
                    INSERT => Edit::Insert { new: row()? },
                    UPDATE => Edit::Update { old: row()?, new: row()? },
                    DELETE => Edit::Delete { old: row()? },
                    TRUNCATE => Edit::Truncate,
                    _ => return Err(MALFORMED),
                };
                let transaction = transactions.last_mut().ok_or(MALFORMED)?;
                transaction.clock = Clock(previous.clock);
                transaction.lcrs.push(Lcr { clock: transaction.clock, shape, edit });
            }
        }
    }
    Ok(transactions)
}

/// One transaction on its own, as the error queue stores it: its chunks, each led by its length.
pub fn pack_transaction(transaction: &Transaction) -> Vec<u8> {
    let mut encoder = RecordEncoder::new(transaction.origin, Clock::ZERO);
    encoder.transaction(transaction);
    let mut packed = Vec::new();
    for chunk in encoder.finish(Checkpoint { clock: transaction.clock, ..Checkpoint::default() }) {
        put_sized(&mut packed, chunk.as_bytes());
    }
    packed
}

pub fn unpack_transaction(packed: &[u8]) -> Result<Transaction, DecodeError> {
    let (mut input, mut chunks) = (Input(packed), Vec::new());
    while !input.0.is_empty() {
        chunks.push(Chunk::parse(Bytes::copy_from_slice(input.sized()?))?);
    }
    decode_record(&chunks, Clock::ZERO)?.pop().ok_or(DecodeError::Truncated)
}
