use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::raw::{Document, Value};

/// An update as its source gave it.
#[derive(Debug, Clone, Copy)]
pub enum UpdateForm<'a> {
    /// As the oplog has it.
    Logged(Document<'a>),
    /// A change stream's `updateDescription`.
    Described(Document<'a>),
}

impl UpdateForm<'_> {
    pub fn bytes(self) -> usize {
        let (Self::Logged(update) | Self::Described(update)) = self;
        update.bytes().len()
    }
}

/// One step of a path into a document.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Segment<'a> {
    Name(&'a [u8]),
    Index(u32),
}

impl<'a> Segment<'a> {
    /// The steps of a dotted path, with digits taken for an index.
    pub fn split(path: &'a [u8]) -> Vec<Self> {
        let step = |(depth, step): (usize, _)| {
            let index = || str::from_utf8(step).ok()?.parse().ok();
            (depth > 0 && reads_as_index(step)).then(index).flatten().map_or(Self::Name(step), Self::Index)
        };
        path.split(|&byte| byte == b'.').enumerate().map(step).collect()
    }
}

/// What an update did, by dotted path, as a change stream describes it.
#[derive(Debug, Default)]
pub struct UpdateDescription<'a> {
    /// The text of every path, end to end: one allocation serves them all.
    paths: Vec<u8>,
    updated: Vec<(Range<usize>, Value<'a>)>,
    removed: Vec<Range<usize>>,
    truncated: Vec<(Range<usize>, u32)>,
    ambiguous: Vec<(Range<usize>, Vec<Segment<'a>>)>,
    /// Whether the update used `$set` and `$unset`, whose paths come already joined and which never truncate.
    from_operators: bool,
    escapes_names: bool,
}

impl<'a> UpdateDescription<'a> {
    pub fn from_operators() -> Self {
        Self { from_operators: true, ..Self::default() }
    }

    /// Puts a backslash before each dot and backslash in a name, so that no two paths read alike.
    pub fn with_escaped_names() -> Self {
        Self { escapes_names: true, ..Self::default() }
    }

    pub fn update(&mut self, path: &[Segment<'a>], value: Value<'a>) {
        let path = self.join(path);
        self.updated.push((path, value));
    }

    pub fn remove(&mut self, path: &[Segment<'a>]) {
        let path = self.join(path);
        self.removed.push(path);
    }

    pub fn truncate(&mut self, path: &[Segment<'a>], length: u32) {
        let path = self.join(path);
        self.truncated.push((path, length));
    }

    /// Whether two paths have the same text, as field names with dots can cause. A consumer would then lose one of the
    /// changes, or apply it to the wrong field.
    #[inline]
    pub fn has_equal_paths(&self) -> bool {
        if self.ambiguous.is_empty() {
            return false;
        }
        let mut seen = HashSet::new();
        !self.paths().all(|path| seen.insert(path))
    }

    /// The memory that the paths take, which can far exceed the entry that they came from.
    pub fn path_bytes(&self) -> usize {
        self.paths.len()
    }

    pub fn updated(&self) -> impl Iterator<Item = (&[u8], Value<'a>)> {
        self.updated.iter().map(|(path, value)| (&self.paths[path.clone()], *value))
    }

    pub fn removed(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.removed.iter().map(|path| &self.paths[path.clone()])
    }

    /// `None` where the oplog's form cannot express a truncation.
    pub fn truncated(&self) -> Option<impl ExactSizeIterator<Item = (&[u8], u32)>> {
        let arrays = self.truncated.iter().map(|(path, length)| (&self.paths[path.clone()], *length));
        (!self.from_operators).then_some(arrays)
    }

    /// Those of all its edits.
    pub fn paths(&self) -> impl Iterator<Item = &[u8]> {
        self.ranges().map(|path| &self.paths[path.clone()])
    }

    /// The same edits, in the order of [`paths`](Self::paths), each at other steps and with another value.
    pub fn with_edits<'b>(
        &self,
        mut steps: impl Iterator<Item = Vec<Segment<'b>>>,
        values: impl Iterator<Item = Value<'b>>,
    ) -> UpdateDescription<'b> {
        let Self { from_operators, escapes_names, .. } = *self;
        let mut other = UpdateDescription { from_operators, escapes_names, ..UpdateDescription::default() };
        values.zip(&mut steps).for_each(|(value, path)| other.update(&path, value));
        self.removed.iter().zip(&mut steps).for_each(|(_, path)| other.remove(&path));
        self.truncated.iter().zip(steps).for_each(|(&(_, length), path)| other.truncate(&path, length));
        other
    }

    /// The steps of each of its [`paths`](Self::paths).
    pub fn steps(&self) -> impl Iterator<Item = Vec<Segment<'_>>> {
        let listed: HashMap<_, _> = self.ambiguous.iter().map(|(path, steps)| (path, steps)).collect();
        self.ranges().map(move |path| match listed.get(path) {
            Some(steps) => steps.to_vec(),
            None => Segment::split(&self.paths[path.clone()]),
        })
    }

    fn ranges(&self) -> impl Iterator<Item = &Range<usize>> {
        let updated = self.updated.iter().map(|(path, _)| path);
        updated.chain(&self.removed).chain(self.truncated.iter().map(|(path, _)| path))
    }

    /// The paths whose text alone does not say where they lead.
    pub fn ambiguous(&self) -> impl ExactSizeIterator<Item = (&[u8], &[Segment<'a>])> {
        self.ambiguous.iter().map(|(path, segments)| (&self.paths[path.clone()], segments.as_slice()))
    }

    fn join(&mut self, segments: &[Segment<'a>]) -> Range<usize> {
        let start = self.paths.len();
        let mut ambiguous = false;
        self.paths.reserve(64);
        for (depth, segment) in segments.iter().enumerate() {
            if depth > 0 {
                self.paths.push(b'.');
            }
            match *segment {
                Segment::Name(name) if self.escapes_names && name.iter().any(needs_escape) => {
                    ambiguous = true;
                    for byte in name {
                        self.paths.extend(needs_escape(byte).then_some(b'\\'));
                        self.paths.push(*byte);
                    }
                }
                Segment::Name(name) => {
                    ambiguous |= name.contains(&b'.') || (depth > 0 && reads_as_index(name));
                    self.paths.extend_from_slice(name);
                }
                Segment::Index(index) => {
                    self.paths.extend_from_slice(itoa::Buffer::new().format(index).as_bytes());
                }
            }
        }
        let path = start..self.paths.len();
        if ambiguous && !self.from_operators {
            self.ambiguous.push((path.clone(), segments.to_vec()));
        }
        path
    }
}

fn needs_escape(byte: &u8) -> bool {
    matches!(byte, b'.' | b'\\')
}

pub fn reads_as_index(name: &[u8]) -> bool {
    matches!(name, [b'0'] | [b'1'..=b'9', ..]) && name.iter().all(u8::is_ascii_digit)
}
