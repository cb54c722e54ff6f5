//! Logical change records, and the transactions that hold them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Clock, Frontiers, Origin, Row, Shape, Stamp};

/// A place in a site's own log: an LSN on PostgreSQL, a change number on SQLite.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogPosition(pub u64);

/// One operation, with the whole row before and after it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Edit<R = Row> {
    Insert { new: R },
    Update { old: R, new: R },
    Delete { old: R },
    Truncate,
}

impl<R> Edit<R> {
    pub fn before(&self) -> Option<&R> {
        match self {
            Edit::Update { old, .. } | Edit::Delete { old } => Some(old),
            Edit::Insert { .. } | Edit::Truncate => None,
        }
    }

    pub fn after(&self) -> Option<&R> {
        match self {
            Edit::Insert { new } | Edit::Update { new, .. } => Some(new),
            Edit::Delete { .. } | Edit::Truncate => None,
        }
    }

    pub fn map<'a, S>(&'a self, mut convert: impl FnMut(&'a R) -> S) -> Edit<S> {
        match self {
            Edit::Insert { new } => Edit::Insert { new: convert(new) },
            Edit::Update { old, new } => Edit::Update { old: convert(old), new: convert(new) },
            Edit::Delete { old } => Edit::Delete { old: convert(old) },
            Edit::Truncate => Edit::Truncate,
        }
    }

    pub fn name(&self) -> &'static str {
        match self {
            Edit::Insert { .. } => "insert",
            Edit::Update { .. } => "update",
            Edit::Delete { .. } => "delete",
            Edit::Truncate => "truncate",
        }
    }
}

/// Its origin, id, position, commit time and tag are those of its [`Transaction`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Lcr {
    /// The transaction's clock, except in a group, where each LCR has its own.
    pub clock: Clock,
    pub shape: Arc<Shape>,
    pub edit: Edit,
}

/// What the database says of a transaction.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct TransactionHeader {
    pub id: u64,
    pub position: LogPosition,
    /// By the database's own clock, which may jump.
    pub commit_time: Clock,
    pub tag: Option<String>,
    /// Set where the engine cannot tell transactions apart: this is then several whole ones,
    /// and a part of it may be parked alone.
    pub is_group: bool,
}

/// A trail's entry. One without LCRs is a heartbeat: it says that nothing earlier will follow.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Transaction {
    pub origin: Origin,
    /// The clock of its last LCR.
    pub clock: Clock,
    pub header: TransactionHeader,
    /// The last change of each other origin that may have been applied before this committed.
    pub seen: Arc<Frontiers>,
    pub lcrs: Vec<Lcr>,
}

impl Transaction {
    /// The stamp of its first LCR, which names it.
    pub fn stamp(&self) -> Stamp {
        Stamp { clock: self.lcrs.first().map_or(self.clock, |lcr| lcr.clock), origin: self.origin }
    }
}
