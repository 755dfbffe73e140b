//! Redaction hides the same values, whether an update comes as the oplog's diff or as a change stream's dotted paths.

use std::collections::{BTreeMap, BTreeSet};

use bson::{Bson, Document, doc};
use proptest::prelude::*;

use crate::change_stream::ServerEvent;
use crate::event::{Change, Event, EventId, Images, NO_SHARD, Timestamp};
use crate::raw;
use crate::route::{FieldPath, HashKey, Redacted, Redaction};
use crate::testing::{bytes, seeded};

/// Some of them look like paths and indexes.
const NAMES: [&str; 7] = ["a", "b", "B", "0", "a.b", "b.0.a", "c"];
const RULE_PATHS: [&str; 7] = ["a", "b", "a.a", "a.b", "b.a", "a.b.a", "c.b"];

#[derive(Debug, Clone)]
enum Diff {
    Set(Bson),
    Remove,
    Fields(BTreeMap<&'static str, Diff>),
    Elements(Vec<Diff>),
}

fn values() -> impl Strategy<Value = Bson> {
    any::<u64>().prop_map(|number| Bson::from(format!("value {number}"))).prop_recursive(2, 8, 3, |inner| {
        let fields = prop::collection::vec((prop::sample::select(&NAMES[..]), inner.clone()), 1..3);
        prop_oneof![
            fields.prop_map(
                |it| Document::from_iter(it.into_iter().map(|(name, it)| (name.to_owned(), it))).into()
            ),
            prop::collection::vec(inner, 1..3).prop_map(Bson::Array),
        ]
    })
}

fn fields_of(diffs: impl Strategy<Value = Diff>) -> impl Strategy<Value = Diff> {
    let edit = prop_oneof![4 => diffs, 1 => Just(Diff::Remove)];
    prop::collection::btree_map(prop::sample::select(&NAMES[..]), edit, 1..4).prop_map(Diff::Fields)
}

fn updates() -> impl Strategy<Value = Diff> {
    fields_of(values().prop_map(Diff::Set).prop_recursive(3, 12, 3, |inner| {
        prop_oneof![fields_of(inner.clone()), prop::collection::vec(inner, 1..3).prop_map(Diff::Elements)]
    }))
}

impl Diff {
    fn as_logged(&self) -> Document {
        let (mut removed, mut set, mut nested) = (doc! {}, doc! {}, doc! {});
        match self {
            Self::Fields(fields) => fields.iter().for_each(|(&name, diff)| {
                match diff {
                    Self::Remove => removed.insert(name, false),
                    Self::Set(value) => set.insert(name, value),
                    _ => nested.insert(format!("s{name}"), diff.as_logged()),
                };
            }),
            Self::Elements(elements) => {
                nested.insert("a", true);
                nested.extend(elements.iter().enumerate().map(|(index, diff)| match diff {
                    Self::Set(value) => (format!("u{index}"), value.clone()),
                    _ => (format!("s{index}"), diff.as_logged().into()),
                }));
            }
            Self::Set(_) | Self::Remove => unreachable!("its parent holds it"),
        }
        let sections = [("d", removed), ("u", set)].into_iter().filter(|(_, section)| !section.is_empty());
        sections.map(|(name, section)| (name.to_owned(), section.into())).chain(nested).collect()
    }

    /// The steps to each edit, and its new value unless it is a removal.
    fn edits(&self, path: &[Bson]) -> Vec<(Vec<Bson>, Option<Bson>)> {
        let below = |step: Bson, diff: &Self| diff.edits(&[path, &[step]].concat());
        match self {
            Self::Set(value) => vec![(path.into(), Some(value.clone()))],
            Self::Remove => vec![(path.into(), None)],
            Self::Fields(fields) => {
                fields.iter().flat_map(|(&name, diff)| below(name.into(), diff)).collect()
            }
            Self::Elements(elements) => {
                (0..).zip(elements).flat_map(|(at, it): (i32, _)| below(at.into(), it)).collect()
            }
        }
    }

