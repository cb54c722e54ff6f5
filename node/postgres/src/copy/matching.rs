//! The condition that picks given rows of a table. COPY takes no parameters, so it holds the values.

use toklat_converge::Fault;
use toklat_site::Matching;

use super::columns_named;
use crate::schema::Table;
use crate::sql::{self, literal, quote};
use crate::value::Kind;
use crate::writer::fit::{Fitted, Holds};

/// The table is called `t`.
pub(super) fn condition(table: &Table, matching: &Matching) -> Result<String, Fault> {
    let columns = columns_named(table, &matching.columns)?;
    if columns.is_empty() {
        return Ok("true".to_owned());
    }
    let holds: Vec<Holds> = columns.iter().map(|column| Holds::of(column)).collect();
    let mut arrays = vec![String::new(); columns.len()];
    matching.values.for_each_row(columns.len(), |values| {
        let fitted = holds.iter().zip(values).map(|(holds, value)| holds.fit(*value));
        // What does not fit is in no row.
        let fitted: Vec<Fitted<'_>> = fitted.collect::<Result<_, _>>().unwrap_or_default();
        arrays.iter_mut().zip(&fitted).for_each(|(array, value)| put_element(value, array));
        Ok(())
    })?;
    let unnested = arrays.iter().enumerate().map(|(index, elements)| {
        let array = literal(&format!("{{{}}}", elements.trim_start_matches(',')));
        format!("unnest({array}::text[]) AS c{index}")
    });
    let sides = columns.iter().enumerate().map(|(index, column)| {
        let base = &column.base.sql;
        (format!("t.{}::{base}", quote(&column.name)), format!("u.c{index}::{base}"))
    });
    let equal: Vec<String> = (sides.zip(&columns))
        .map(|((stored, given), column)| {
            let part = table.key.iter().find(|p| table.columns[p.column].number == column.number);
            match part.filter(|_| matching.is_key) {
                Some(part) => format!("{stored} {} {given}{}", part.operator, part.collation),
                None if matching.is_key && column.kind != Kind::Text => {
                    format!("{stored} = {given}")
                }
                // Every type has a text form, and in a row NULL equals NULL.
                None => format!("ROW({stored})::text COLLATE \"C\" = ROW({given})::text"),
            }
        })
        .collect();
    Ok(format!(
        "EXISTS (SELECT FROM (SELECT {}) u WHERE {})",
        sql::list(unnested),
        equal.join(" AND ")
    ))
}

fn put_element(value: &Fitted<'_>, array: &mut String) {
    let text = match value {
        Fitted::Null => return array.push_str(",NULL"),
        Fitted::Bool(truth) => truth.to_string(),
        Fitted::Integer(number) => number.to_string(),
        Fitted::Single(number) => format!("{number:e}"),
        Fitted::Double(number) => format!("{number:e}"),
        Fitted::Binary(bytes) => format!("\\x{}", hex::encode(bytes)),
        Fitted::Text(text) => text.to_string(),
    };
    array.push_str(&format!(",\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"")));
}
