//! Applies a `$v:2` diff to a document, as the server does, so that even the order of fields is the same.

use std::collections::HashMap;

use super::DecodeError;
use super::error::excerpt;
use super::update::is_array_diff;
use crate::raw::{Document, DocumentBuf, MAX_DEPTH, Malformed, Value};

/// MongoDB refuses an update that would pad an array further.
const MAX_PADDING: usize = 1_500_000;

/// `update` is the `o` of an entry that has been decoded.
pub fn apply(before: Document<'_>, update: Document<'_>) -> Result<DocumentBuf, DecodeError> {
    object(before, update.get("diff")?.and_then(Value::as_document).ok_or(DecodeError::Field("diff"))?, 0)
}

#[derive(Clone, Copy)]
enum Edit<'a> {
    Remove,
    Set(Value<'a>),
    Descend(Document<'a>),
}

fn object(before: Document<'_>, diff: Document<'_>, depth: usize) -> Result<DocumentBuf, DecodeError> {
    let mut edits = HashMap::new();
    let mut appended = Vec::new();
    for section in diff.fields() {
        let (kind, section) = section?;
        let section = section.as_document().ok_or_else(|| unknown(kind))?;
        if let [b's', name @ ..] = kind {
            edits.insert(name, Edit::Descend(section));
            continue;
        }
        for field in section.fields() {
            let (name, value) = field?;
            // An inserted field leaves any place that it had, and goes to the end.
            edits.insert(name, if kind == b"u" { Edit::Set(value) } else { Edit::Remove });
            if kind != b"d" {
                appended.push((name, value, kind == b"i"));
            }
        }
    }

    let mut after = DocumentBuf::default();
    for field in before.fields() {
        let (name, old) = field?;
        push_edited(&mut after, name, old, edits.remove(name), depth)?;
    }
    for (name, value, inserted) in appended {
        if inserted || edits.contains_key(name) {
            after.push(name, value);
        }
    }
    Ok(after)
}

fn array(before: Document<'_>, diff: Document<'_>, depth: usize) -> Result<DocumentBuf, DecodeError> {
    let old: Vec<_> = before.fields().map(|element| Ok(element?.1)).collect::<Result<_, Malformed>>()?;
    let mut edits = HashMap::new();
    let mut length = old.len();
    for field in diff.fields().skip(1) {
        let (name, value) = field?;
        let index = || str::from_utf8(name.get(1..)?).ok()?.parse::<u32>().ok().map(|index| index as usize);
        match (name.first(), index()) {
            (Some(b'l'), _) => {
                length = value.as_integer().and_then(|it| it.try_into().ok()).ok_or_else(|| unknown(name))?;
            }
            (Some(b'u'), Some(index)) => {
                edits.insert(index, Edit::Set(value));
                length = length.max(index + 1);
            }
            (Some(b's'), Some(index)) => {
                edits.insert(index, Edit::Descend(value.as_document().ok_or_else(|| unknown(name))?));
            }
            _ => return Err(unknown(name)),
        }
    }
    if length > old.len() + edits.len() + MAX_PADDING {
        return Err(DecodeError::DiffDoesNotFit);
    }

    let mut after = DocumentBuf::default();
    for index in 0..length {
        let old = old.get(index).copied().unwrap_or(Value::NULL);
        push_edited(
            &mut after,
            itoa::Buffer::new().format(index).as_bytes(),
            old,
            edits.remove(&index),
            depth,
        )?;
    }
    Ok(after)
}

fn push_edited(
    after: &mut DocumentBuf,
    name: &[u8],
    old: Value<'_>,
    edit: Option<Edit<'_>>,
    depth: usize,
) -> Result<(), DecodeError> {
    match edit {
        None => after.push(name, old),
        Some(Edit::Remove) => {}
        Some(Edit::Set(new)) => after.push(name, new),
        Some(Edit::Descend(_)) if depth == MAX_DEPTH => return Err(Malformed::Depth.into()),
        Some(Edit::Descend(diff)) if is_array_diff(diff) => {
            let old = old.as_array().ok_or(DecodeError::DiffDoesNotFit)?;
            after.push(name, Value::array(array(old, diff, depth + 1)?.view()));
        }
        Some(Edit::Descend(diff)) => {
            let old = old.as_document().ok_or(DecodeError::DiffDoesNotFit)?;
            after.push(name, object(old, diff, depth + 1)?.view().into());
        }
    }
    Ok(())
}

fn unknown(name: &[u8]) -> DecodeError {
    DecodeError::UnknownUpdate(excerpt(name))
}
