//! Comparison and exact arithmetic on values, whichever way an engine represents a number.

use std::cmp::Ordering;
use std::str::FromStr;

use bigdecimal::{BigDecimal, ToPrimitive};
use toklat_protocol::Value;

/// A float counts as the shortest decimal that reads back as it, which is what its writer typed.
pub(crate) fn exact(value: Value<'_>) -> Option<BigDecimal> {
    match value {
        Value::Integer(number) => Some(number.into()),
        Value::Double(_) | Value::Single(_) | Value::Decimal(_) => {
            BigDecimal::from_str(&value.to_string()).ok()
        }
        Value::Null | Value::Text(_) | Value::Binary(_) => None,
    }
}

/// Equal as values: identical, or the same number. Conflicts are found with this, so that
/// `1.50` from one engine and `1.5` from another are none.
pub(crate) fn equivalent(a: Value<'_>, b: Value<'_>) -> bool {
    match (a, b) {
        (Value::Integer(a), Value::Integer(b)) => a == b,
        _ => a == b || exact(a).is_some_and(|a| exact(b) == Some(a)),
    }
}

/// Numbers by value, text and binary by bytes. `None` for NULL, NaN and unlike kinds.
pub(crate) fn compare(a: Value<'_>, b: Value<'_>) -> Option<Ordering> {
    let as_float = |value: Value<'_>| value.to_string().parse::<f64>().ok();
    match (a, b) {
        (Value::Integer(a), Value::Integer(b)) => Some(a.cmp(&b)),
        (Value::Text(a), Value::Text(b)) | (Value::Binary(a), Value::Binary(b)) => Some(a.cmp(b)),
        (Value::Text(_), _) | (_, Value::Text(_)) => None,
        _ => match (exact(a), exact(b)) {
            (Some(a), Some(b)) => Some(a.cmp(&b)),
            // An infinity has no exact form.
            _ => as_float(a)?.partial_cmp(&as_float(b)?),
        },
    }
}

/// A number that owns its digits.
#[derive(Debug, Clone)]
pub(crate) enum Sum {
    Small(Value<'static>),
    Decimal(String),
}

impl Sum {
    pub fn value(&self) -> Value<'_> {
        match self {
            Sum::Small(value) => *value,
            Sum::Decimal(digits) => Value::Decimal(digits.as_bytes()),
        }
    }
}

/// `current + new - old`, computed exactly. `None` unless all three are finite numbers.
pub(crate) fn add_difference(current: Value<'_>, old: Value<'_>, new: Value<'_>) -> Option<Sum> {
    if let (Value::Integer(current), Value::Integer(old), Value::Integer(new)) = (current, old, new)
    {
        let sum = i128::from(current) + i128::from(new) - i128::from(old);
        // An overflow stays exact; a column that cannot hold it refuses it.
        let small = i64::try_from(sum).map(|sum| Sum::Small(Value::Integer(sum)));
        return Some(small.unwrap_or_else(|_| Sum::Decimal(sum.to_string())));
    }
    let terms = [exact(current)?, exact(old)?, exact(new)?];
    let scale = terms.iter().map(BigDecimal::fractional_digit_count).max()?;
    let digits = (&terms[0] + &terms[2] - &terms[1]).with_scale(scale).to_plain_string();
    let is_float = |value| matches!(value, Value::Double(_) | Value::Single(_));
    if matches!(new, Value::Single(_)) {
        let sum = digits.parse::<f32>().ok().filter(|sum| sum.is_finite())?;
        Some(Sum::Small(Value::Single(sum)))
    } else if [current, old, new].into_iter().any(is_float) {
        let sum = digits.parse::<f64>().ok().filter(|sum| sum.is_finite())?;
        Some(Sum::Small(Value::Double(sum)))
    } else {
        Some(Sum::Decimal(digits))
    }
}

/// The one form that all equivalent numbers share.
pub(crate) fn canonical(number: &BigDecimal) -> Sum {
    match number.to_i64().filter(|_| number.is_integer()) {
        Some(integer) => Sum::Small(Value::Integer(integer)),
        None => Sum::Decimal(number.normalized().to_scientific_notation()),
    }
}
