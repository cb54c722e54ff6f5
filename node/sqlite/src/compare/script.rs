//! Mends as statements for a person to run.

use rusqlite::types::ValueRef;
use toklat_converge::Fault;
use toklat_protocol::{Row, Value};
use toklat_site::compare::{Mend, Selection};

use super::Subject;
use crate::schema::Schema;
use crate::sql::{all, commas, literal, quoted};
use crate::table::Column;
use crate::triggers::identical;
use crate::values::{Storable, storable};

/// If `BEGIN` failed and the rest ran, the table would be without triggers while others write.
const OPENING: [&str; 3] = [
    "-- Run this with `sqlite3 -bail`, or another way that stops at an error.\n\
     PRAGMA busy_timeout = 600000",
    "PRAGMA foreign_keys = OFF",
    "BEGIN IMMEDIATE",
];

/// SQL cannot switch triggers off, so they are dropped and made again, in their order.
pub(super) fn transaction(
    schema: &Schema,
    subject: &Subject<'_>,
    selection: &Selection,
    mends: &[Mend],
) -> Result<Vec<String>, Fault> {
    let triggers = schema.triggers_on(&subject.table.name);
    let mut script = Vec::from(OPENING.map(str::to_owned));
    script.extend(triggers.iter().map(|trigger| format!("DROP TRIGGER {}", quoted(&trigger.name))));
    for mend in mends {
        script.push(statement(subject, selection, mend)?);
    }
    script.extend(triggers.iter().map(|trigger| trigger.sql.clone()));
    script.extend(["UPDATE _toklat_progress SET version = version + 1".into(), "COMMIT".into()]);
    Ok(script)
}

fn statement(subject: &Subject<'_>, selection: &Selection, mend: &Mend) -> Result<String, Fault> {
    let table = quoted(&subject.table.name);
    let names = || subject.columns.iter().map(|column| quoted(&column.name));
    let same_key = |values: &[String]| {
        all(subject.table.key.iter().filter_map(|part| {
            let name = &subject.table.columns[part.column].name;
            let value = &values[selection.columns.iter().position(|column| column == name)?];
            Some(format!("{} IS {value} COLLATE {}", quoted(name), quoted(&part.collation)))
        }))
    };
    let same = |values: &[String]| {
        let pairs = subject.columns.iter().zip(values);
        let columns = pairs.map(|(column, value)| identical(column, &quoted(&column.name), value));
        format!("{} AND {}", same_key(values), all(columns))
    };
    let count = |condition: &str| format!("(SELECT count(*) FROM {table} WHERE {condition})");
    Ok(match mend {
        Mend::Insert { row, present, copies } => {
            let values = literals(subject, row)?;
            let there = if selection.is_keyed(row) { same_key(&values) } else { same(&values) };
            format!(
                "INSERT OR ABORT INTO {table} ({}) WITH RECURSIVE _toklat_copies (n) AS (SELECT 1 \
                 UNION ALL SELECT n + 1 FROM _toklat_copies WHERE n < {copies}) \
                 SELECT {} FROM _toklat_copies WHERE {} = {present}",
                commas(names()),
                commas(values),
                count(&there)
            )
        }
        Mend::Update { old, new } => {
            let sets =
                names().zip(literals(subject, new)?).map(|(name, v)| format!("{name} = {v}"));
            let same = same(&literals(subject, old)?);
            format!("UPDATE OR ABORT {table} SET {} WHERE {same}", commas(sets))
        }
        Mend::Delete { row, present, copies } => {
            let same = same(&literals(subject, row)?);
            match subject.table.rowid.as_deref().filter(|_| !selection.is_keyed(row)).map(quoted) {
                None => format!("DELETE FROM {table} WHERE {same}"),
                Some(rowid) => format!(
                    "DELETE FROM {table} WHERE {rowid} IN (SELECT {rowid} FROM {table} \
                     WHERE {same} AND {} = {present} LIMIT {copies})",
                    count(&same)
                ),
            }
        }
    })
}

fn literals(subject: &Subject<'_>, row: &Row) -> Result<Vec<String>, Fault> {
    let spell = |(column, value): (&&Column, Value<'_>)| {
        Ok(match storable(value, column.affinity) {
            Some(Storable::Spelled(text)) => literal(&text),
            Some(Storable::Plain(value)) => spelled(value),
            None => {
                let name = &column.name;
                return Err(Fault::Refused(format!(
                    "column \"{name}\" cannot hold {value} exactly"
                )));
            }
        })
    };
    subject.columns.iter().zip(row.values()).map(spell).collect()
}

/// Spells control characters out, so that the script is safe to show on a terminal.
fn spelled(value: ValueRef<'_>) -> String {
    match value {
        ValueRef::Null => "NULL".to_owned(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => format!("{number:?}").replace("inf", "9e999"),
        ValueRef::Blob(bytes) => format!("x'{}'", hex::encode(bytes)),
        ValueRef::Text(bytes) => match str::from_utf8(bytes) {
            Ok(text) if !text.chars().any(char::is_control) => literal(text),
            _ => format!("CAST(x'{}' AS TEXT)", hex::encode(bytes)),
        },
    }
}
