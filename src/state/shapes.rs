//! The filters and renames that a stream has published by. When those change, what consumers hold of documents that have not
//! changed is wrong too, so the collections concerned get a snapshot.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::event::Pattern;

/// For each rule that filters or renames, in order: its collections, and a digest of what it does.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shapes(Vec<(Pattern, String)>);

impl Shapes {
    pub fn new<'a>(rules: impl Iterator<Item = (&'a Pattern, String)>) -> Self {
        Self(
            rules
                .map(|(pattern, text)| (pattern.clone(), format!("{:016x}", xxh3_64(text.as_bytes()))))
                .collect(),
        )
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The patterns of the rules that only one of the two has, or that they have in another order.
    pub fn differences(&self, other: &Self) -> Vec<Pattern> {
        let (common, own): (Vec<_>, Vec<_>) = self.0.iter().partition(|it| other.0.contains(it));
        let (in_other_order, others): (Vec<_>, Vec<_>) = other.0.iter().partition(|it| self.0.contains(it));
        let moved =
            common.into_iter().zip(in_other_order).filter(|(one, other)| one != other).map(|(one, _)| one);
        let mut patterns =
            Vec::from_iter(own.into_iter().chain(others).chain(moved).map(|(it, _)| it.clone()));
        patterns.sort_by(|one, other| one.as_str().cmp(other.as_str()));
        patterns.dedup();
        patterns
    }
}
