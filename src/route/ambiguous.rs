//! Updates whose dotted paths leave open whether `keep` publishes them. MongoDB 5.0 has these.
//!
//! With `keep = ["items.price"]`, the path `items.0.price` is kept if `items` is an array, and hidden if `0` is a field's
//! name. So such an edit takes its value from the document as it is now, after the rules. That can show nothing that is
//! hidden, and if the value has changed again since, the event of that follows.

use super::Redaction;
use crate::change_stream::{DescribedUpdate, Edit};
use crate::event::{Change, UpdateForm};
use crate::raw::{Document, DocumentBuf, Value};

/// What the document, after the rules, has at a dotted path.
pub enum Shown<'a> {
    Value(Value<'a>),
    /// It has the place, and no such field there.
    Absent,
    /// It has the array, which a later change has made shorter.
    PastTheEnd,
    /// The path is a hidden one, or leads into something that a later change has removed.
    Unreachable,
}

impl<'a> Shown<'a> {
    /// A name may itself have dots, so several fields can lead the way.
    pub fn at(parent: Value<'a>, path: &[u8]) -> Self {
        let is_last_step = !path.contains(&b'.');
        let (fields, otherwise) = match (parent.as_document(), parent.as_array()) {
            (Some(fields), _) if is_last_step && !path.iter().all(u8::is_ascii_digit) => {
                (fields, Self::Absent)
            }
            (_, Some(elements)) if is_last_step && path.iter().all(u8::is_ascii_digit) => {
                (elements, Self::PastTheEnd)
            }
            (Some(fields), _) | (_, Some(fields)) => (fields, Self::Unreachable),
            (None, None) => return Self::Unreachable,
        };
        let ways = fields.fields().flatten().filter_map(|(name, value)| match path.strip_prefix(name)? {
            [] => Some(Self::Value(value)),
            [b'.', rest @ ..] => Some(Self::at(value, rest)),
            _ => None,
        });
        let nearest = |way: &Self| (!matches!(way, Self::Value(_)), matches!(way, Self::Unreachable));
        ways.min_by_key(nearest).unwrap_or(otherwise)
    }

    /// The edit to publish in place of this one.
    pub fn in_place_of(self, edit: Edit<'a>) -> Option<Edit<'a>> {
        match (self, edit) {
            (Self::Value(value), Edit::Set(_)) => Some(Edit::Set(value)),
            (Self::Absent, Edit::Set(_)) | (Self::Value(_) | Self::Absent, Edit::Remove) => {
                Some(Edit::Remove)
            }
            (Self::Value(value), Edit::Truncate(_)) => value.as_array().map(|_| edit),
            // The elements before it may be nulls that this very edit has padded the array with.
            (Self::PastTheEnd, Edit::Set(_)) => Some(Edit::Set(Value::NULL)),
            (Self::Absent | Self::PastTheEnd | Self::Unreachable, _) => None,
        }
    }
}

impl Redaction {
    /// Whether the change has such a path, and so cannot be published without its document.
    #[inline]
    pub fn needs_document(&self, change: &Change<'_>) -> bool {
        let Change::Update { description, form, .. } = change else { return false };
        if !self.keeps_nested_fields() {
            return false;
        }
        match *form {
            UpdateForm::Logged(logged) => {
                operator_edits(logged).any(|(path, _)| self.depends_on_digits(path))
            }
            UpdateForm::Described(described) => {
                description.paths().any(|it| self.depends_on_digits(it))
                    && DescribedUpdate::parse(described).is_ok_and(|update| !update.is_disambiguated)
            }
        }
    }

    /// Adds to an `update` that has been through the rules those edits of its `$set` and `$unset` that `shown` allows.
    pub(super) fn with_ambiguous_operators(
        &self,
        logged: Document<'_>,
        update: Document<'_>,
        shown: Document<'_>,
    ) -> DocumentBuf {
        let ambiguous = operator_edits(logged).filter(|(path, _)| self.depends_on_digits(path));
        let resolved = ambiguous
            .filter_map(|(path, edit)| Some((path, Shown::at(shown.into(), path).in_place_of(edit)?)));
        let (mut set, mut unset) = (DocumentBuf::default(), DocumentBuf::default());
        for (path, edit) in operator_edits(update).chain(resolved) {
            match edit {
                Edit::Set(value) => set.push(path, value),
                _ => unset.push(path, Value::NULL),
            }
        }
        let mut whole = DocumentBuf::default();
        whole.push_unless_empty(b"$set", &set);
        whole.push_unless_empty(b"$unset", &unset);
        whole
    }
}

/// The edits of an update that is logged with `$set` and `$unset`. One that is logged as a diff has none.
fn operator_edits(logged: Document<'_>) -> impl Iterator<Item = (&[u8], Edit<'_>)> {
    let paths = |operator| {
        let section = logged.at(operator).and_then(Value::as_document);
        section.unwrap_or(Document::EMPTY).fields().flatten()
    };
    let assignments = paths(b"$set").map(|(path, value)| (path, Edit::Set(value)));
    assignments.chain(paths(b"$unset").map(|(path, _)| (path, Edit::Remove)))
}
