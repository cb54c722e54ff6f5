//! The two forms in which rows go to the server: an array per column, and lines for COPY.

use std::error::Error;
use std::io::Write;

use bytes::BytesMut;
use tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

use super::fit::{Fitted, Holds};

/// The type of the array that carries a column's values, and of its elements.
pub(super) fn carrier(holds: Holds) -> (Type, Type) {
    match holds {
        Holds::Bool => (Type::BOOL_ARRAY, Type::BOOL),
        Holds::Integer { .. } => (Type::INT8_ARRAY, Type::INT8),
        Holds::Single => (Type::FLOAT4_ARRAY, Type::FLOAT4),
        Holds::Double => (Type::FLOAT8_ARRAY, Type::FLOAT8),
        Holds::Binary => (Type::BYTEA_ARRAY, Type::BYTEA),
        _ => (Type::TEXT_ARRAY, Type::TEXT),
    }
}

/// An array in PostgreSQL's binary form.
#[derive(Debug)]
pub(super) struct Array {
    element_type: u32,
    length: u32,
    elements: Vec<u8>,
}

impl Array {
    pub fn new(holds: Holds) -> Array {
        Array { element_type: carrier(holds).1.oid(), length: 0, elements: Vec::new() }
    }

    pub fn push(&mut self, value: &Fitted<'_>) {
        self.length += 1;
        let mut put = |bytes: &[u8]| {
            self.elements.extend_from_slice(&(bytes.len() as u32).to_be_bytes());
            self.elements.extend_from_slice(bytes);
        };
        match value {
            Fitted::Bool(truth) => put(&[u8::from(*truth)]),
            Fitted::Integer(number) => put(&number.to_be_bytes()),
            Fitted::Single(number) => put(&number.to_be_bytes()),
            Fitted::Double(number) => put(&number.to_be_bytes()),
            Fitted::Binary(bytes) => put(bytes),
            Fitted::Text(text) => put(text.as_bytes()),
            Fitted::Null => self.elements.extend_from_slice(&(-1i32).to_be_bytes()),
        }
    }
}

impl ToSql for Array {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        let (dimensions, may_have_nulls, lower_bound) = (1, 1, 1);
        for word in [dimensions, may_have_nulls, self.element_type, self.length, lower_bound] {
            out.extend_from_slice(&word.to_be_bytes());
        }
        out.extend_from_slice(&self.elements);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

/// Appends a line in COPY's text format.
pub(crate) fn put_line(values: &[Fitted<'_>], out: &mut Vec<u8>) {
    for (index, value) in values.iter().enumerate() {
        if index > 0 {
            out.push(b'\t');
        }
        match value {
            Fitted::Null => out.extend_from_slice(b"\\N"),
            Fitted::Bool(truth) => out.push(if *truth { b't' } else { b'f' }),
            Fitted::Integer(number) => out.extend(itoa::Buffer::new().format(*number).as_bytes()),
            Fitted::Single(number) => write!(out, "{number:e}").expect("memory takes any write"),
            Fitted::Double(number) => write!(out, "{number:e}").expect("memory takes any write"),
            Fitted::Binary(bytes) => {
                out.extend_from_slice(b"\\\\x");
                out.extend_from_slice(hex::encode(bytes).as_bytes());
            }
            Fitted::Text(text) => put_escaped(text.as_bytes(), out),
        }
    }
    out.push(b'\n');
}

fn put_escaped(mut text: &[u8], out: &mut Vec<u8>) {
    // Without an early exit, this looks at many bytes at once.
    if text.iter().fold(true, |is_plain, byte| is_plain & (*byte > b'\r') & (*byte != b'\\')) {
        return out.extend_from_slice(text);
    }
    while let Some(at) = text.iter().position(|byte| matches!(byte, b'\\' | b'\t' | b'\n' | b'\r'))
    {
        out.extend_from_slice(&text[..at]);
        out.extend_from_slice(match text[at] {
            b'\t' => b"\\t",
            b'\n' => b"\\n",
            b'\r' => b"\\r",
            _ => b"\\\\",
        });
        text = &text[at + 1..];
    }
    out.extend_from_slice(text);
}
