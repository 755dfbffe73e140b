//! The two ways in which the oplog records an update: a `$v:2` diff, and the older `$set` and `$unset`.

use super::DecodeError;
use super::error::{MAX_PATH_BYTES, excerpt};
use crate::event::{Segment, UpdateDescription};
use crate::raw::{Document, MAX_DEPTH, Malformed, Value};

pub fn describe(update: Document<'_>) -> Result<UpdateDescription<'_>, DecodeError> {
    match update.get("$v")?.map(Value::as_integer) {
        Some(Some(2)) => describe_diff(update),
        Some(Some(1)) | None => describe_operators(update),
        Some(_) => Err(unknown(b"$v")),
    }
}

fn describe_operators(update: Document<'_>) -> Result<UpdateDescription<'_>, DecodeError> {
    let mut description = UpdateDescription::from_operators();
    for field in update.fields() {
        match field? {
            (b"$v", _) => {}
            (operator @ (b"$set" | b"$unset"), paths) => {
                for field in section(operator, paths)?.fields() {
                    let (path, value) = field?;
                    match operator {
                        b"$set" => description.update(&[Segment::Name(path)], value),
                        _ => description.remove(&[Segment::Name(path)]),
                    }
                }
            }
            (other, _) => return Err(unknown(other)),
        }
    }
    Ok(description)
}

fn describe_diff(update: Document<'_>) -> Result<UpdateDescription<'_>, DecodeError> {
    let mut diff = None;
    for field in update.fields() {
        match field? {
            (b"$v", _) => {}
            (b"diff", value) => diff = value.as_document(),
            (other, _) => return Err(unknown(other)),
        }
    }
    let diff = diff.ok_or(DecodeError::Field("diff"))?;
    let walk = |description| {
        let mut walk = DiffWalk { description, path: Vec::with_capacity(4) };
        walk.object(diff).map(|()| walk.description)
    };
    let description = walk(UpdateDescription::default())?;
    if description.has_equal_paths() {
        walk(UpdateDescription::with_escaped_names())
    } else {
        Ok(description)
    }
}

struct DiffWalk<'a> {
    description: UpdateDescription<'a>,
    path: Vec<Segment<'a>>,
}

impl<'a> DiffWalk<'a> {
    /// `d` lists removed fields, `u` changed ones, `i` new ones, and `s<name>` is a diff of one field.
    fn object(&mut self, diff: Document<'a>) -> Result<(), DecodeError> {
        for field in diff.fields() {
            match field? {
                (name @ (b"d" | b"u" | b"i"), fields) => {
                    for field in section(name, fields)?.fields() {
                        let (child, value) = field?;
                        self.leaf(Segment::Name(child), (name != b"d").then_some(value))?;
                    }
                }
                (name @ [b's', child @ ..], nested) => {
                    self.descend(Segment::Name(child), section(name, nested)?)?
                }
                (other, _) => return Err(unknown(other)),
            }
        }
        Ok(())
    }

    /// `l` is the new length, `u<index>` a changed element, and `s<index>` a diff of one.
    fn array(&mut self, diff: Document<'a>) -> Result<(), DecodeError> {
        for field in diff.fields().skip(1) {
            let (name, value) = field?;
            let index = |digits| str::from_utf8(digits).ok().and_then(|digits| digits.parse().ok());
            let element = |digits| index(digits).map(Segment::Index).ok_or_else(|| unknown(name));
            match name {
                b"l" => {
                    let length = value.as_integer().and_then(|length| u32::try_from(length).ok());
                    self.description.truncate(&self.path, length.ok_or_else(|| unknown(name))?);
                    self.check_size()?;
                }
                [b'u', digits @ ..] => self.leaf(element(digits)?, Some(value))?,
                [b's', digits @ ..] => self.descend(element(digits)?, section(name, value)?)?,
                other => return Err(unknown(other)),
            }
        }
        Ok(())
    }

    fn descend(&mut self, into: Segment<'a>, diff: Document<'a>) -> Result<(), DecodeError> {
        if self.path.len() == MAX_DEPTH {
            return Err(Malformed::Depth.into());
        }
        self.path.push(into);
        if is_array_diff(diff) {
            self.array(diff)?
        } else {
            self.object(diff)?
        }
        self.path.pop();
        Ok(())
    }

    fn leaf(&mut self, at: Segment<'a>, value: Option<Value<'a>>) -> Result<(), DecodeError> {
        self.path.push(at);
        match value {
            Some(value) => self.description.update(&self.path, value),
            None => self.description.remove(&self.path),
        }
        self.path.pop();
        self.check_size()
    }

    fn check_size(&self) -> Result<(), DecodeError> {
        if self.description.path_bytes() > MAX_PATH_BYTES { Err(DecodeError::PathsTooLong) } else { Ok(()) }
    }
}

pub fn is_array_diff(diff: Document<'_>) -> bool {
    matches!(diff.fields().next(), Some(Ok((b"a", marker))) if marker.is_true())
}

fn section<'a>(name: &[u8], value: Value<'a>) -> Result<Document<'a>, DecodeError> {
    value.as_document().ok_or_else(|| unknown(name))
}

fn unknown(name: &[u8]) -> DecodeError {
    DecodeError::UnknownUpdate(excerpt(name))
}
