//! Keeps, drops and hashes fields.
//!
//! An update is redacted as the oplog has it, before it is described, because there every name is still exact. Where a
//! change stream gives only dotted paths, a path is hidden if any of its meanings is, unless the document itself
//! [shows which is meant](super::ambiguous).
//! A hash replaces each scalar and leaves the shape, so a redacted diff still applies to a redacted document.
//!
//! `drop` and `hash` ignore letter case, and `keep` does not: a difference in case never publishes a value.

use std::collections::HashMap;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::FieldPath;
use super::spelling::fold_case;
use crate::change_stream::Edit;
use crate::event::Segment;
use crate::format::{Json, JsonMode};
use crate::oplog::is_array_diff;
use crate::raw::{Document, DocumentBuf, MAX_DEPTH, Malformed, Value};

#[derive(Clone)]
pub struct HashKey(Hmac<Sha256>);

impl HashKey {
    pub fn new(secret: &str) -> Self {
        Self(Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes a key of any length"))
    }

    /// Tells keys apart, and shows no more of one than a hashed field does.
    pub fn fingerprint(&self) -> String {
        hex::encode(self.0.clone().finalize().into_bytes())
    }

    /// Of a string's own bytes, so that it can be reproduced anywhere, and of any other value's relaxed JSON.
    fn digest(&self, value: Value<'_>) -> Result<String, Malformed> {
        let mut json = Vec::new();
        if value.as_text().is_none() {
            Json::new(&mut json, JsonMode::Relaxed).value(value)?;
        }
        Ok(hex::encode(self.0.clone().chain_update(value.as_text().unwrap_or(&json)).finalize().into_bytes()))
    }
}

/// The rules' paths, as a tree of names.
#[derive(Default)]
struct Node {
    children: HashMap<Vec<u8>, Node>,
    kept: bool,
    leads_to_kept: bool,
    dropped: bool,
    hashed: bool,
}

impl Node {
    fn insert(&mut self, path: &[u8], keep: bool) -> &mut Self {
        let end = path.split(|&byte| byte == b'.').fold(self, |node, name| {
            node.leads_to_kept |= keep;
            node.children.entry(name.into()).or_default()
        });
        end.kept |= keep;
        end
    }
}

pub enum RedactedEdit {
    Hidden,
    Unchanged,
    /// The new value cannot be published, and the old one may have been.
    Removed,
    /// The new value is this document's only field.
    Set(DocumentBuf),
}

pub struct Redaction {
    /// The paths of `keep`, as they are written.
    exact: Node,
    /// The paths of `drop` and `hash`, with their letter case folded.
    folded: Node,
    key: Option<HashKey>,
}

impl Redaction {
    /// `None` if there is nothing to do.
    pub fn new<'a>(
        keep: Option<&[FieldPath]>,
        drop: impl Iterator<Item = &'a FieldPath>,
        hash: impl Iterator<Item = &'a FieldPath>,
        key: Option<&HashKey>,
    ) -> Option<Self> {
        let mut exact = Node { kept: keep.is_none(), ..Node::default() };
        if let Some(paths) = keep {
            exact.insert(b"_id", true);
            for path in paths {
                exact.insert(path.as_str().as_bytes(), true);
            }
        }
        let mut folded = Node::default();
        drop.for_each(|path| folded.insert(&fold_case(path.as_str().as_bytes()), false).dropped = true);
        hash.for_each(|path| folded.insert(&fold_case(path.as_str().as_bytes()), true).hashed = true);
        (keep.is_some() || !folded.children.is_empty()).then(|| Self { exact, folded, key: key.cloned() })
    }

    /// Whether a scalar at this dotted path is published as it is.
    pub fn shows(&self, path: &str) -> bool {
        self.top().field(path.as_bytes()).is_some_and(|place| place.kept && !place.hashed)
    }

    pub fn hides(&self, path: &str) -> bool {
        self.top().field(path.as_bytes()).is_none()
    }

    pub fn hashes(&self, path: &str) -> bool {
        self.top().field(path.as_bytes()).is_some_and(|place| place.hashed)
    }

    pub fn document(&self, document: Document<'_>) -> Result<DocumentBuf, Malformed> {
        self.top().document(document)
    }

