//! The SQL that selects and hashes the rows of one table, which it calls `t`.

use std::ops::Range;

use tokio_postgres::types::Type;
use toklat_site::compare::{Axis, Selection, Span};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Size;
use crate::schema::{Column, Table};
use crate::sql::{self, list, quote};

/// Their casts to text lose nothing, and cost less than the general way to a type's output.
const CAST_TO_TEXT: [Type; 9] = [
    Type::NUMERIC,
    Type::FLOAT4,
    Type::FLOAT8,
    Type::DATE,
    Type::TIME,
    Type::TIMESTAMP,
    Type::TIMESTAMPTZ,
    Type::JSON,
    Type::JSONB,
];

pub(super) struct Subject<'a> {
    pub selection: &'a Selection,
    pub table: &'a Table,
    /// In the selection's order.
    pub columns: Vec<&'a Column>,
    pub size: Size,
}

impl Subject<'_> {
    pub fn value(&self, column: usize) -> String {
        format!("t.{}::{}", quote(&self.columns[column].name), self.columns[column].base.sql)
    }

    pub fn values(&self, count: usize) -> impl Iterator<Item = String> {
        (0..count).map(|column| self.value(column))
    }

    /// How many columns tell rows apart. A key's are never NULL here.
    pub fn identifying(&self) -> usize {
        Some(self.selection.key_width).filter(|width| *width > 0).unwrap_or(self.columns.len())
    }

    pub fn position(&self) -> String {
        match self.selection.axis {
            Axis::Key => format!("{}::int8", self.value(0)),
            Axis::Hash => self.hash(0..self.identifying()),
        }
    }

    pub fn digest(&self) -> String {
        self.hash(0..self.columns.len())
    }

    /// The outer hash keeps a sum of these from missing values that were swapped between rows.
    fn hash(&self, columns: Range<usize>) -> String {
        let terms = columns.map(|column| {
            let seed = |purpose: &str| {
                let what = format!("{purpose} {column}");
                let seed = xxh3_64_with_seed(what.as_bytes(), self.selection.seed);
                format!("'{}'::int8", seed.cast_signed())
            };
            format!(" # coalesce({}, {})", self.column_hash(column, &seed("value")), seed("null"))
        });
        format!("hashint4extended(0, 0{})", terms.collect::<String>())
    }

    /// A type's own hash is used only where it tells all values apart. Those of `numeric`, floats
    /// and `jsonb` do not, and that of `bigint` and of times folds 64 bits into 32.
    fn column_hash(&self, index: usize, seed: &str) -> String {
        let (column, value) = (self.columns[index], self.value(index));
        let text = |text: String| format!("hashtextextended(({text}) COLLATE \"C\", {seed})");
        match Type::from_oid(column.base.oid).unwrap_or(Type::ANY) {
            Type::BOOL | Type::INT2 | Type::INT4 => {
                format!("hashint4extended({value}::int4, {seed})")
            }
            Type::INT8 => format!("hashint4extended(0, {value} # {seed})"),
            Type::UUID => format!("uuid_hash_extended({value}, {seed})"),
            Type::BYTEA => format!("hash_array_extended(ARRAY[{value}], {seed})"),
            Type::BPCHAR if column.modifier >= 0 => {
                format!("hashbpcharextended({value} COLLATE \"C\", {seed})")
            }
            Type::TEXT | Type::VARCHAR => text(format!("{value}::text")),
            other if CAST_TO_TEXT.contains(&other) => text(format!("{value}::text")),
            _ => text(sql::output_of(&value)),
        }
    }

    /// Ends in a condition, to which more can be added.
    pub fn select(&self, outputs: &str, spans: &[Span]) -> String {
        let table = format!("ONLY {} t", self.table.relation.sql());
        let array = |numbers: &mut dyn Iterator<Item = i64>| {
            format!("'{{{}}}'::int8[]", list(numbers.map(|number| number.to_string())))
        };
        let (may_scan, source) = match (self.selection.axis, spans) {
            (_, [Span::ALL]) => (true, format!("{table} WHERE true")),
            (Axis::Key, _) => {
                let firsts = array(&mut spans.iter().map(|span| span.0));
                let lasts = array(&mut spans.iter().map(|span| span.1));
                let source = format!(
                    "unnest({firsts}, {lasts}) span (first, last), LATERAL (SELECT * FROM {table} \
                     WHERE {} BETWEEN span.first AND span.last OFFSET 0) t WHERE true",
                    self.value(0)
                );
                (false, source)
            }
            (Axis::Hash, _) => {
                let edges = spans.iter().flat_map(|span| [Some(span.0), span.1.checked_add(1)]);
                let edges = array(&mut edges.flatten());
                (true, format!("{table} WHERE width_bucket({}, {edges}) % 2 = 1", self.position()))
            }
        };
        format!("SET enable_seqscan = {may_scan}; SELECT {outputs} FROM {source}")
    }
}
