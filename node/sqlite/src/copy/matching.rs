//! The condition that picks given rows of a table, through a temporary table of their values.

use toklat_site::Matching;

use super::columns_named;
use crate::database::Connection;
use crate::failure::{Failure, Result};
use crate::sql::{all, commas, quoted};
use crate::table::Table;
use crate::values::storable;

/// Holds on this connection until the next call.
pub(super) fn condition(
    connection: &Connection,
    table: &Table,
    matching: &Matching,
) -> Result<String> {
    let columns = columns_named(table, &matching.columns)?;
    let numbered = || columns.iter().enumerate();
    let declared = commas(numbered().map(|(at, c)| format!("c{at} {}", c.affinity.type_name())));
    connection.execute_batch(&format!(
        "DROP TABLE IF EXISTS temp._toklat_sought; CREATE TEMP TABLE _toklat_sought ({declared})"
    ))?;
    let places = commas(columns.iter().map(|_| "?".to_owned()));
    let mut insert =
        connection.prepare(&format!("INSERT INTO _toklat_sought VALUES ({places})"))?;
    let mut add = |values: &[toklat_protocol::Value<'_>]| -> Result<()> {
        for (at, column) in numbered() {
            // What does not fit is in no row.
            let Some(value) = storable(values[at], column.affinity) else { return Ok(()) };
            insert.raw_bind_parameter(at + 1, value)?;
        }
        Ok(insert.raw_execute().map(drop)?)
    };
    matching.values.for_each_row(columns.len(), |values| Ok(add(values)?)).map_err(Failure)?;
    // The key of a table WITHOUT ROWID is never NULL. Elsewhere only IS finds every row.
    Ok(match &table.rowid {
        None => {
            let key = commas(columns.iter().map(|column| quoted(&column.name)));
            format!("({key}) IN (SELECT * FROM _toklat_sought)")
        }
        Some(rowid) => format!(
            "{0} IN (SELECT t.{0} FROM _toklat_sought s JOIN main.{1} t ON {2})",
            quoted(rowid),
            quoted(&table.name),
            all(numbered().map(|(at, column)| format!("t.{} IS s.c{at}", quoted(&column.name))))
        ),
    })
}