    /// `update` is the `o` of an entry that has been decoded.
    pub fn update(&self, update: Document<'_>) -> Result<DocumentBuf, Malformed> {
        let mut redacted = DocumentBuf::default();
        let mut unset = DocumentBuf::default();
        for field in update.fields() {
            let (name, value) = field?;
            match (name, value.as_document()) {
                (b"diff", Some(diff)) => redacted.push(name, self.top().object_diff(diff)?.view().into()),
                (b"$set", Some(paths)) => {
                    redacted.push(name, self.top().assignments(paths, &mut unset)?.view().into())
                }
                (b"$unset", Some(paths)) => self.top().removals(paths, &mut unset)?,
                _ => redacted.push(name, value),
            }
        }
        redacted.push_unless_empty(b"$unset", &unset);
        Ok(redacted)
    }

    /// What the rules make of one edit of a change stream's `updateDescription`. Unless the path `is_exact`, each of its
    /// indexes may be a field's name.
    pub fn edit(
        &self,
        path: &[Segment<'_>],
        is_exact: bool,
        edit: Edit<'_>,
    ) -> Result<RedactedEdit, Malformed> {
        let place = path.iter().try_fold(self.top(), |place, step| match step {
            Segment::Name(name) => place.field(name),
            // No rule names a field by digits, so such a field is published only within one that is kept whole.
            Segment::Index(_) => Some(place).filter(|_| is_exact || place.kept),
        });
        let (Some(place), mut holder) = (place, DocumentBuf::default()) else {
            return Ok(RedactedEdit::Hidden);
        };
        let Edit::Set(value) = edit else { return Ok(RedactedEdit::Unchanged) };
        match path.last() {
            Some(Segment::Index(_)) => place.push_element(&mut holder, b"", value)?,
            _ if place.push(&mut holder, b"", value)? => {}
            _ => return Ok(RedactedEdit::Removed),
        }
        Ok(RedactedEdit::Set(holder))
    }

    /// Whether something at this dotted path is published if its digits are indexes, and nothing if they are names.
    pub(super) fn depends_on_digits(&self, path: &[u8]) -> bool {
        let mut names =
            path.split(|&byte| byte == b'.').enumerate().filter(|&(at, step)| !is_digits(at, step));
        self.top().field(path).is_none()
            && names.try_fold(self.top(), |place, (_, it)| place.field(it)).is_some()
    }

    /// Whether any path can [depend on its digits](Self::depends_on_digits).
    pub(super) fn keeps_nested_fields(&self) -> bool {
        let has_nested = |node: &Node| node.children.values().any(|child| !child.children.is_empty());
        !self.exact.kept && (has_nested(&self.exact) || has_nested(&self.folded))
    }

    /// Whether it would change this document key, whose fields need not all be in `_id`.
    pub fn touches(&self, key: Document<'_>) -> Result<bool, Malformed> {
        Ok(self.document(key)?.view() != key)
    }

    fn top(&self) -> Place<'_> {
        Place {
            exact: Some(&self.exact),
            folded: Some(&self.folded),
            kept: self.exact.kept,
            hashed: false,
            depth: 0,
            key: self.key.as_ref(),
        }
    }
}

/// Whether the step at this place in a dotted path may be an index.
fn is_digits(at: usize, step: &[u8]) -> bool {
    at > 0 && !step.is_empty() && step.iter().all(u8::is_ascii_digit)
}

/// A place in a document, and what the rules say there. An array's elements share the array's place.
#[derive(Clone, Copy)]
struct Place<'r> {
    exact: Option<&'r Node>,
    folded: Option<&'r Node>,
    kept: bool,
    hashed: bool,
    depth: usize,
    key: Option<&'r HashKey>,
}

