//! Holds compacted topics to their promise: replaying one gives its collection, with each document in one partition.

use std::collections::BTreeMap;

use serde_json::Value as Json;

use super::kafka::KafkaModel;
use super::mongo::{LATEST, MongoModel};
use super::world::{KeyedRecord, Published};
use crate::route::KeyHash;

/// What two kinds of consumer hold: the serial of each document.
#[derive(Default)]
pub struct Mirrors {
    /// By collection, `_id` and partition.
    by_partition: BTreeMap<(String, i32, i32), i32>,
    /// By collection and `_id`, for a consumer that takes all partitions in the order of their writing.
    by_key: BTreeMap<(String, i32), i32>,
}

impl Mirrors {
    pub fn take(&mut self, Published { json, record, .. }: &Published) {
        let Some(KeyedRecord { key, partition: Some(partition), operation, destination, .. }) = record else {
            return;
        };
        let number = |value: &Json| value.as_i64().map(|number| number as i32);
        let parse = |json| serde_json::from_slice::<Json>(json).unwrap_or_default();
        let Some(id) = number(&parse(key)["_id"]) else { return };
        let (name, serial) = (destination.namespace.clone(), number(&parse(json)["fullDocument"]["n"]));
        if json.is_empty() || *operation == "delete" {
            self.by_partition.remove(&(name.clone(), id, *partition));
            self.by_key.remove(&(name, id));
        } else {
            // An update whose lookup has found nothing leaves a key that is live, and wrong.
            self.by_partition.insert((name.clone(), id, *partition), serial.unwrap_or(0));
            self.by_key.insert((name, id), serial.unwrap_or(0));
        }
    }

    /// For a stream that began with a snapshot, and that has caught up.
    pub fn check(&self, mongo: &MongoModel, kafka: &KafkaModel) -> Result<(), String> {
        let mut expected = Self::default();
        for (name, collection) in mongo.collections.iter().filter_map(|it| Some((it.name()?, it))) {
            for version in collection.documents_at(LATEST) {
                let key = format!(r#"{{"_id":{}}}"#, version.id);
                let partition =
                    KeyHash::of(key.as_bytes()).partition(kafka.partitions(&format!("optail.{name}")));
                expected.by_partition.insert((name.to_owned(), version.id, partition), version.serial);
                expected.by_key.insert((name.to_owned(), version.id), version.serial);
            }
        }
        differences(&self.by_partition, &expected.by_partition)
            .and(differences(&self.by_key, &expected.by_key))
    }
}

fn differences<K: Ord + std::fmt::Debug>(
    held: &BTreeMap<K, i32>,
    expected: &BTreeMap<K, i32>,
) -> Result<(), String> {
    match held.keys().chain(expected.keys()).find(|key| held.get(key) != expected.get(key)) {
        Some(key) => Err(format!(
            "no mirror: the topic has {:?} for {key:?}, and not {:?}",
            held.get(key),
            expected.get(key)
        )),
        None => Ok(()),
    }
}
