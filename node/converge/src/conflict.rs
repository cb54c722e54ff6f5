//! Entries of the conflict log.

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use toklat_protocol::Origin;

use crate::binding::Table;
use crate::replay::{Change, Image};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConflictKind {
    InsertExists,
    UpdateChanged,
    UpdateMissing,
    DeleteChanged,
    DeleteMissing,
    /// The row was not what its own history says: something wrote it unseen by capture.
    Drift,
    /// A later TRUNCATE, whose site had not seen the change, had emptied the table already.
    Truncated,
    /// A repair replaced the row with another site's.
    Repaired,
}

impl ConflictKind {
    pub fn name(self) -> &'static str {
        match self {
            ConflictKind::InsertExists => "insert_exists",
            ConflictKind::UpdateChanged => "update_changed",
            ConflictKind::UpdateMissing => "update_missing",
            ConflictKind::DeleteChanged => "delete_changed",
            ConflictKind::DeleteMissing => "delete_missing",
            ConflictKind::Drift => "drift",
            ConflictKind::Truncated => "truncated",
            ConflictKind::Repaired => "repaired",
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kept {
    /// What the row held before the change.
    Row,
    Change,
    /// They agree.
    Both,
}

/// How the conflict was settled for one group of columns.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// Empty for the whole row.
    pub columns: Vec<String>,
    pub handler: String,
    /// The handler could not decide, so the latest change won.
    pub fell_back: bool,
    pub kept: Kept,
}

impl Decision {
    pub(crate) fn whole_row(handler: &str, kept: Kept) -> Decision {
        Decision { columns: Vec::new(), handler: handler.to_owned(), fell_back: false, kept }
    }
}

/// A change met a row that its origin had not seen. Rows are JSON objects, or null if absent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Conflict {
    pub table: String,
    pub kind: ConflictKind,
    pub key: Json,
    /// The row as earlier changes had left it.
    pub row: Json,
    /// The site that wrote `row`. Where its history is gone, each site that can have.
    pub row_origins: Vec<String>,
    pub change_origin: String,
    pub change_time: String,
    pub change_old: Json,
    pub change_new: Json,
    pub decisions: Vec<Decision>,
    /// The row right after this change.
    pub result: Json,
}

/// A conflict as replay finds it. Most are found several times, so wording it is left for last.
#[derive(Debug, Clone)]
pub(crate) struct Collision {
    pub kind: ConflictKind,
    pub decisions: Vec<Decision>,
    pub row: Image,
    pub row_origin: Option<Origin>,
    pub change: Change,
    pub result: Image,
}

impl Collision {
    pub fn describe(self, change_origin: String, row_origins: Vec<String>) -> Conflict {
        let table: &Table = &self.change.rules.table;
        let json = |row: &Image| row.as_ref().map_or(Json::Null, |row| row.to_json(&table.columns));
        let (change_old, change_new) = (json(&self.change.old), json(&self.change.new));
        let either = if change_new.is_null() { &change_old } else { &change_new };
        let key_columns = table.key.iter().map(|(column, _)| &table.columns[*column]);
        Conflict {
            table: table.name.to_string(),
            kind: self.kind,
            key: key_columns.map(|name| (name, either[name].clone())).collect(),
            row: json(&self.row),
            row_origins,
            change_origin,
            change_time: self.change.order.clock.to_string(),
            change_old,
            change_new,
            decisions: self.decisions,
            result: json(&self.result),
        }
    }
}