impl<'r> Place<'r> {
    fn nodes(self) -> impl Iterator<Item = &'r Node> {
        self.exact.into_iter().chain(self.folded)
    }

    /// `None` if nothing of that field is published. A name with dots counts as the path that it spells, less any
    /// array indexes, which also covers the paths of `$set`. Digits may be a field's name too, which no rule keeps.
    fn field(mut self, name: &[u8]) -> Option<Self> {
        for (at, step) in name.split(|&byte| byte == b'.').enumerate() {
            if is_digits(at, step) {
                if !self.kept {
                    return None;
                }
                continue;
            }
            self.exact = self.exact.and_then(|node| node.children.get(step));
            self.folded = self.folded.and_then(|node| node.children.get(&*fold_case(step)));
            for node in self.nodes() {
                if node.dropped {
                    return None;
                }
                (self.kept, self.hashed) = (self.kept || node.kept, self.hashed || node.hashed);
            }
        }
        (self.kept || self.nodes().any(|node| node.leads_to_kept)).then_some(self)
    }

    fn deeper(self) -> Result<Self, Malformed> {
        if self.depth == MAX_DEPTH {
            Err(Malformed::Depth)
        } else {
            Ok(Self { depth: self.depth + 1, ..self })
        }
    }

    /// Returns false, and pushes nothing, for a scalar where only fields within it are kept.
    fn push(self, out: &mut DocumentBuf, name: &[u8], value: Value<'_>) -> Result<bool, Malformed> {
        if self.kept && !self.hashed && self.folded.is_none_or(|node| node.children.is_empty()) {
            out.push(name, value);
        } else if let Some(document) = value.as_document() {
            out.push(name, self.deeper()?.document(document)?.view().into());
        } else if let Some(elements) = value.as_array() {
            out.push(name, Value::array(self.deeper()?.array(elements)?.view()));
        } else if value == Value::NULL || self.kept && !self.hashed {
            out.push(name, value);
        } else if let Some(key) = self.key.filter(|_| self.hashed) {
            out.push_text(name, key.digest(value)?.as_bytes());
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// An element never vanishes, so that indexes in later diffs stay right.
    fn push_element(self, out: &mut DocumentBuf, name: &[u8], value: Value<'_>) -> Result<(), Malformed> {
        if !self.push(out, name, value)? {
            out.push(name, Value::NULL);
        }
        Ok(())
    }

    fn document(self, document: Document<'_>) -> Result<DocumentBuf, Malformed> {
        self.assignments(document, &mut DocumentBuf::default())
    }

    fn array(self, elements: Document<'_>) -> Result<DocumentBuf, Malformed> {
        let mut out = DocumentBuf::default();
        for element in elements.fields() {
            let (index, value) = element?;
            self.push_element(&mut out, index, value)?;
        }
        Ok(out)
    }

    /// A field whose new value cannot be published goes into `removed`, since its old value may have been.
    fn assignments(self, fields: Document<'_>, removed: &mut DocumentBuf) -> Result<DocumentBuf, Malformed> {
        let mut out = DocumentBuf::default();
        for field in fields.fields() {
            let (name, value) = field?;
            if let Some(place) = self.field(name)
                && !place.push(&mut out, name, value)?
            {
                removed.push(name, Value::NULL);
            }
        }
        Ok(out)
    }

    fn removals(self, fields: Document<'_>, removed: &mut DocumentBuf) -> Result<(), Malformed> {
        for field in fields.fields() {
            let (name, _) = field?;
            if self.field(name).is_some() {
                removed.push(name, Value::NULL);
            }
        }
        Ok(())
    }

    fn diff(self, diff: Document<'_>) -> Result<DocumentBuf, Malformed> {
        if is_array_diff(diff) { self.deeper()?.array_diff(diff) } else { self.deeper()?.object_diff(diff) }
    }

    fn object_diff(self, diff: Document<'_>) -> Result<DocumentBuf, Malformed> {
        let (mut out, mut removed) = (DocumentBuf::default(), DocumentBuf::default());
        for section in diff.fields() {
            let (kind, section) = section?;
            let section = section.as_document().ok_or(Malformed::Length)?;
            match kind {
                b"d" => self.removals(section, &mut removed)?,
                [b's', name @ ..] => {
                    if let Some(place) = self.field(name) {
                        out.push_unless_empty(kind, &place.diff(section)?);
                    }
                }
                _ => out.push_unless_empty(kind, &self.assignments(section, &mut removed)?),
            }
        }
        out.push_unless_empty(b"d", &removed);
        Ok(out)
    }

    fn array_diff(self, diff: Document<'_>) -> Result<DocumentBuf, Malformed> {
        let mut out = DocumentBuf::default();
        for field in diff.fields() {
            let (name, value) = field?;
            match (name, value.as_document()) {
                ([b'u', ..], _) => self.push_element(&mut out, name, value)?,
                ([b's', ..], Some(nested)) => out.push_unless_empty(name, &self.diff(nested)?),
                _ => out.push(name, value),
            }
        }
        Ok(out)
    }
}
