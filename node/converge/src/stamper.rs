//! Turns a site's log into its trail.
//!
//! A transaction's clock is its commit time, or one above the highest clock so far, those that
//! markers announced included. Nothing but the log goes in, so a capture that resumes from any
//! checkpoint, on any node, produces the same LCRs with the same stamps.

use std::mem;
use std::sync::Arc;

use toklat_protocol::{
    Checkpoint, Chunk, Clock, Edit, Frontiers, LogPosition, Marker, Origin, RecordEncoder, Shape,
    TransactionHeader,
};

use crate::{Mark, Settled};

/// An engine calls `begin`, then `lcr` or `marker` any number of times, then `commit`, for each
/// transaction in commit order. One with neither leaves no trace in the trail.
#[derive(Debug)]
pub struct Stamper {
    encoder: RecordEncoder,
    state: Checkpoint,
    seen: Arc<Frontiers>,
    open: Option<Open>,
    mark: Mark,
    unchecked_ids: Vec<u64>,
    changes: u64,
}

#[derive(Debug)]
struct Open {
    header: TransactionHeader,
    is_stamped: bool,
}

impl Stamper {
    pub fn resume(origin: Origin, mut checkpoint: Checkpoint) -> Stamper {
        Stamper {
            encoder: RecordEncoder::new(origin, checkpoint.clock),
            seen: Arc::new(checkpoint.seen.clone()),
            unchecked_ids: mem::take(&mut checkpoint.invisible),
            state: checkpoint,
            open: None,
            mark: Mark::default(),
            changes: 0,
        }
    }

    pub fn begin(&mut self, header: TransactionHeader) {
        assert!(self.open.is_none(), "transactions do not nest");
        self.open = Some(Open { header, is_stamped: false });
    }

    /// Counts only before the transaction's first LCR.
    pub fn tag(&mut self, tag: String) {
        self.open.as_mut().expect("a transaction is open").header.tag = Some(tag);
    }

    /// Each row is what `Value::encode` wrote, one value for each column of `shape`.
    pub fn lcr(&mut self, shape: &Arc<Shape>, edit: &Edit<&[u8]>) {
        self.stamp_once();
        self.encoder.lcr(self.state.clock, shape, edit);
        self.state.last_change = self.state.clock;
        self.changes += 1;
    }

    /// For a group: the LCR gets a stamp of its own. The first one's `time` is the header's.
    pub fn lcr_at(&mut self, time: Clock, shape: &Arc<Shape>, edit: &Edit<&[u8]>) {
        let open = self.open.as_mut().expect("a transaction is open");
        if open.is_stamped {
            self.tick(time);
        } else {
            open.header.commit_time = time;
        }
        self.lcr(shape, edit);
    }

    /// A marker has its transaction to itself.
    pub fn marker(&mut self, marker: Marker) {
        match marker {
            Marker::Barrier { announce, seen } => {
                self.state.announced = self.state.announced.max(announce);
                // The barrier of an applier that crashed may land after its successor's.
                let known = Arc::make_mut(&mut self.seen);
                for (origin, clock) in seen.iter() {
                    known.raise(origin, clock);
                }
            }
            Marker::Heartbeat { announce } => {
                self.state.announced = self.state.announced.max(announce);
                self.stamp_once();
            }
        }
    }

    /// `end` is where reading would resume.
    pub fn commit(&mut self, end: LogPosition) {
        let open = self.open.take().expect("a transaction is open");
        self.state.position = end;
        self.ended_at(open.header.commit_time);
    }

    /// For a group, after its `commit`: the time of its last entry.
    pub fn ended_at(&mut self, time: Clock) {
        self.state.witness.time = time;
    }

    /// The log announced the catalog of this number.
    pub fn use_catalog(&mut self, number: u64) {
        self.state.catalog = number;
    }

    /// Everything before `mark` has been handed over.
    pub fn pass(&mut self, mark: Mark) {
        self.mark = self.mark.max(mark);
        self.state.witness.mark = self.state.witness.mark.max(mark.0);
    }

    fn tick(&mut self, time: Clock) {
        self.state.clock = time.max(self.state.announced.next());
        self.state.announced = self.state.clock;
    }

    fn stamp_once(&mut self) {
        let mut open = self.open.take().expect("a transaction is open");
        if !mem::replace(&mut open.is_stamped, true) {
            self.tick(open.header.commit_time);
            self.encoder.begin(self.state.clock, &open.header, &self.seen);
            self.unchecked_ids.push(open.header.id);
        }
        self.open = Some(open);
    }

    pub fn is_in_transaction(&self) -> bool {
        self.open.is_some()
    }

    /// The size of the record under way. Zero when it holds nothing.
    pub fn record_bytes(&self) -> usize {
        self.encoder.record_bytes()
    }

    /// Takes the chunks that are full, so that a long transaction needs little memory.
    pub fn cut_full_chunks(&mut self) -> Vec<Chunk> {
        self.encoder.cut_full_chunks()
    }

    /// Ids of captured transactions that are not yet known to be visible to other sessions.
    pub fn unchecked_ids(&self) -> &[u64] {
        &self.unchecked_ids
    }

    /// Ends the record between two transactions, and returns its remaining chunks, if it has any.
    /// `invisible` are those of [`Self::unchecked_ids`] that the database still hides.
    pub fn finish_record(&mut self, invisible: Vec<u64>) -> Vec<Chunk> {
        assert!(self.open.is_none(), "a record holds whole transactions");
        self.unchecked_ids.clone_from(&invisible);
        if self.record_bytes() == 0 {
            return Vec::new();
        }
        let seen = Frontiers::clone(&self.seen);
        self.encoder.finish(Checkpoint { seen, invisible, ..self.state.clone() })
    }

    /// What is settled once all that has been read is in the trail and visible.
    pub fn reached(&self) -> Settled {
        Settled { mark: self.mark, clock: self.state.clock, last_change: self.state.last_change }
    }

    /// The number of LCRs since the last call.
    pub fn take_change_count(&mut self) -> u64 {
        mem::take(&mut self.changes)
    }
}
