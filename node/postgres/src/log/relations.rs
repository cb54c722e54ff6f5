//! The tables that the stream has described, and how their rows become an LCR's.

use std::sync::Arc;

use foldhash::HashMap;
use toklat_converge::Fault;
use toklat_protocol::{Catalog, Shape, TableName, Value};

use super::pgoutput::{Cell, Column, Malformed, Relation, Tuple};
use crate::value::Kind;

pub(super) struct Relations {
    by_oid: HashMap<u32, Table>,
    /// Of the types that are not built in.
    kinds: HashMap<u32, Kind>,
    catalog: Catalog,
    has_generated_columns: bool,
}

pub(super) struct Table {
    pub role: Role,
    pub shape: Arc<Shape>,
    /// As the stream sends them.
    columns: Vec<Sent>,
}

struct Sent {
    name: String,
    kind: Kind,
    is_generated: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Replicated,
    Marker,
    Progress,
    Catalog,
    Tagged,
    /// Any other table of Toklat's.
    Ignored,
}

impl Relations {
    /// `has_generated_columns` says whether the stream includes them.
    pub fn new(catalog: Catalog, has_generated_columns: bool) -> Relations {
        let (by_oid, kinds) = Default::default();
        Relations { by_oid, kinds, catalog, has_generated_columns }
    }

    pub fn get(&self, oid: u32) -> Result<&Table, Malformed> {
        self.by_oid.get(&oid).ok_or(Malformed("a change to a table that it never described"))
    }

    pub fn describe_type(&mut self, oid: u32, schema: &str, name: &str) {
        self.kinds.insert(oid, if schema.is_empty() { Kind::named(name) } else { Kind::Text });
    }

    pub fn describe(&mut self, relation: Relation) {
        let role = match (relation.schema.as_str(), relation.name.as_str()) {
            ("toklat", "marker") => Role::Marker,
            ("toklat", "progress") => Role::Progress,
            ("toklat", "catalog") => Role::Catalog,
            ("toklat", "tagged") => Role::Tagged,
            ("toklat", _) => Role::Ignored,
            _ => Role::Replicated,
        };
        let sent = |Column { name, type_oid }| {
            let kind = self.kinds.get(&type_oid).copied().unwrap_or_else(|| Kind::of(type_oid));
            Sent { name, kind, is_generated: false }
        };
        let mut columns: Vec<Sent> = relation.columns.into_iter().map(sent).collect();
        let schema = Some(relation.schema).filter(|schema| schema != "public");
        let shape = self.shape(TableName { schema, name: relation.name }, &mut columns);
        // A record defines a shape again for each new `Arc`, and every VACUUM resends a relation.
        let shape = match self.by_oid.remove(&relation.oid) {
            Some(known) if *known.shape == shape => known.shape,
            _ => Arc::new(shape),
        };
        self.by_oid.insert(relation.oid, Table { role, shape, columns });
    }

    pub fn use_catalog(&mut self, catalog: Catalog) {
        self.catalog = catalog;
        let mut tables = std::mem::take(&mut self.by_oid);
        for table in tables.values_mut() {
            let shape = self.shape(table.shape.table.clone(), &mut table.columns);
            if *table.shape != shape {
                table.shape = Arc::new(shape);
            }
        }
        self.by_oid = tables;
    }

    /// Also notes in `columns` which of them it left out.
    fn shape(&self, table: TableName, columns: &mut [Sent]) -> Shape {
        let generated = self.catalog.generated.get(&table).filter(|_| self.has_generated_columns);
        for column in &mut *columns {
            column.is_generated = generated.is_some_and(|names| names.contains(&column.name));
        }
        let kept = columns.iter().filter(|column| !column.is_generated);
        let rules = self.catalog.tables.get(&table).cloned().unwrap_or_default();
        Shape { table, columns: kept.map(|column| column.name.clone()).collect(), rules }
    }
}

impl Table {
    /// Replaces the content of `row`. What `tuple` calls unchanged is taken from `old`.
    pub fn encode<'a>(
        &self,
        tuple: Tuple<'_>,
        old: Option<Tuple<'_>>,
        row: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Fault> {
        if tuple.width != self.columns.len() {
            return Err(Malformed("a row that does not fit its table").into());
        }
        row.clear();
        let (mut old_cells, mut old_cells_read) = (old.map(Tuple::cells), 0);
        for (index, (column, mut cell)) in self.columns.iter().zip(tuple.cells()).enumerate() {
            if cell == Cell::Unchanged {
                let old = old_cells.as_mut().and_then(|cells| cells.nth(index - old_cells_read));
                (cell, old_cells_read) = (old.unwrap_or(cell), index + 1);
            }
            match cell {
                _ if column.is_generated => {}
                Cell::Text(text) => column.kind.encode(text, row)?,
                Cell::Null => Value::Null.encode(row),
                Cell::Unchanged => return Err(Malformed("a row that lacks a value").into()),
            }
        }
        Ok(row)
    }

    /// One value of a row of Toklat's own. `None` is NULL.
    pub fn field<'a, T>(
        &self,
        tuple: Tuple<'a>,
        name: &str,
        parse: impl Fn(&'a [u8]) -> Option<T>,
    ) -> Result<Option<T>, Malformed> {
        match self.columns.iter().zip(tuple.cells()).find(|(column, _)| column.name == name) {
            Some((_, Cell::Null)) => Ok(None),
            Some((_, Cell::Text(text))) => parse(text).map(Some).ok_or(ALTERED_ROW),
            Some((_, Cell::Unchanged)) | None => Err(ALTERED_ROW),
        }
    }
}

pub(super) const ALTERED_ROW: Malformed = Malformed("an altered row of the schema `toklat`");
