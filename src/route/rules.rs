//! Rules per collection, and what they add up to for one namespace.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::filter::DocumentFilter;
use super::redact::{HashKey, Redaction};
use super::rename::{Rename, Renaming};
use super::{FieldPath, FieldUse, Purpose, TopicTemplate, UnconfirmedPattern, other_readings};
use crate::code::Code;
use crate::event::{Collection, Namespace, Pattern, reads_as_index};
use crate::failure::{Failure, Result};
use crate::format::row::{Column, Shape};
use crate::matcher::MatchExpression;
use crate::outbox::Outbox;
use crate::raw::{Document, DocumentBuf, Malformed};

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

/// What a rule may be relied on for. A rule that does one of these is no substitute for a rule that does another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Duty {
    HideFields,
    HideDocuments,
    RouteOutbox,
}

impl Duty {
    pub const HIDING: [Self; 2] = [Self::HideFields, Self::HideDocuments];
    const ALL: [Self; 3] = [Self::HideFields, Self::HideDocuments, Self::RouteOutbox];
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
    pub filter: Option<MatchExpression>,
    /// Whether filters are meant to compare strings byte by byte, whatever the collection's collation.
    pub has_simple_collation: bool,
    pub renames: Vec<Rename>,
    /// `Some(None)` says that the collections are no outbox, whatever an earlier rule says.
    pub outbox: Option<Option<Arc<Outbox>>>,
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
    pub filter: Option<DocumentFilter>,
    has_simple_collation: bool,
    pub redaction: Option<Redaction>,
    pub renaming: Option<Renaming>,
    pub outbox: Option<Arc<Outbox>>,
    pub partitioning: Partitioning,
    pub tombstones: bool,
    pub value: RecordValue,
    pub shape: Shape,
}

impl Rule {
    pub fn shapes_rows(&self) -> bool {
        self.columns.is_some() || self.flatten.is_some()
    }

    /// Whether it keeps fields or documents from consumers, so that a mistake in it would be a leak.
    pub fn redacts(&self) -> bool {
        Duty::HIDING.into_iter().any(|duty| self.has(duty))
    }

    /// Whether data would be leaked or lost if its `collection` were misspelt.
    pub fn must_match(&self) -> bool {
        Duty::ALL.into_iter().any(|duty| self.has(duty))
    }

    pub fn has(&self, duty: Duty) -> bool {
        match duty {
            Duty::HideFields => self.keep.is_some() || !self.drop.is_empty() || !self.hash.is_empty(),
            Duty::HideDocuments => self.filter.is_some(),
            Duty::RouteOutbox => self.outbox().is_some(),
        }
    }

    pub fn outbox(&self) -> Option<&Outbox> {
        self.outbox.as_ref()?.as_deref()
    }

    /// Whether it takes a lookup to tell whether an updated document matches its filter.
    pub fn looks_up_for_filter(&self) -> bool {
        self.filter.as_ref().is_some_and(|it| !it.is_only_of_id())
            && self.outbox().is_none()
            && self.operations.as_ref().is_none_or(|kept| kept.contains(&"update"))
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
    pub fn fields(&self) -> impl Iterator<Item = (FieldUse, FieldPath)> {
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
        let listed = lists
            .into_iter()
            .flat_map(|(field_use, paths)| paths.iter().map(move |it| (field_use, it.clone())));
        let filtered = self.filter.iter().flat_map(MatchExpression::paths).map(|names| {
            let names =
                Vec::from_iter(names.iter().map(String::as_str).filter(|it| !reads_as_index(it.as_bytes())));
            (FieldUse::Filter, names.join("."))
        });
        let routed = self.outbox().into_iter().flat_map(Outbox::required_fields);
        let others = filtered.chain(routed.map(|field| (FieldUse::Outbox, field.to_owned())));
        listed
            .chain(self.renames.iter().map(|rename| (FieldUse::Rename, rename.path.clone())))
            .chain(others.filter_map(|(field_use, path)| Some((field_use, path.parse().ok()?))))
    }

    /// A rule with nothing but its `collection` says that those collections are meant to be published as they are.
    pub fn is_bare(&self) -> bool {
        let Self { topic, operations, partitioning, tombstones, value, .. } = self;
        !self.redacts()
            && !self.shapes_rows()
            && self.renames.is_empty()
            && self.outbox.is_none()
            && matches!((topic, operations, partitioning, tombstones, value), (None, None, None, None, None))
    }

    /// Whether it partitions changes by a field that only their pre-images show.
    pub fn needs_pre_images(&self) -> bool {
        matches!(&self.partitioning, Some(Partitioning::ByField(field)) if !field.is_in_id())
            && keeps_changes_to_documents(self.operations.as_deref())
    }
}

impl Rules {
    /// Every matching rule applies. `drop`, `hash`, `where` and `rename` add up, so no rule undoes another's; otherwise the last wins.
    pub fn plan(&self, namespace: Namespace<'_>) -> Plan {
        let matching: Vec<_> = self.list.iter().filter(|rule| rule.collections.matches(namespace)).collect();
        let latest = || matching.iter().rev();
        let keep = latest().find_map(|rule| rule.keep.as_deref());
        let drop = matching.iter().flat_map(|rule| &rule.drop);
        let hash = matching.iter().flat_map(|rule| &rule.hash);
        let outbox = latest().find_map(|rule| rule.outbox.clone()).flatten();
        let partitioning = latest().find_map(|rule| rule.partitioning.clone()).filter(|_| outbox.is_none());
        Plan {
            topic: latest().find_map(|rule| rule.topic.clone()),
            operations: match outbox {
                Some(_) => Some(vec!["insert"]),
                None => latest().find_map(|rule| rule.operations.clone()),
            },
            filter: DocumentFilter::new(matching.iter().filter_map(|rule| rule.filter.as_ref())),
            has_simple_collation: matching.iter().any(|rule| rule.has_simple_collation),
            renaming: Renaming::new(matching.iter().flat_map(|rule| &rule.renames)),
            outbox,
            redaction: Redaction::new(keep, drop, hash, self.hash_key.as_ref()),
            partitioning: partitioning.unwrap_or(Partitioning::ByKey),
            tombstones: latest().find_map(|rule| rule.tombstones).unwrap_or(self.tombstones),
            value: latest().find_map(|rule| rule.value).unwrap_or(self.value),
            shape: Shape {
                columns: latest().find_map(|rule| rule.columns.clone()),
                flatten: latest().find_map(|rule| rule.flatten.clone()).unwrap_or_default(),
            },
        }
    }

