//! Tables as LCRs describe them, and the rules that resolve their conflicts.
//!
//! The rules travel with each change. Every site therefore replays a change with the same handler,
//! whatever its own configuration or constraints say at that moment.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Origin, Stored};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TableName {
    /// `None` is the engine's default schema, so that it matches across engines.
    pub schema: Option<String>,
    pub name: String,
}

impl TableName {
    pub fn in_default_schema(name: impl Into<String>) -> TableName {
        TableName { schema: None, name: name.into() }
    }
}

impl fmt::Display for TableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.schema {
            Some(schema) => write!(f, "{schema}.{}", self.name),
            None => f.write_str(&self.name),
        }
    }
}

/// The columns of an LCR's rows, in order, and the rules in force at its origin.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    pub table: TableName,
    /// Generated columns are left out: each site computes its own.
    pub columns: Vec<String>,
    pub rules: TableRules,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TableRules {
    /// Empty for a table without a key.
    pub key: Vec<KeyColumn>,
    /// Disjoint. A column in no group is a group of its own, resolved by `Latest`.
    pub groups: Vec<ColumnGroup>,
    pub on_delete: OnDelete,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeyColumn {
    pub name: String,
    pub equality: Equality,
}

/// When the database takes two texts for one key. Numbers are always compared by value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Equality {
    Exact,
    IgnoreAsciiCase,
    IgnoreCase,
    IgnoreTrailingSpaces,
}

/// Columns that win or lose a conflict together.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ColumnGroup {
    pub columns: Vec<String>,
    pub handler: Handler,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Handler {
    Latest,
    Earliest,
    Maximum {
        by: String,
    },
    Minimum {
        by: String,
    },
    Delta,
    /// `order` lists values of the column `by`, the strongest first.
    Priority {
        by: String,
        order: Vec<String>,
    },
    Home {
        site: Origin,
    },
}

impl Handler {
    /// As cluster.toml spells it.
    pub fn name(&self) -> &'static str {
        match self {
            Handler::Latest => "latest",
            Handler::Earliest => "earliest",
            Handler::Maximum { .. } => "maximum",
            Handler::Minimum { .. } => "minimum",
            Handler::Delta => "delta",
            Handler::Priority { .. } => "priority",
            Handler::Home { .. } => "home",
        }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum OnDelete {
    /// A delete beats a concurrent update, in either order.
    #[default]
    Wins,
    /// A later update brings the row back.
    Latest,
}

/// The replicated tables of one site and their rules. A site stores each catalog it has had and
/// announces a new one in its own log, which keeps the trail a function of that log alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Catalog {
    pub tables: BTreeMap<TableName, TableRules>,
    /// The generated columns of those tables that have any, for a log that includes them.
    pub generated: BTreeMap<TableName, Vec<String>>,
}

impl Stored for Catalog {
    const NAME: &'static str = "the table catalog";
    const VERSION: u8 = 1;
}
