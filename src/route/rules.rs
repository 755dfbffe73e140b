//! Rules per collection, and what they add up to for one namespace.

use super::redact::{HashKey, Redaction};
use super::{FieldPath, FieldUse, Purpose, TopicTemplate, UnconfirmedPattern, other_readings};
use crate::event::{Namespace, Pattern};
use crate::format::row::{Column, Shape};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum RecordValue {
    /// The whole event
    Event,
    /// The document alone, and a tombstone when it is deleted
    Document,
}

/// Which partitions a document's records go to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Partitioning {
    ByKey,
    ByField(FieldPath),
    Everywhere,
}

/// A setting that is `None` is left to other rules.
#[derive(Debug, Clone)]
pub struct Rule {
    pub collections: Pattern,
    pub topic: Option<TopicTemplate>,
    pub operations: Option<Vec<&'static str>>,
    pub keep: Option<Vec<FieldPath>>,
    pub drop: Vec<FieldPath>,
    pub hash: Vec<FieldPath>,
    pub partitioning: Option<Partitioning>,
    pub tombstones: Option<bool>,
    pub value: Option<RecordValue>,
    pub columns: Option<Vec<Column>>,
    pub flatten: Option<Vec<String>>,
}

#[derive(Clone)]
pub struct Rules {
    pub list: Vec<Rule>,
    /// The patterns of `--include`. A collection that one of them names in full is surely not meant to be excluded.
    pub included: Vec<Pattern>,
    /// The key is set if any rule hashes.
    pub hash_key: Option<HashKey>,
    pub tombstones: bool,
    pub value: RecordValue,
}

/// How one namespace's events are published.
pub struct Plan {
    pub topic: Option<TopicTemplate>,
    operations: Option<Vec<&'static str>>,
    pub redaction: Option<Redaction>,
    pub partitioning: Partitioning,
    pub tombstones: bool,
    pub value: RecordValue,
    pub shape: Shape,
}

impl Rule {
    pub fn shapes_rows(&self) -> bool {
        self.columns.is_some() || self.flatten.is_some()
    }

    pub fn redacts(&self) -> bool {
        self.keep.is_some() || !self.drop.is_empty() || !self.hash.is_empty()
    }

    /// See [`other_readings`]. A pattern does not tell `db` from `db.*`, so the second reading is considered only where
    /// a field could leak.
    pub fn other_readings(&self) -> Vec<Pattern> {
        if is_database(&self.collections) && !self.redacts() {
            return Vec::new();
        }
        other_readings(self.collections.as_str())
    }

    /// Each field that it names, with what it does to that field.
    pub fn fields(&self) -> impl Iterator<Item = (FieldUse, &FieldPath)> {
        let partition = match &self.partitioning {
            Some(Partitioning::ByField(field)) => std::slice::from_ref(field),
            _ => &[],
        };
        let lists = [
            (FieldUse::Keep, self.keep.as_deref().unwrap_or_default()),
            (FieldUse::Drop, &self.drop[..]),
            (FieldUse::Hash, &self.hash[..]),
            (FieldUse::Partition, partition),
        ];
        lists.into_iter().flat_map(|(field_use, paths)| paths.iter().map(move |path| (field_use, path)))
    }

    /// A rule with nothing but its `collection` says that those collections are meant to be published as they are.
    pub fn is_bare(&self) -> bool {
        let Self { topic, operations, partitioning, tombstones, value, .. } = self;
        !self.redacts()
            && !self.shapes_rows()
            && matches!((topic, operations, partitioning, tombstones, value), (None, None, None, None, None))
    }

    /// Whether it partitions changes by a field that only their pre-images show.
    pub fn needs_pre_images(&self) -> bool {
        matches!(&self.partitioning, Some(Partitioning::ByField(field)) if !field.is_in_id())
            && keeps_changes_to_documents(self.operations.as_deref())
    }
}

