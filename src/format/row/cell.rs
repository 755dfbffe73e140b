//! Which values a column takes. A value fits only if the column gives it back unchanged.

use std::ops::RangeInclusive;

use super::column::ColumnType;
use crate::raw::{Decimal, Decoded, Malformed, Value};

pub const GENERIC_SUBTYPE: u8 = 0;
pub const UUID_SUBTYPE: u8 = 4;

/// A double holds every whole number up to this one.
pub const MAX_EXACT_INTEGER: u64 = 1 << 53;

/// The years 1 to 9999, in milliseconds. SQL promises no others, and a sink stops at a value that its database refuses.
pub const SQL_DATES: RangeInclusive<i64> = -62_135_596_800_000..=253_402_300_799_999;

/// A value as its column has it.
#[derive(Debug, Clone, Copy)]
pub enum Cell<'a> {
    Text(&'a [u8]),
    ObjectId([u8; 12]),
    Uuid(&'a [u8; 16]),
    Boolean(bool),
    Integer(i64),
    Double(f64),
    /// `shown` is how many digits the stored number has after its point, up to the column's `scale`.
    Decimal {
        unscaled: i128,
        scale: u8,
        shown: u8,
    },
    Date {
        millis: i64,
    },
    Bytes(&'a [u8]),
    Json(Value<'a>),
}

impl<'a> Cell<'a> {
    /// `None` if the value does not fit.
    #[inline]
    pub fn of(
        value: Value<'a>,
        kind: ColumnType,
        dates: &RangeInclusive<i64>,
    ) -> Result<Option<Self>, Malformed> {
        use ColumnType as Type;
        Ok(match (kind, value.decode()?) {
            (Type::Json, _) => Some(Self::Json(value)),
            // PostgreSQL refuses a zero byte in text.
            (Type::String, Decoded::String(text)) => (!text.contains(&0)).then_some(Self::Text(text)),
            (Type::String, Decoded::ObjectId(id)) => Some(Self::ObjectId(id)),
            (Type::String | Type::Uuid, Decoded::Binary { subtype: UUID_SUBTYPE, bytes }) => {
                bytes.try_into().ok().map(Self::Uuid)
            }
            (Type::Bytes, Decoded::Binary { subtype: GENERIC_SUBTYPE, bytes }) => Some(Self::Bytes(bytes)),
            (Type::Boolean, Decoded::Bool(truth)) => Some(Self::Boolean(truth)),
            (Type::Timestamp, Decoded::Date { millis }) => {
                dates.contains(&millis).then_some(Self::Date { millis })
            }
            (Type::Int, number) => whole(number).filter(|&it| i32::try_from(it).is_ok()).map(Self::Integer),
            (Type::Long, number) => whole(number).map(Self::Integer),
            (Type::Double, Decoded::Double(number)) => number.is_finite().then_some(Self::Double(number)),
            (Type::Double, number) => {
                whole(number).filter(|it| it.unsigned_abs() <= MAX_EXACT_INTEGER).map(Self::Integer)
            }
            (Type::Decimal { precision, scale }, number) => decimal(number).and_then(|number| {
                let shown = (-number.exponent).clamp(0, scale.into()) as u8;
                Some(Self::Decimal { unscaled: number.unscaled(precision, scale)?, scale, shown })
            }),
            _ => None,
        })
    }
}

/// A number of any type that equals a 64-bit integer.
#[inline]
pub fn whole(number: Decoded<'_>) -> Option<i64> {
    match number {
        Decoded::Int32(number) => Some(number.into()),
        Decoded::Int64(number) => Some(number),
        Decoded::Double(number) if number.fract() == 0.0 => i64::try_from(number as i128).ok(),
        Decoded::Decimal(bytes) => Decimal::of_decimal128(bytes)?.unscaled(19, 0)?.try_into().ok(),
        _ => None,
    }
}

/// A finite number of any type.
pub fn decimal(number: Decoded<'_>) -> Option<Decimal> {
    match number {
        Decoded::Decimal(bytes) => Decimal::of_decimal128(bytes),
        _ => match (whole(number), number) {
            (Some(whole), _) => Some(Decimal { digits: whole.into(), exponent: 0 }),
            (None, Decoded::Double(number)) => Decimal::of_double(number),
            _ => None,
        },
    }
}