    /// `None` if two paths read alike, as the server then shows only one of them.
    fn as_described(&self, is_disambiguated: bool) -> Option<Document> {
        let (mut updated, mut removed, mut table) = (doc! {}, Vec::new(), doc! {});
        for (steps, value) in self.edits(&[]) {
            let text = |step: &Bson| step.as_str().map_or_else(|| step.to_string(), str::to_owned);
            let path = Vec::from_iter(steps.iter().map(text)).join(".");
            table.insert(&path, steps).is_none().then_some(())?;
            match value {
                Some(value) => drop(updated.insert(path, value)),
                None => removed.push(path),
            }
        }
        let mut description =
            doc! { "updatedFields": updated, "removedFields": removed, "truncatedArrays": [] };
        description.extend(is_disambiguated.then(|| ("disambiguatedPaths".to_owned(), table.into())));
        Some(description)
    }
}

/// Each text that is published of an update in this field of an event, as it is or hashed.
fn published(redaction: &Redaction, field: &str, update: Document) -> BTreeSet<Vec<u8>> {
    fn texts(value: raw::Value<'_>) -> Vec<Vec<u8>> {
        match value.as_document().or(value.as_array()) {
            Some(fields) => fields.fields().flat_map(|field| texts(field.unwrap().1)).collect(),
            None => Vec::from_iter(value.as_text().map(Vec::from)),
        }
    }
    let ns = doc! { "db": "a", "coll": "b" };
    let sent =
        bytes(&doc! { "operationType": "update", "ns": ns, "documentKey": { "_id": 1 }, field: update });
    let (sent, id) = (ServerEvent::parse(&sent).unwrap(), EventId::of_change(Timestamp::ZERO, NO_SHARD, 0));
    let (namespace, change) = (sent.namespace().unwrap(), sent.write().unwrap());
    let event = Event { id, commit: sent.commit(id.ts), namespace, change };
    let redacted = Redacted::new(redaction, &event, Images::default(), None).unwrap();
    let Some(Event { change: Change::Update { description, .. }, .. }) = redacted.event(&event).unwrap()
    else {
        panic!("an update stays one")
    };
    description.updated().flat_map(|(_, value)| texts(value)).collect()
}

fn paths(most: usize) -> impl Strategy<Value = Vec<FieldPath>> {
    prop::sample::subsequence(&RULE_PATHS[..], 1..=most)
        .prop_map(|paths| paths.into_iter().map(|path| path.parse().unwrap()).collect())
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn the_same_values_are_hidden_through_either_source(
        update in updates(), keep in prop::option::of(paths(3)), drop in paths(1), hash in paths(2),
    ) {
        let key = HashKey::new("secret");
        let rules = Redaction::new(keep.as_deref(), drop.iter(), hash.iter(), Some(&key)).unwrap();
        let of_oplog = published(&rules, "rawUpdateDescription", doc! { "$v": 2, "diff": update.as_logged() });
        let (Some(exact), Some(ambiguous)) = (update.as_described(true), update.as_described(false)) else {
            return Ok(());
        };
        prop_assert_eq!(&published(&rules, "updateDescription", exact), &of_oplog);

        // Where digits may be a name or an index, the reading that hides more counts.
        let of_paths = published(&rules, "updateDescription", ambiguous.clone());
        let in_clear = |texts: &BTreeSet<Vec<u8>>| BTreeSet::from_iter(texts.iter().filter(|it| it.starts_with(b"value")).cloned());
        prop_assert!(in_clear(&of_paths).is_subset(&in_clear(&of_oplog)));
        if !ambiguous.get_document("updatedFields").unwrap().keys().any(|path| path.contains(['0', '1'])) {
            prop_assert_eq!(of_paths, of_oplog);
        }
    }
}
