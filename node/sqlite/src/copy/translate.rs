//! Makes SQLite tables of another engine's.

use toklat_converge::Fault;
use toklat_protocol::Equality;
use toklat_site::{
    ColumnDescription, ColumnKind, Definition, Description, Dialect, Stage, TableDescription,
};

use super::describe::definition;
use crate::sql::{commas, literal, quoted};

/// A float keeps any decimal of this many digits.
const FLOAT_DIGITS: u32 = 15;

pub(super) fn translate(description: &Description) -> Result<Description, Fault> {
    let mut translated = description.clone();
    if let Some(table) = description.tables.iter().find(|table| table.name.schema.is_some()) {
        return Err(Fault::Stopped(format!(
            "table {} is not in the default schema, and SQLite has no other. Fix: exclude it in \
             cluster.toml, or move it",
            table.name
        )));
    }
    if description.dialect != Dialect::Sqlite {
        translated.dialect = Dialect::Sqlite;
        translated.tables.iter_mut().flat_map(|table| &mut table.columns).for_each(retype);
        translated.definitions = translated.tables.iter().flat_map(define).collect();
    }
    Ok(translated)
}

fn retype(column: &mut ColumnDescription) {
    use ColumnKind::*;
    let (declared, kind) = match column.kind {
        Boolean => ("BOOLEAN", Boolean),
        Integer { .. } => ("INTEGER", Integer { bits: 64 }),
        Float { .. } => ("REAL", Float { bits: 64, has_nan: false }),
        Decimal { digits: Some(..=FLOAT_DIGITS) } | Number => ("NUMERIC", Number),
        Decimal { .. } | Text | Formatted => ("TEXT", Text),
        Binary | Any => ("BLOB", Binary),
    };
    (column.declared, column.stored_as, column.kind) = (declared.into(), declared.into(), kind);
}

fn define(table: &TableDescription) -> Vec<Definition> {
    let name = &table.name.name;
    let columns = table.columns.iter().map(|column| {
        let key = table.key.iter().find(|key| key.name == column.name);
        let collation = match key.map(|key| key.equality) {
            Some(Equality::IgnoreAsciiCase | Equality::IgnoreCase) => " COLLATE NOCASE",
            Some(Equality::IgnoreTrailingSpaces) => " COLLATE RTRIM",
            Some(Equality::Exact) | None => "",
        };
        let default = column.default.iter().map(|text| format!(" DEFAULT {}", literal(text)));
        let (default, declared) = (String::from_iter(default), &column.declared);
        let required = if column.is_required { " NOT NULL" } else { "" };
        format!("{} {declared}{collation}{default}{required}", quoted(&column.name))
    });
    let key = commas(table.key.iter().map(|key| quoted(&key.name)));
    let key = (!key.is_empty()).then(|| format!("PRIMARY KEY ({key})"));
    let create = format!("CREATE TABLE {} ({})", quoted(name), commas(columns.chain(key)));
    let indexes = table.indexes.iter().map(|index| {
        let unique = if index.is_unique { "UNIQUE " } else { "" };
        let columns = commas(index.columns.iter().map(|column| quoted(column)));
        let create =
            format!("CREATE {unique}INDEX {} ON {} ({columns})", quoted(&index.name), quoted(name));
        definition(Stage::Indexes, &index.name, name, create)
    });
    [definition(Stage::Tables, name, name, create)].into_iter().chain(indexes).collect()
}
