//! The text inside JSON strings: bytes that ought to be UTF-8, and the spellings of other values.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use time::UtcDateTime;

use crate::event::hex_pair;

/// Writes `text` in quotes. Returns false if it was not UTF-8, and so got replacement characters.
#[inline(always)]
pub fn write_quoted(out: &mut Vec<u8>, text: &[u8]) -> bool {
    out.push(b'"');
    let valid = write_if_plain(out, text) || write_escaped(out, text);
    out.push(b'"');
    valid
}

/// Writes `text` if it is printable ASCII that needs no escape, and says whether it did.
// Unoptimised, inlining would swell the frames of a deep document past the stack.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn write_if_plain(out: &mut Vec<u8>, text: &[u8]) -> bool {
    match text.len() {
        0 => true,
        1 => write_by_ends::<1>(out, text),
        2..4 => write_by_ends::<2>(out, text),
        4..8 => write_by_ends::<4>(out, text),
        8..16 => write_by_ends::<8>(out, text),
        _ if text.as_chunks().0.iter().all(is_plain_block)
            && text.last_chunk().is_some_and(is_plain_block) =>
        {
            out.extend_from_slice(text);
            true
        }
        _ => false,
    }
}

/// Short text is its first and its last `N` bytes, which overlap. Fixed sizes need no loop and no call to `memcpy`.
#[inline(always)]
fn write_by_ends<const N: usize>(out: &mut Vec<u8>, text: &[u8]) -> bool {
    let (Some(&head), Some(&tail)) = (text.first_chunk::<N>(), text.last_chunk::<N>()) else { return false };
    let widened = |end: [u8; N]| {
        let mut word = [b' '; 8];
        word[..N].copy_from_slice(&end);
        u64::from_le_bytes(word)
    };
    // Ends of up to four bytes share one word, padded with spaces.
    let words = if N == 8 {
        [widened(head), widened(tail)]
    } else {
        [widened(head) << 32 | widened(tail) & 0xffff_ffff; 2]
    };
    if !(is_plain_word(words[0]) & is_plain_word(words[1])) {
        return false;
    }
    let start = out.len();
    out.extend_from_slice(&head);
    out.truncate(start + text.len() - N);
    out.extend_from_slice(&tail);
    true
}

/// All eight bytes at once: each sum or difference sets the top bit of a byte that is out of its range.
#[inline(always)]
fn is_plain_word(word: u64) -> bool {
    let each = |byte| u64::from_ne_bytes([byte; 8]);
    let has = |byte| (word ^ each(byte)).wrapping_sub(each(1));
    (word | word.wrapping_add(each(1)) | word.wrapping_sub(each(b' ')) | has(b'"') | has(b'\\')) & each(0x80)
        == 0
}

/// Without an early exit the compiler takes all 16 bytes at once.
#[inline(always)]
fn is_plain_block(block: &[u8; 16]) -> bool {
    block.iter().fold(true, |all, &byte| all & is_plain(byte))
}

#[inline(always)]
pub const fn is_plain(byte: u8) -> bool {
    !needs_escape(byte) & (byte < 0x7f)
}

#[inline(always)]
const fn needs_escape(byte: u8) -> bool {
    (byte < 0x20) | (byte == b'"') | (byte == b'\\')
}

fn write_escaped(out: &mut Vec<u8>, text: &[u8]) -> bool {
    let repaired = repaired(text);
    let mut rest = repaired.as_bytes();
    while let Some(at) = find(rest, needs_escape) {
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
    matches!(repaired, Cow::Borrowed(_))
}

/// Like `String::from_utf8_lossy`, and many times faster on text that is valid.
pub fn repaired(text: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text), Cow::Borrowed)
}

/// Like `position`, but it skips 16 bytes at a time.
#[inline(always)]
pub fn find(text: &[u8], is_wanted: impl Fn(u8) -> bool) -> Option<usize> {
    let has_none = |block: &&[u8; 16]| !block.iter().fold(false, |any, &byte| any | is_wanted(byte));
    let passed = 16 * text.as_chunks().0.iter().take_while(has_none).count();
    text[passed..].iter().position(|&byte| is_wanted(byte)).map(|at| passed + at)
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
