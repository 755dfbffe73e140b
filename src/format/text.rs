//! JSON strings from bytes that ought to be UTF-8.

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

/// Printable ASCII that needs no escape. Without an early exit the compiler can vectorise the loop.
#[inline(always)]
fn is_plain(text: &[u8]) -> bool {
    !text.iter().fold(false, |found, &byte| found | needs_escape(byte) | !byte.is_ascii())
}

#[inline(always)]
fn needs_escape(byte: u8) -> bool {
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
