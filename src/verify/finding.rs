//! The result of comparing one key, and the counts of such results.

use std::fmt;

use crate::sink::EndOffsets;

/// The variants are in order of severity. If a key is judged more than once, the most severe finding counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Finding {
    Matching,
    /// The topic never had, or no longer has, what the comparison needs.
    Unverifiable,
    Extra,
    Missing,
    Differing,
}

impl Finding {
    const ALL: [Self; 5] = [Self::Matching, Self::Missing, Self::Extra, Self::Differing, Self::Unverifiable];

    pub fn name(self) -> &'static str {
        match self {
            Self::Matching => "matching",
            Self::Unverifiable => "unverifiable",
            Self::Extra => "extra",
            Self::Missing => "missing",
            Self::Differing => "differing",
        }
    }
}

/// A finding for one key, and where in the topic it applies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Verdict {
    pub finding: Finding,
    /// The partitions where the document is missing, differs or cannot be verified.
    pub partitions: Vec<i32>,
    /// Where the key is live and should not be.
    pub extra: Vec<LiveCopy>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LiveCopy {
    pub partition: i32,
    /// See [`TopicRecord::other_key`](super::spill::TopicRecord::other_key).
    pub other_key: Vec<u8>,
}

/// A key that does not match.
pub struct Mismatch<'a> {
    pub namespace: &'a str,
    pub topic: &'a str,
    /// Without any schema.
    pub key: &'a [u8],
    /// As the stream writes it.
    pub full_key: &'a [u8],
    pub verdict: &'a Verdict,
    /// Another collection or writer has used the same key.
    pub is_shared: bool,
    /// See [`Target::read_to`](super::target::Target::read_to).
    pub read_to: Option<&'a EndOffsets>,
}

impl Verdict {
    /// For a broadcast, whose partitions are judged one by one. The more severe finding counts.
    pub fn and(mut self, other: Self) -> Self {
        if other.finding > self.finding {
            return other.and(self);
        }
        self.partitions.extend(other.partitions.into_iter().filter(|_| other.finding == self.finding));
        self.extra.extend(other.extra);
        self
    }
}

#[derive(Debug, Default)]
pub struct Tally([u64; Finding::ALL.len()]);

impl Tally {
    pub fn add(&mut self, finding: Finding) {
        self.0[finding as usize] += 1;
    }

    pub fn count(&self, finding: Finding) -> u64 {
        self.0[finding as usize]
    }

    pub fn has_mismatch(&self) -> bool {
        Finding::ALL.into_iter().any(|finding| finding > Finding::Unverifiable && self.count(finding) > 0)
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Finding::ALL.map(|it| format!("{}: {}", it.name(), self.count(it))).join(", "))
    }
}