    /// Their filters and renames, which decide what consumers must hold of documents that have not changed.
    pub fn shapes(&self) -> impl Iterator<Item = (&Pattern, String)> {
        let shaping = self.list.iter().filter(|rule| rule.filter.is_some() || !rule.renames.is_empty());
        shaping.map(|rule| {
            let renames = BTreeMap::from_iter(rule.renames.iter().map(|it| (it.path.as_str(), &it.name)));
            (&rule.collections, serde_json::json!([rule.filter, renames]).to_string())
        })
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
        let is_wanted = |duty| self.list.iter().any(|rule| rule.collections == *unmatched && rule.has(duty));
        let is_done = |duty| {
            let mut own = self.list.iter().filter(|rule| rule.collections.matches(namespace));
            own.any(|rule| rule.is_bare() || (rule.has(duty) && is_narrow(&rule.collections)))
        };
        Duty::ALL.into_iter().all(|duty| !is_wanted(duty) || is_done(duty))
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

    pub fn matches(&self, document: Document<'_>) -> bool {
        self.filter.as_ref().is_none_or(|filter| filter.matches(document))
    }

    pub fn depends_on_collation(&self) -> bool {
        !self.has_simple_collation && self.filter.as_ref().is_some_and(DocumentFilter::compares_text)
    }

    /// Fails if the server would give the rules' filter another meaning than optail does, or a further filter that
    /// `compares_text`.
    pub fn check_collation(&self, collection: &Collection, compares_text: bool) -> Result<()> {
        let depends_on_it = self.depends_on_collation() || (compares_text && !self.has_simple_collation);
        if !(depends_on_it && collection.has_collation) {
            return Ok(());
        }
        let failure = Failure::usage(
            Code::FilterCollationDiffers,
            format!(
                "{} has a collation, by which the server compares strings, and optail's filters compare them byte by byte",
                collection.namespace()
            ),
            "list every spelling in the filter, and add collation = \"simple\" to a rule for that collection",
        );
        Err(failure.with_ns(&*collection.name))
    }

    /// The document after redaction and renames. `None` if those leave it as it is.
    pub fn shaped(&self, document: Document<'_>) -> Result<Option<DocumentBuf>, Malformed> {
        let redacted = self.redaction.as_ref().map(|it| it.document(document)).transpose()?;
        match &self.renaming {
            Some(renaming) => {
                renaming.document(redacted.as_ref().map_or(document, DocumentBuf::view)).map(Some)
            }
            None => Ok(redacted),
        }
    }

    /// Whether nothing is published under this dotted path, which is one after the renames.
    pub fn hides(&self, path: &str) -> bool {
        self.redaction.as_ref().is_some_and(|redaction| redaction.hides(&self.stored_path(path)))
    }

    pub fn hashes(&self, path: &str) -> bool {
        self.redaction.as_ref().is_some_and(|redaction| redaction.hashes(&self.stored_path(path)))
    }

    fn stored_path<'a>(&self, published: &'a str) -> Cow<'a, str> {
        self.renaming.as_ref().map_or(published.into(), |renaming| renaming.stored_path(published).into())
    }

    /// Whether the field at this dotted path already gets what `field_use` is for.
    pub fn treats_as(&self, field_use: FieldUse, path: &str) -> bool {
        let is_shown = self.redaction.as_ref().is_none_or(|redaction| redaction.shows(path));
        match field_use {
            FieldUse::Keep => is_shown,
            FieldUse::Drop | FieldUse::Hash => !is_shown,
            FieldUse::Partition | FieldUse::Filter | FieldUse::Rename | FieldUse::Outbox => false,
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
