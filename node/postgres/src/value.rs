//! From PostgreSQL's text output to values that no engine owns.

use std::str::FromStr;

use tokio_postgres::types::Type;
use toklat_converge::Fault;
use toklat_protocol::Value;

/// Which kind of [`Value`] a column's values become.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Bool,
    Integer,
    Single,
    Double,
    Decimal,
    Binary,
    Text,
}

/// Every other type travels as text.
static KINDS: [(Type, Kind); 8] = [
    (Type::BOOL, Kind::Bool),
    (Type::INT2, Kind::Integer),
    (Type::INT4, Kind::Integer),
    (Type::INT8, Kind::Integer),
    (Type::FLOAT4, Kind::Single),
    (Type::FLOAT8, Kind::Double),
    (Type::NUMERIC, Kind::Decimal),
    (Type::BYTEA, Kind::Binary),
];

impl Kind {
    /// The caller resolves a domain to its base type first.
    pub fn of(base_type_oid: u32) -> Kind {
        Kind::find(|known| known.oid() == base_type_oid)
    }

    /// For a type of pg_catalog.
    pub fn named(base_type: &str) -> Kind {
        Kind::find(|known| known.name() == base_type)
    }

    fn find(is_wanted: impl Fn(&Type) -> bool) -> Kind {
        KINDS.iter().find(|(known, _)| is_wanted(known)).map_or(Kind::Text, |(_, kind)| *kind)
    }

    /// Appends the value that PostgreSQL printed as `text` to a row under construction.
    #[inline]
    pub fn encode(self, text: &[u8], row: &mut Vec<u8>) -> Result<(), Fault> {
        let value = match (self, text) {
            (Kind::Text, _) => Some(Value::Text(text)),
            (Kind::Decimal, _) => Some(Value::Decimal(text)),
            (Kind::Integer, _) => parse(text).map(Value::Integer),
            (Kind::Single, _) => parse(text).map(Value::Single),
            (Kind::Double, _) => parse(text).map(Value::Double),
            (Kind::Bool, b"t" | b"true") => Some(Value::Integer(1)),
            (Kind::Bool, b"f" | b"false") => Some(Value::Integer(0)),
            (Kind::Bool, _) => None,
            (Kind::Binary, _) => return encode_binary(text, row).ok_or_else(|| self.unreadable()),
        };
        value.ok_or_else(|| self.unreadable())?.encode(row);
        Ok(())
    }

    #[cold]
    fn unreadable(self) -> Fault {
        Fault::Stopped(format!(
            "PostgreSQL printed a value of kind {self:?} in a form that Toklat does not know. \
             Fix: connect straight to a stock PostgreSQL 14 to 18"
        ))
    }
}

pub(crate) fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}

pub(crate) fn parse_bytea(text: &[u8]) -> Option<Vec<u8>> {
    hex::decode(text.strip_prefix(b"\\x")?).ok()
}

/// Encodes half of the digits, which has the right length, and decodes over that.
fn encode_binary(text: &[u8], row: &mut Vec<u8>) -> Option<()> {
    let digits = text.strip_prefix(b"\\x")?;
    let length = digits.len() / 2;
    Value::Binary(&digits[..length]).encode(row);
    let start = row.len() - length;
    hex::decode_to_slice(digits, &mut row[start..]).ok()
}

#[cfg(test)]
mod tests {
    use toklat_protocol::Row;

    use super::*;

    #[test]
    fn text_output_becomes_exact_values() {
        let cases: [(Type, &str, Value); 10] = [
            (Type::BOOL, "t", Value::Integer(1)),
            (Type::INT8, "-9223372036854775808", Value::Integer(i64::MIN)),
            (Type::FLOAT4, "0.1", Value::Single(0.1)),
            (Type::FLOAT8, "-0", Value::Double(-0.0)),
            (Type::FLOAT8, "-Infinity", Value::Double(f64::NEG_INFINITY)),
            (Type::FLOAT8, "NaN", Value::Double(f64::NAN)),
            (Type::NUMERIC, "1.10", Value::Decimal(b"1.10")),
            (Type::BYTEA, r"\x00ff", Value::Binary(&[0, 255])),
            (Type::BYTEA, r"\x", Value::Binary(&[])),
            (Type::OID, "7", Value::Text(b"7")),
        ];
        for (of, text, value) in cases {
            let mut row = Vec::new();
            Kind::of(of.oid()).encode(text.as_bytes(), &mut row).unwrap();
            assert_eq!(row, Row::from_iter([value]).as_bytes(), "{text}");
        }
    }

    #[test]
    fn an_unknown_form_stops_without_showing_the_value() {
        for kind in [Kind::Bool, Kind::Integer, Kind::Double, Kind::Binary] {
            let fault = kind.encode(br"\xsecret", &mut Vec::new()).unwrap_err();
            assert!(matches!(fault, Fault::Stopped(text) if !text.contains("secret")));
        }
    }
}
