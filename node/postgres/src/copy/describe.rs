//! Describes tables in terms that any engine understands.

use std::collections::{BTreeSet, HashMap};

use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};
use toklat_converge::Fault;
use toklat_protocol::{KeyColumn, TableName};
use toklat_site::{
    ColumnDescription, ColumnKind, Description, Dialect, Format, IndexDescription, TableDescription,
};

use super::definitions;
use crate::schema::{self, Column, Table};
use crate::sql;
use crate::value::Kind;

/// Their binary form is the same in every release, and holds no object id.
const BINARY_TYPES: [Type; 20] = [
    Type::BOOL,
    Type::INT2,
    Type::INT4,
    Type::INT8,
    Type::FLOAT4,
    Type::FLOAT8,
    Type::NUMERIC,
    Type::TEXT,
    Type::VARCHAR,
    Type::BPCHAR,
    Type::BYTEA,
    Type::DATE,
    Type::TIME,
    Type::TIMETZ,
    Type::TIMESTAMP,
    Type::TIMESTAMPTZ,
    Type::UUID,
    Type::JSON,
    Type::JSONB,
    Type::INET,
];

const COLUMNS: &str = "
    SELECT attrelid, attnum, attnotnull, atthasdef OR attidentity <> '' AS has_default,
        CASE WHEN printed = 'true' THEN '1' WHEN printed = 'false' THEN '0'
            WHEN printed ~ '^[0-9.]+$' THEN printed
            ELSE replace(substring(printed FROM '^''(.*)''::[[:alnum:]_. ]+$'), '''''', '''')
        END AS constant
    FROM pg_attribute, LATERAL (SELECT (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
        WHERE adrelid = attrelid AND adnum = attnum) AS printed OFFSET 0) d
    WHERE attrelid = ANY ($1) AND attnum > 0";

/// `columns` is NULL unless it is a plain B-tree on stored columns.
const INDEXES: &str = "
    SELECT indrelid, c.relname::text, indisunique,
        CASE WHEN indexprs IS NULL AND indpred IS NULL AND indimmediate AND NOT indisexclusion
            AND c.relam = (SELECT oid FROM pg_am WHERE amname = 'btree')
        THEN ARRAY(SELECT attname::text FROM generate_series(0, indnkeyatts - 1) n, pg_attribute
            WHERE attrelid = indrelid AND attnum = indkey[n] ORDER BY n) END AS columns
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid
    WHERE indrelid = ANY ($1) AND indisvalid ORDER BY 2";

const CONSTRAINTS: &str = "SELECT conrelid, conname::text FROM pg_constraint \
     WHERE conrelid = ANY ($1) AND contype IN ('c', 'f') ORDER BY 2";

/// To be called on one snapshot.
pub(super) async fn describe(client: &Client, names: &[TableName]) -> Result<Description, Fault> {
    let relations = schema::relations(client).await?;
    let names: BTreeSet<&TableName> = names.iter().collect();
    let chosen = relations.iter().filter(|r| r.is_candidate && names.contains(&r.name));
    let chosen = schema::describe(client, chosen.cloned().collect()).await?;
    let oids: Vec<u32> = chosen.iter().map(|table| table.relation.oid).collect();
    let columns = sql::rows_for(client, COLUMNS, &oids).await?;
    let columns = columns.iter().map(|row| ((row.get(0), row.get(1)), row)).collect();
    let mut tables: Vec<_> = chosen.iter().map(|table| of_table(table, &columns)).collect();
    let places: HashMap<u32, usize> = oids.iter().copied().zip(0..).collect();
    for row in sql::rows_for(client, INDEXES, &oids).await? {
        add_index(&mut tables[places[&row.get(0)]], &row);
    }
    for row in sql::rows_for(client, CONSTRAINTS, &oids).await? {
        let constraint = format!("constraint {}", row.get::<_, &str>(1));
        tables[places[&row.get(0)]].untranslatable.push(constraint);
    }
    let (definitions, omitted) = Default::default();
    let mut description = Description { dialect: Dialect::Postgres, tables, definitions, omitted };
    definitions::add(client, &relations, &mut description).await?;
    Ok(description)
}

fn of_table(table: &Table, details: &HashMap<(u32, i16), &Row>) -> TableDescription {
    let generated = table.generated.iter().map(|c| format!("generated column {}", c.name));
    let mut untranslatable: Vec<String> = generated.collect();
    let of_column = |column: &Column| {
        let details = details[&(table.relation.oid, column.number)];
        let default = details.get::<_, Option<String>>("constant");
        let default = default.filter(|_| column.kind != Kind::Binary);
        if default.is_none() && details.get("has_default") {
            untranslatable.push(format!("the default of column {}", column.name));
        }
        let is_binary = BINARY_TYPES.iter().any(|safe| safe.oid() == column.base.oid);
        ColumnDescription {
            name: column.name.clone(),
            declared: column.declared_type.clone(),
            stored_as: format!("{}/{}", column.base.sql, column.modifier),
            kind: kind_of(column),
            format: if is_binary { Format::Binary } else { Format::Text },
            is_required: details.get("attnotnull"),
            default,
        }
    };
    let columns = table.columns.iter().map(of_column).collect();
    let key = table.key.iter().filter_map(|part| {
        Some(KeyColumn { name: table.columns[part.column].name.clone(), equality: part.equality? })
    });
    let name = table.relation.name.clone();
    TableDescription { name, columns, key: key.collect(), indexes: Vec::new(), untranslatable }
}

fn kind_of(column: &Column) -> ColumnKind {
    let is = |known: Type| column.base.oid == known.oid();
    let limits = u32::try_from(column.modifier - 4).ok();
    match column.kind {
        Kind::Bool => ColumnKind::Boolean,
        Kind::Integer if is(Type::INT2) => ColumnKind::Integer { bits: 16 },
        Kind::Integer if is(Type::INT4) => ColumnKind::Integer { bits: 32 },
        Kind::Integer => ColumnKind::Integer { bits: 64 },
        Kind::Single => ColumnKind::Float { bits: 32, has_nan: true },
        Kind::Double => ColumnKind::Float { bits: 64, has_nan: true },
        Kind::Decimal => ColumnKind::Decimal { digits: limits.map(|bits| bits >> 16) },
        Kind::Binary => ColumnKind::Binary,
        Kind::Text if column.base.is_string && limits.is_none() && !is(Type::NAME) => {
            ColumnKind::Text
        }
        Kind::Text => ColumnKind::Formatted,
    }
}

fn add_index(table: &mut TableDescription, row: &Row) {
    let (name, is_unique): (String, bool) = (row.get(1), row.get(2));
    let columns = row.get::<_, Option<Vec<String>>>("columns");
    match columns.filter(|names| names.iter().all(|name| table.column(name).is_some())) {
        Some(columns) if is_unique && columns.iter().eq(table.key.iter().map(|k| &k.name)) => {}
        Some(columns) => table.indexes.push(IndexDescription { name, columns, is_unique }),
        None => table.untranslatable.push(format!("index {name}")),
    }
}
