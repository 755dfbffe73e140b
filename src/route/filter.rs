//! What a rule's `where` makes of a change.
//!
//! Invariant: a value is published only from a version of a document that matches. An update's own values are those of the
//! version that it made, so they are published only if that very version is known. Otherwise the document is looked up,
//! and published whole if it matches now.
//!
//! A lookup may show a later version than its update made, and the topic still comes to equal the filtered collection. If
//! the last version matches, the last change publishes it. If it does not, the last change that ended a match finds no
//! match and publishes a delete, and no change after that finds one either.

use crate::event::{Change, Images};
use crate::matcher::MatchExpression;
use crate::raw::Document;

/// The filters of all the rules that apply to a collection. A document must match each.
pub struct DocumentFilter(Vec<MatchExpression>);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict<'a> {
    LeaveOut,
    Keep,
    /// The document has come to match.
    Insert(Document<'a>),
    /// The document matches, and consumers may or may not have it.
    Replace(Document<'a>),
    /// The document no longer matches or exists, and consumers may have it.
    Delete,
}

impl DocumentFilter {
    /// `None` if there are none.
    pub fn new<'a>(expressions: impl Iterator<Item = &'a MatchExpression>) -> Option<Self> {
        Some(Self(expressions.cloned().collect())).filter(|all| !all.0.is_empty())
    }

    pub fn matches(&self, document: Document<'_>) -> bool {
        self.0.iter().all(|it| it.matches(document))
    }

    pub fn compares_text(&self) -> bool {
        self.0.iter().any(MatchExpression::compares_text)
    }

    /// Whether it takes a lookup to judge this change, unless its images are known.
    pub fn needs_document(&self, change: &Change<'_>) -> bool {
        matches!(change, Change::Update { .. }) && self.verdict_by_key(change).is_none()
    }

    /// Whether the key alone shows that the document matched before the change.
    pub fn matches_key(&self, change: &Change<'_>) -> bool {
        change.key().is_some_and(|key| self.0.iter().all(|it| it.matches_key(key) == Some(true)))
    }

    /// `exact` are the images that pre-images give, and `current` is what a lookup has found. Unless
    /// `keeps_partial_updates`, consumers may have a later version than an update applies to.
    pub fn judge<'a>(
        &self,
        change: &Change<'a>,
        exact: Images<'a>,
        current: Option<Document<'a>>,
        keeps_partial_updates: bool,
    ) -> Verdict<'a> {
        if let Some(verdict) = self.verdict_by_key(change) {
            return verdict;
        }
        let matched =
            exact.before.map(|it| self.matches(it)).or(self.is_ruled_out_by_key(change).then_some(false));
        let exact_after = change.document().or(exact.after);
        let after = exact_after.or(current).filter(|&it| self.matches(it));
        match (change, matched, after) {
            (Change::Insert { .. }, _, Some(_)) => Verdict::Keep,
            (Change::Insert { .. }, _, None) | (_, Some(false), None) => Verdict::LeaveOut,
            (_, Some(false), Some(document)) if exact_after.is_some() => Verdict::Insert(document),
            (Change::Update { .. }, Some(true), Some(_))
                if exact_after.is_some() && keeps_partial_updates =>
            {
                Verdict::Keep
            }
            (_, _, Some(document)) => Verdict::Replace(document),
            // If the document has matched, it is another change that ends the match.
            (Change::Update { .. }, _, None) if !self.is_affected_by(change) => Verdict::LeaveOut,
            (_, _, None) => Verdict::Delete,
        }
    }

    /// For a change that is about no document, or whose key says all.
    fn verdict_by_key(&self, change: &Change<'_>) -> Option<Verdict<'static>> {
        match change {
            _ if change.key().is_none() => Some(Verdict::Keep),
            _ if self.0.iter().all(MatchExpression::is_only_of_id) => {
                Some(if self.matches_key(change) { Verdict::Keep } else { Verdict::LeaveOut })
            }
            Change::Update { .. } if !self.is_affected_by(change) && self.is_ruled_out_by_key(change) => {
                Some(Verdict::LeaveOut)
            }
            _ => None,
        }
    }

    /// An event has the key that its document had before the change.
    fn is_ruled_out_by_key(&self, change: &Change<'_>) -> bool {
        change.key().is_some_and(|key| self.0.iter().any(|it| it.matches_key(key) == Some(false)))
    }

    fn is_affected_by(&self, change: &Change<'_>) -> bool {
        matches!(change, Change::Update { description, .. } if self.0.iter().any(|it| it.is_affected_by(description)))
    }
}
