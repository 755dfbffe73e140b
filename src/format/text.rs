//! The text inside JSON strings: bytes that ought to be UTF-8, and the spellings of other values.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use time::UtcDateTime;

/// Writes `text` in quotes. Returns false if it was not UTF-8, and so got replacement characters.
#[inline(always)]
pub fn write_quoted(out: &mut Vec<u8>, text: &[u8]) -> bool {
    out.push(b'"');
    let valid = if is_plain(text) {
        out.extend_from_slice(text);
        true
    } else {
        write_escaped(out, text)
    };
    out.push(b'"');
    valid
}

/// Printable ASCII that needs no escape. Most text is too short to pay for a vector loop, so a table is faster.
#[inline(always)]
pub fn is_plain(text: &[u8]) -> bool {
    match text.last_chunk::<16>() {
        Some(last) => text.as_chunks().0.iter().all(is_plain_block) && is_plain_block(last),
        None => text.iter().all(|&byte| PLAIN[usize::from(byte)]),
    }
}

/// Without an early exit the compiler takes all 16 bytes at once.
#[inline(always)]
fn is_plain_block(block: &[u8; 16]) -> bool {
    block.iter().fold(true, |all, &byte| all & is_plain_byte(byte))
}

#[inline(always)]
const fn is_plain_byte(byte: u8) -> bool {
    !needs_escape(byte) & (byte < 0x7f)
}

const PLAIN: [bool; 256] = {
    let (mut table, mut byte) = ([false; 256], 0);
    while byte < table.len() {
        table[byte] = is_plain_byte(byte as u8);
        byte += 1;
    }
    table
};

#[inline(always)]
const fn needs_escape(byte: u8) -> bool {
    (byte < 0x20) | (byte == b'"') | (byte == b'\\')
}

fn write_escaped(out: &mut Vec<u8>, text: &[u8]) -> bool {
    let repaired = String::from_utf8_lossy(text);
    let mut rest = repaired.as_bytes();
    while let Some(at) = rest.iter().position(|&byte| needs_escape(byte)) {
        out.extend_from_slice(&rest[..at]);
        match rest[at] {
            b'"' => out.extend_from_slice(br#"\""#),
            b'\\' => out.extend_from_slice(br"\\"),
            b'\n' => out.extend_from_slice(br"\n"),
            b'\r' => out.extend_from_slice(br"\r"),
            b'\t' => out.extend_from_slice(br"\t"),
            control => {
                out.extend_from_slice(br"\u00");
                out.extend_from_slice(&hex_pair(control));
            }
        }
        rest = &rest[at + 1..];
    }
    out.extend_from_slice(rest);
    matches!(repaired, std::borrow::Cow::Borrowed(_))
}

#[inline(always)]
pub fn hex_pair(byte: u8) -> [u8; 2] {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 0xf)]]
}

pub fn write_base64(out: &mut Vec<u8>, bytes: &[u8]) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    BASE64.encode_slice(bytes, &mut out[start..]).expect("the room made is what padded base64 takes");
}

/// `2026-01-31T12:00:00`, for a year of four digits.
pub fn write_iso_seconds(out: &mut Vec<u8>, date: UtcDateTime) {
    let (year, month, day) = date.to_calendar_date();
    let (hour, minute, second) = date.as_hms();
    let mut text = *b"0000-00-00T00:00:00";
    let pairs = [(year / 100) as u8, (year % 100) as u8, month as u8, day, hour, minute, second];
    for (at, pair) in [0, 2, 5, 8, 11, 14, 17].into_iter().zip(pairs) {
        text[at] += pair / 10;
        text[at + 1] += pair % 10;
    }
    out.extend_from_slice(&text);
}

pub fn name_of_non_finite(number: f64) -> &'static [u8] {
    match number {
        f64::INFINITY => b"Infinity",
        f64::NEG_INFINITY => b"-Infinity",
        _ => b"NaN",
    }
}

/// The options of a regular expression.
pub fn sorted_flags(options: &[u8]) -> Vec<u8> {
    let mut options = options.to_vec();
    // Sorting the bytes of anything else would tear characters apart.
    if options.is_ascii() {
        options.sort_unstable();
    }
    options
}
