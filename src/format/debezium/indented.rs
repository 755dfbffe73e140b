//! A document as Debezium's outbox router turns it into text: canonical Extended JSON, indented by two spaces.

use super::java_json::{JavaJson, Style};
use crate::raw::{Document, Malformed};

pub fn indented_json(document: Document<'_>) -> Result<Vec<u8>, Malformed> {
    let mut compact = Vec::new();
    JavaJson::<false>::new(&mut compact, Style::Canonical).fields(document.fields())?;

    let (mut out, mut depth, mut is_in_string) = (Vec::with_capacity(2 * compact.len()), 0, false);
    let new_line = |out: &mut Vec<u8>, depth: usize| {
        out.push(b'\n');
        out.resize(out.len() + 2 * depth, b' ');
    };
    let mut bytes = compact.into_iter().peekable();
    while let Some(byte) = bytes.next() {
        if !is_in_string && matches!(byte, b'}' | b']') {
            depth -= 1;
            new_line(&mut out, depth);
        }
        out.push(byte);
        match byte {
            b'"' => is_in_string = !is_in_string,
            b'\\' => out.extend(bytes.next()),
            _ if is_in_string => {}
            b'{' | b'[' if let Some(end) = bytes.next_if(|next| matches!(next, b'}' | b']')) => out.push(end),
            b'{' | b'[' => {
                depth += 1;
                new_line(&mut out, depth);
            }
            b',' => new_line(&mut out, depth),
            _ => {}
        }
    }
    Ok(out)
}
