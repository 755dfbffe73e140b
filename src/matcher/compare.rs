//! The order in which MongoDB sorts values, without a collation.

use std::cmp::Ordering;

use crate::raw::{Decimal, Decoded, Document, Kind, Value};

/// A double holds every whole number up to this one exactly.
const MAX_EXACT_INTEGER: u64 = 1 << 53;
const DECIMAL_DIGITS: u32 = 34;
/// Enough to write any double exactly.
const MAX_DOUBLE_DIGITS: u32 = 767;

/// Values are compared by content only if their types have the same rank. All numbers have one, and so have strings and
/// symbols.
pub fn type_rank(kind: Kind) -> u8 {
    match kind {
        Kind::MinKey => 0,
        Kind::Undefined => 1,
        Kind::Null => 2,
        Kind::Double | Kind::Int32 | Kind::Int64 | Kind::Decimal => 3,
        Kind::String | Kind::Symbol => 4,
        Kind::Document => 5,
        Kind::Array => 6,
        Kind::Binary => 7,
        Kind::ObjectId => 8,
        Kind::Bool => 9,
        Kind::Date => 10,
        Kind::Timestamp => 11,
        Kind::Regex => 12,
        Kind::DbPointer => 13,
        Kind::Code => 14,
        Kind::CodeWithScope => 15,
        Kind::MaxKey => 16,
    }
}

/// It descends no deeper than the shallower of the two, and one of them is always a filter's own.
pub fn compare(one: Value<'_>, other: Value<'_>) -> Ordering {
    use Decoded::{Array, Binary, Bool, Date, Document, String, Symbol, Timestamp};
    type_rank(one.kind()).cmp(&type_rank(other.kind())).then_with(|| match (one.decode(), other.decode()) {
        (Ok(String(one) | Symbol(one)), Ok(String(other) | Symbol(other))) => one.cmp(other),
        (Ok(Document(one) | Array(one)), Ok(Document(other) | Array(other))) => compare_fields(one, other),
        (Ok(Binary { .. }), Ok(Binary { .. })) => {
            (one.size(), one.bytes()).cmp(&(other.size(), other.bytes()))
        }
        (Ok(Bool(one)), Ok(Bool(other))) => one.cmp(&other),
        (Ok(Date { millis: one }), Ok(Date { millis: other })) => one.cmp(&other),
        (Ok(Timestamp(one)), Ok(Timestamp(other))) => one.cmp(&other),
        _ => match (Number::of(one), Number::of(other)) {
            (Some(one), Some(other)) => one.compare(other),
            _ => one.bytes().cmp(other.bytes()),
        },
    })
}

pub fn is_nan(value: Value<'_>) -> bool {
    matches!(Number::of(value), Some(Number::Double(number)) if number.is_nan())
}

fn compare_fields(one: Document<'_>, other: Document<'_>) -> Ordering {
    let (mut one, mut other) = (one.fields().flatten(), other.fields().flatten());
    loop {
        let order = match (one.next(), other.next()) {
            (Some((name, value)), Some((other_name, other_value))) => (type_rank(value.kind()), name)
                .cmp(&(type_rank(other_value.kind()), other_name))
                .then_with(|| compare(value, other_value)),
            (one, other) => return one.is_some().cmp(&other.is_some()),
        };
        if order.is_ne() {
            return order;
        }
    }
}

/// A decimal NaN or infinity is held as the double that it equals.
#[derive(Clone, Copy)]
enum Number {
    Double(f64),
    Exact(Decimal),
}

impl Number {
    fn of(value: Value<'_>) -> Option<Self> {
        Some(match value.decode().ok()? {
            Decoded::Double(number) => Self::Double(number),
            Decoded::Int32(number) => Self::Double(number.into()),
            Decoded::Int64(number) if number.unsigned_abs() <= MAX_EXACT_INTEGER => {
                Self::Double(number as f64)
            }
            Decoded::Int64(number) => Self::Exact(Decimal { digits: number.into(), exponent: 0 }),
            Decoded::Decimal(bytes) => match Decimal::of_decimal128(bytes) {
                Some(finite) => Self::Exact(finite),
                None => Self::Double(bson::Decimal128::from_bytes(bytes).to_string().parse().ok()?),
            },
            _ => return None,
        })
    }

    /// NaN equals itself, and is less than any other number.
    fn compare(self, other: Self) -> Ordering {
        match (self, other) {
            (Self::Double(one), Self::Double(other)) => {
                one.partial_cmp(&other).unwrap_or_else(|| other.is_nan().cmp(&one.is_nan()))
            }
            (Self::Exact(one), Self::Exact(other)) => compare_decimals(one, other),
            // The server compares the exact values, so 0.1 as a double equals no decimal. None lies between a double and
            // its nearest decimal, so only a tie with that one needs the rest of the double's digits.
            (Self::Double(one), Self::Exact(other)) => match Decimal::parse(&scientific(one, DECIMAL_DIGITS))
            {
                Some(nearest) => {
                    compare_decimals(nearest, other).then_with(|| compare_with_nearest_decimal(one))
                }
                None => Self::Double(one).compare(Self::Double(0.0)),
            },
            (Self::Exact(_), Self::Double(_)) => other.compare(self).reverse(),
        }
    }
}

fn scientific(number: f64, digits: u32) -> String {
    format!("{number:.*e}", digits as usize - 1)
}

fn compare_with_nearest_decimal(number: f64) -> Ordering {
    let [exact, nearest] = [MAX_DOUBLE_DIGITS, DECIMAL_DIGITS].map(|digits| scientific(number, digits));
    let [exact, nearest] =
        [&exact, &nearest].map(|it| it.split('e').next().map(|it| it.trim_end_matches('0')));
    if number < 0.0 { nearest.cmp(&exact) } else { exact.cmp(&nearest) }
}

fn compare_decimals(one: Decimal, other: Decimal) -> Ordering {
    // With the same number of digits, the exponent decides before they do.
    let sort_key = |Decimal { digits, exponent }| {
        let padding = DECIMAL_DIGITS - 1 - digits.unsigned_abs().checked_ilog10().unwrap_or(0);
        let sign = digits.signum();
        (sign, sign * i128::from(exponent - padding.cast_signed()), digits * 10_i128.pow(padding))
    };
    sort_key(one).cmp(&sort_key(other))
}
