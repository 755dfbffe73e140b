//! Values as plain JSON, without Extended JSON's wrappers.

use time::UtcDateTime;

use super::cell::{GENERIC_SUBTYPE, UUID_SUBTYPE};
use crate::event::hex_pair;
use crate::format::Json;
use crate::format::text::{write_base64, write_iso_seconds};
use crate::raw::{Decimal, Decoded, Malformed, Value};

/// The value of a JSON column. A value that has no plain form, such as a regular expression or NaN, keeps its wrapper.
pub fn write_plain(json: &mut Json<'_>, value: Value<'_>) -> Result<(), Malformed> {
    match value.decode()? {
        Decoded::Document(document) => json.nested(|json| {
            json.list(b"{}", document.fields(), |json, field| {
                let (name, value) = field?;
                json.text(name);
                json.raw(":");
                write_plain(json, value)
            })
        })?,
        Decoded::Array(array) => {
            json.nested(|json| {
                json.list(b"[]", array.fields(), |json, element| write_plain(json, element?.1))
            })?;
        }
        Decoded::ObjectId(id) => json.text(id.map(hex_pair).as_flattened()),
        Decoded::Date { millis } => quoted(json, |out| write_iso_date(out, millis)),
        Decoded::Binary { subtype: GENERIC_SUBTYPE, bytes } => quoted(json, |out| write_base64(out, bytes)),
        Decoded::Binary { subtype: UUID_SUBTYPE, bytes } if let Ok(uuid) = bytes.try_into() => {
            json.text(&uuid_text(uuid));
        }
        Decoded::Decimal(bytes) if Decimal::of_decimal128(bytes).is_some() => {
            json.text(bson::Decimal128::from_bytes(bytes).to_string().as_bytes());
        }
        _ => write_extended(json, value)?,
    }
    Ok(())
}

/// Not inlined, so that the frames of a deep document stay small.
#[inline(never)]
fn write_extended(json: &mut Json<'_>, value: Value<'_>) -> Result<(), Malformed> {
    json.value(value)
}

/// For text that needs no escapes.
#[inline]
pub fn quoted(json: &mut Json<'_>, write: impl FnOnce(&mut Vec<u8>)) {
    json.raw("\"");
    write(json.out);
    json.raw("\"");
}

pub fn uuid_text(uuid: &[u8; 16]) -> [u8; 36] {
    let mut text = [b'-'; 36];
    for (at, &byte) in [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34].into_iter().zip(uuid) {
        text[at..at + 2].copy_from_slice(&hex_pair(byte));
    }
    text
}

/// ISO 8601 in UTC, always with milliseconds. A year outside 0 to 9999 has a sign and six digits or more.
pub fn write_iso_date(out: &mut Vec<u8>, millis: i64) {
    // The calendar repeats every 400 years, so any date can be moved to where the `time` crate has it.
    const CYCLE_SECONDS: i64 = 146_097 * 86_400;
    let (seconds, fraction) = (millis.div_euclid(1000), millis.rem_euclid(1000));
    let date =
        UtcDateTime::from_unix_timestamp(seconds.rem_euclid(CYCLE_SECONDS)).expect("it is before 2370");
    let (start, cycles) = (out.len(), seconds.div_euclid(CYCLE_SECONDS));
    write_iso_seconds(out, date);
    if cycles != 0 {
        let year = i64::from(date.year()) + 400 * cycles;
        let year = if (0..=9999).contains(&year) { format!("{year:04}") } else { format!("{year:+07}") };
        out.splice(start..start + 4, year.bytes());
    }
    out.push(b'.');
    out.extend([fraction / 100, fraction / 10 % 10, fraction % 10].map(|digit| b'0' + digit as u8));
    out.push(b'Z');
}

pub fn iso_date(millis: i64) -> String {
    let mut text = Vec::new();
    write_iso_date(&mut text, millis);
    text.into_iter().map(char::from).collect()
}
