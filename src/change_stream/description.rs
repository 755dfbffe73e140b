//! The server's own `updateDescription`, which is all that a change stream tells of an update before MongoDB 6.0.
//!
//! It has dotted paths in place of the oplog's nested names. `a.0` may therefore be an element of an array or a field
//! named `0`, unless the server adds `disambiguatedPaths`.

use std::collections::HashMap;

use crate::event::{Segment, UpdateDescription};
use crate::oplog::DecodeError;
use crate::raw::{Document, Value};

const MALFORMED: DecodeError = DecodeError::Field("updateDescription");

#[derive(Clone, Copy)]
pub enum Edit<'a> {
    Set(Value<'a>),
    Remove,
    Truncate(u32),
}

pub struct DescribedUpdate<'a> {
    /// A step of digits is given as an index, unless the server has said otherwise.
    pub edits: Vec<(Vec<Segment<'a>>, Edit<'a>)>,
    /// Whether the server has said which steps are names.
    pub is_disambiguated: bool,
    /// The oplog's older form, with `$set` and `$unset`, cannot.
    can_truncate: bool,
}

impl<'a> DescribedUpdate<'a> {
    pub fn parse(description: Document<'a>) -> Result<Self, DecodeError> {
        let table = description.get("disambiguatedPaths")?.and_then(Value::as_document);
        let listed: HashMap<_, _> = table.unwrap_or(Document::EMPTY).fields().collect::<Result<_, _>>()?;
        let steps = |path: &'a [u8]| {
            listed.get(path).map_or_else(|| Some(Segment::split(path)), |&it| listed_steps(it))
        };
        let truncated = description.get("truncatedArrays")?.and_then(Value::as_array);
        let updated = description.get("updatedFields")?.and_then(Value::as_document).ok_or(MALFORMED)?;
        let removed = description.get("removedFields")?.and_then(Value::as_array).ok_or(MALFORMED)?;

        let mut edits = Vec::new();
        for field in updated.fields() {
            let (path, value) = field?;
            edits.push((steps(path).ok_or(MALFORMED)?, Edit::Set(value)));
        }
        for element in removed.fields() {
            edits.push((element?.1.as_text().and_then(steps).ok_or(MALFORMED)?, Edit::Remove));
        }
        for element in truncated.unwrap_or(Document::EMPTY).fields() {
            let truncation = |array: Document<'a>| {
                let length = array.at(b"newSize")?.as_integer()?.try_into().ok()?;
                Some((steps(array.at(b"field")?.as_text()?)?, Edit::Truncate(length)))
            };
            edits.push(element?.1.as_document().and_then(truncation).ok_or(MALFORMED)?);
        }
        Ok(Self { edits, is_disambiguated: table.is_some(), can_truncate: truncated.is_some() })
    }

    pub fn description(&self) -> UpdateDescription<'a> {
        let mut description = if self.can_truncate {
            UpdateDescription::default()
        } else {
            UpdateDescription::from_operators()
        };
        for (path, edit) in &self.edits {
            match *edit {
                Edit::Set(value) => description.update(path, value),
                Edit::Remove => description.remove(path),
                Edit::Truncate(length) => description.truncate(path, length),
            }
        }
        description
    }
}

fn listed_steps(steps: Value<'_>) -> Option<Vec<Segment<'_>>> {
    let step = |(_, step): (_, Value<'_>)| step.as_integer()?.try_into().ok().map(Segment::Index);
    let steps = steps.as_array()?.fields().map(Result::ok);
    steps.map(|field| field?.1.as_text().map(Segment::Name).or_else(|| step(field?))).collect()
}
