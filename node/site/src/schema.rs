//! A database's tables, described so that another database can be given the same.

use serde::{Deserialize, Serialize};
use toklat_protocol::{KeyColumn, TableName};

use crate::Format;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dialect {
    Postgres,
    Sqlite,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub dialect: Dialect,
    /// For any engine.
    pub tables: Vec<TableDescription>,
    /// For the same engine: the tables and all that they need.
    pub definitions: Vec<Definition>,
    /// What the database has besides, for people.
    pub omitted: Vec<String>,
}

impl Description {
    pub fn table(&self, name: &TableName) -> Option<&TableDescription> {
        self.tables.binary_search_by(|table| table.name.cmp(name)).ok().map(|at| &self.tables[at])
    }
}

/// A description lists these sorted by name.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TableDescription {
    pub name: TableName,
    /// Without generated ones.
    pub columns: Vec<ColumnDescription>,
    pub key: Vec<KeyColumn>,
    /// Those on plain columns, other than the key's.
    pub indexes: Vec<IndexDescription>,
    /// What only its own engine understands, for people.
    pub untranslatable: Vec<String>,
}

impl TableDescription {
    pub fn column(&self, name: &str) -> Option<&ColumnDescription> {
        self.columns.iter().find(|column| column.name == name)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ColumnDescription {
    pub name: String,
    /// The type as the table spells it.
    pub declared: String,
    /// Two columns of one engine that agree in this hold the same values.
    pub stored_as: String,
    pub kind: ColumnKind,
    /// The cheapest way to move its values into a column that is stored alike.
    pub format: Format,
    pub is_required: bool,
    /// A constant default, as text. Booleans are 0 and 1.
    pub default: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct IndexDescription {
    pub name: String,
    pub columns: Vec<String>,
    pub is_unique: bool,
}

/// Which values a column is meant for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ColumnKind {
    Boolean,
    Integer {
        bits: u8,
    },
    Float {
        bits: u8,
        has_nan: bool,
    },
    /// With the most digits that a value has, if there is a limit.
    Decimal {
        digits: Option<u32>,
    },
    /// An integer of 64 bits or a float, from value to value.
    Number,
    Text,
    /// Travels as text, but not every text is a value.
    Formatted,
    Binary,
    Any,
}

impl ColumnKind {
    /// Whether every value of `source` arrives in such a column unchanged.
    pub fn holds(self, source: ColumnKind) -> bool {
        use ColumnKind::*;
        match (source, self) {
            (Any, _) => false,
            (Boolean, Boolean) | (Binary, Binary | Any) => true,
            (Binary, _) => false,
            (_, Text) => true,
            (Integer { bits }, Integer { bits: most }) => bits <= most,
            (Boolean, Integer { .. }) | (Boolean | Integer { .. }, Number | Any) => true,
            (Integer { .. } | Decimal { .. } | Number, Decimal { digits: None }) => true,
            (Float { bits, has_nan }, Float { bits: most, has_nan: takes_nan }) => {
                bits <= most && (takes_nan || !has_nan)
            }
            _ => false,
        }
    }
}

/// When a definition is carried out. Rows are loaded after the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Stage {
    Tables,
    Indexes,
    /// Ties the indexes of partitions to those of their tables.
    Links,
    Constraints,
    /// Gives sequences their values.
    Counters,
}

/// One object of a database, in its engine's SQL.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Definition {
    /// Names it, to people and in `needs`.
    pub label: String,
    pub stage: Stage,
    pub place: Place,
    pub needs: Vec<String>,
    /// A condition that is true where there is nothing to do.
    pub is_done: String,
    pub sql: String,
    /// For a constraint: adds it without checking the rows that are there.
    pub unchecked_sql: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Place {
    Table(TableName),
    /// Made only with this table, since one that exists is used as it is.
    PartOf(TableName),
    /// Made where something needs it.
    Shared,
    /// Also made, though nothing needs it, when a whole site is copied.
    Standalone,
}

impl Definition {
    pub fn new(label: String, stage: Stage, place: Place, is_done: String, sql: String) -> Self {
        Definition { label, stage, place, needs: Vec::new(), is_done, sql, unchecked_sql: None }
    }
}
