//! Makes PostgreSQL tables of another engine's.

use toklat_converge::Fault;
use toklat_protocol::TableName;
use toklat_site::{
    ColumnDescription, ColumnKind, Definition, Description, Dialect, Place, Stage, TableDescription,
};

use crate::sql::{self, literal, qualified, quote};

/// The server would cut a longer name off.
const LONGEST_NAME: usize = 63;

pub(super) fn translate(description: &Description) -> Result<Description, Fault> {
    let mut translated = description.clone();
    if description.dialect != Dialect::Postgres {
        translated.dialect = Dialect::Postgres;
        translated.tables.iter_mut().flat_map(|table| &mut table.columns).for_each(retype);
        translated.tables.iter().try_for_each(check_names)?;
        translated.definitions = translated.tables.iter().flat_map(define).collect();
    }
    Ok(translated)
}

fn retype(column: &mut ColumnDescription) {
    use ColumnKind::*;
    let (declared, kind) = match column.kind {
        Boolean => ("boolean", Boolean),
        Integer { .. } => ("bigint", Integer { bits: 64 }),
        Float { .. } => ("double precision", Float { bits: 64, has_nan: true }),
        Decimal { .. } | Number => ("numeric", Decimal { digits: None }),
        Text | Formatted | Any => ("text", Text),
        Binary => ("bytea", Binary),
    };
    (column.declared, column.stored_as, column.kind) = (declared.into(), declared.into(), kind);
}

fn check_names(table: &TableDescription) -> Result<(), Fault> {
    let columns = table.columns.iter().map(|column| &column.name);
    let mut names = columns.chain(table.indexes.iter().map(|i| &i.name)).chain([&table.name.name]);
    names.find(|name| name.len() > LONGEST_NAME).map_or(Ok(()), |name| {
        Err(Fault::Stopped(format!(
            "table {}: the name \"{name}\" is longer than PostgreSQL's {LONGEST_NAME} bytes. \
             Fix: shorten it at all sites, or exclude the table in cluster.toml",
            table.name
        )))
    })
}

fn define(table: &TableDescription) -> Vec<Definition> {
    let (name, target) = (&table.name, qualified(&table.name));
    let exists =
        |name: &TableName| format!("to_regclass({}) IS NOT NULL", literal(&qualified(name)));
    let columns = sql::list(table.columns.iter().map(|column| {
        let is_key = table.key.iter().any(|key| key.name == column.name);
        let default = column.default.iter().map(|text| format!(" DEFAULT {}", literal(text)));
        let required = if column.is_required || is_key { " NOT NULL" } else { "" };
        format!(
            "{} {}{}{required}",
            quote(&column.name),
            column.declared,
            String::from_iter(default)
        )
    }));
    let part = |label, is_done, sql| {
        Definition::new(label, Stage::Indexes, Place::PartOf(name.clone()), is_done, sql)
    };
    let (label, create) = (format!("table {name}"), format!("CREATE TABLE {target} ({columns})"));
    let mut definitions = vec![Definition::new(
        label,
        Stage::Tables,
        Place::Table(name.clone()),
        exists(name),
        create,
    )];
    if !table.key.is_empty() {
        let key = sql::list(table.key.iter().map(|key| quote(&key.name)));
        let has_key = format!(
            "EXISTS (SELECT FROM pg_index WHERE indisprimary AND indrelid = {}::regclass)",
            literal(&target)
        );
        let add = format!("ALTER TABLE {target} ADD PRIMARY KEY ({key})");
        definitions.push(part(format!("the primary key of table {name}"), has_key, add));
    }
    definitions.extend(table.indexes.iter().map(|index| {
        let unique = if index.is_unique { "UNIQUE " } else { "" };
        let columns = sql::list(index.columns.iter().map(|column| quote(column)));
        part(
            format!("index {}", index.name),
            exists(&TableName { schema: name.schema.clone(), name: index.name.clone() }),
            format!("CREATE {unique}INDEX {} ON {target} ({columns})", quote(&index.name)),
        )
    }));
    definitions
}