impl Rules {
    /// Every matching rule applies. `drop` and `hash` add up, so no rule undoes another's; otherwise the last wins.
    pub fn plan(&self, namespace: Namespace<'_>) -> Plan {
        let matching: Vec<_> = self.list.iter().filter(|rule| rule.collections.matches(namespace)).collect();
        let latest = || matching.iter().rev();
        let keep = latest().find_map(|rule| rule.keep.as_deref());
        let drop = matching.iter().flat_map(|rule| &rule.drop);
        let hash = matching.iter().flat_map(|rule| &rule.hash);
        Plan {
            topic: latest().find_map(|rule| rule.topic.clone()),
            operations: latest().find_map(|rule| rule.operations.clone()),
            redaction: Redaction::new(keep, drop, hash, self.hash_key.as_ref()),
            partitioning: latest().find_map(|rule| rule.partitioning.clone()).unwrap_or(Partitioning::ByKey),
            tombstones: latest().find_map(|rule| rule.tombstones).unwrap_or(self.tombstones),
            value: latest().find_map(|rule| rule.value).unwrap_or(self.value),
            shape: Shape {
                columns: latest().find_map(|rule| rule.columns.clone()),
                flatten: latest().find_map(|rule| rule.flatten.clone()).unwrap_or_default(),
            },
        }
    }

    /// Whether the pattern nearly matches this collection, and nothing else in the settings speaks for the collection.
    pub fn may_be_meant_for(&self, unconfirmed: &UnconfirmedPattern, namespace: Namespace<'_>) -> bool {
        unconfirmed.is_near(namespace)
            && !match unconfirmed.purpose {
                Purpose::Redaction => self.has_own_rule(namespace, &unconfirmed.pattern),
                Purpose::Exclusion => self.is_named(namespace),
            }
    }

    /// Whether a rule or an `--include` names this collection in full, or a bare rule matches it.
    pub fn is_named(&self, namespace: Namespace<'_>) -> bool {
        let name = namespace.full_name();
        let mut patterns = self.included.iter().chain(self.list.iter().map(|rule| &rule.collections));
        patterns.any(|pattern| pattern.as_str() == name)
            || self.list.iter().any(|rule| rule.is_bare() && rule.collections.matches(namespace))
    }

    /// A rule that is broader than `unmatched`, such as one for the whole database, does not count: the unmatched rule
    /// was meant to hide more than that.
    fn has_own_rule(&self, namespace: Namespace<'_>, unmatched: &Pattern) -> bool {
        let breadth = |pattern: &Pattern| pattern.as_str().matches('*').count();
        let is_narrow = |pattern: &Pattern| {
            breadth(pattern) <= breadth(unmatched) && (!is_database(pattern) || is_database(unmatched))
        };
        let is_own = |rule: &Rule| rule.is_bare() || (rule.redacts() && is_narrow(&rule.collections));
        self.list.iter().any(|rule| rule.collections.matches(namespace) && is_own(rule))
    }
}

/// Whether it stands for every collection of its databases.
fn is_database(pattern: &Pattern) -> bool {
    matches!(pattern.as_str().split_once('.'), Some((_, "*")))
}

impl Plan {
    pub fn keeps(&self, operation: &str) -> bool {
        self.operations.as_ref().is_none_or(|kept| kept.contains(&operation))
    }

    /// Whether nothing of the field at this dotted path is published.
    pub fn hides(&self, path: &str) -> bool {
        self.redaction.as_ref().is_some_and(|redaction| redaction.hides(path))
    }

    pub fn hashes(&self, path: &str) -> bool {
        self.redaction.as_ref().is_some_and(|redaction| redaction.hashes(path))
    }

    /// Whether the field at this dotted path already gets what `field_use` is for.
    pub fn treats_as(&self, field_use: FieldUse, path: &str) -> bool {
        let is_shown = self.redaction.as_ref().is_none_or(|redaction| redaction.shows(path));
        match field_use {
            FieldUse::Keep => is_shown,
            FieldUse::Drop | FieldUse::Hash => !is_shown,
            FieldUse::Partition => false,
        }
    }

    /// The field that picks the partition, if it takes a pre-image to know it for some event that is kept.
    pub fn partition_field_in_images(&self) -> Option<&FieldPath> {
        match &self.partitioning {
            Partitioning::ByField(field) if !field.is_in_id() => {
                keeps_changes_to_documents(self.operations.as_deref()).then_some(field)
            }
            _ => None,
        }
    }
}

fn keeps_changes_to_documents(operations: Option<&[&str]>) -> bool {
    operations
        .is_none_or(|kept| ["update", "replace", "delete"].iter().any(|operation| kept.contains(operation)))
}
