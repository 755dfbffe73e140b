//! Keeps a full-text index of one collection up to date from its topic, and answers queries from stdin.
//!
//! ```sh
//! cargo run --example search_index -- localhost:9092 optail.shop.products
//! ```
//!
//! Each line of input is a query, and the answer lists the keys of the documents that have all its words. The
//! index lives in memory, so it is built from the start of the topic, and needs no `--full-document`.
//!
//! It tells a repeat by its `_id`, so it does not suit a stream with `--pool shards`, whose ids do not ascend.

use std::collections::{BTreeSet, HashMap};
use std::sync::mpsc::{self, TryRecvError};
use std::time::Duration;

use anyhow::{Context, Result};
use optail::bson::{Bson, Document};
use optail::{ChangeEvent, apply_update};
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::message::Headers;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};
use serde::de::DeserializeOwned;

/// The documents of one partition. A drop reaches each partition in its own time, so each has its own index.
#[derive(Default)]
struct Index {
    last_event: String,
    documents: HashMap<String, Document>,
    keys_by_word: HashMap<String, BTreeSet<String>>,
}

impl Index {
    fn apply(&mut self, event: ChangeEvent) -> Result<()> {
        // At-least-once delivery can repeat events, and a partial update must not be applied twice.
        // A snapshot event is never stale.
        if event.change().id <= self.last_event && !event.change().snapshot {
            return Ok(());
        }
        let (id, key) = (event.change().id.clone(), event.change().document_key.to_string());
        let old = self.remove(&key);
        match event {
            ChangeEvent::Insert(change) | ChangeEvent::Replace(change) => {
                self.insert(key, change.full_document)
            }
            ChangeEvent::Update(change, _) if change.full_document.is_some() => {
                self.insert(key, change.full_document)
            }
            ChangeEvent::Update(_, update) => match old {
                Some(mut document) => {
                    apply_update(&mut document, &update)?;
                    self.insert(key, Some(document));
                }
                None => eprintln!("{key} is not indexed until a snapshot publishes it"),
            },
            // After a rename, neither the source nor the target holds the documents that this topic has described.
            ChangeEvent::Drop(_) | ChangeEvent::Rename(..) => *self = Self::default(),
            _ => {}
        }
        self.last_event = id;
        Ok(())
    }

    /// The document is deleted, or has moved to another partition.
    fn apply_tombstone(&mut self, record: &impl Message) -> Result<()> {
        let id = record.headers().and_then(|all| all.iter().find(|header| header.key == "optail.id")?.value);
        // A tombstone has the id of the change that it follows. One with an older id is a repeat, and the document
        // may have been inserted again since.
        if id.is_none_or(|id| id >= self.last_event.as_bytes()) {
            self.remove(&parse::<Document>(record.key().unwrap_or_default())?.to_string());
        }
        Ok(())
    }

    fn insert(&mut self, key: String, document: Option<Document>) {
        let Some(document) = document else { return };
        for word in document.values().flat_map(words) {
            self.keys_by_word.entry(word).or_default().insert(key.clone());
        }
        self.documents.insert(key, document);
    }

    fn remove(&mut self, key: &str) -> Option<Document> {
        let document = self.documents.remove(key)?;
        for word in document.values().flat_map(words) {
            if self.keys_by_word.get_mut(&word).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                self.keys_by_word.remove(&word);
            }
        }
        Some(document)
    }

    fn search(&self, query: &str) -> BTreeSet<String> {
        let matches = words(&query.into())
            .into_iter()
            .map(|word| self.keys_by_word.get(&word).cloned().unwrap_or_default());
        matches.reduce(|found, next| &found & &next).unwrap_or_default()
    }
}

fn words(value: &Bson) -> Vec<String> {
    match value {
        Bson::String(text) => text
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .map(str::to_lowercase)
            .collect(),
        Bson::Array(items) => items.iter().flat_map(words).collect(),
        Bson::Document(fields) => fields.values().flat_map(words).collect(),
        _ => Vec::new(),
    }
}

/// MongoDB nests documents more deeply than serde_json allows by default.
fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let mut parser = serde_json::Deserializer::from_slice(json);
    parser.disable_recursion_limit();
    Ok(T::deserialize(&mut parser)?)
}

fn read_from_start(brokers: &str, topic: &str) -> Result<BaseConsumer> {
    let consumer: BaseConsumer = ClientConfig::new()
        .set("bootstrap.servers", brokers)
        .set("group.id", "search-index")
        .set("enable.auto.commit", "false")
        .set("isolation.level", "read_committed")
        .create()?;
    let metadata = consumer.fetch_metadata(Some(topic), Duration::from_secs(30))?;
    let mut assignment = TopicPartitionList::new();
    for partition in metadata.topics().iter().flat_map(|topic| topic.partitions()) {
        assignment.add_partition_offset(topic, partition.id(), Offset::Beginning)?;
    }
    anyhow::ensure!(assignment.count() > 0, "there is no topic {topic}");
    consumer.assign(&assignment)?;
    Ok(consumer)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let (brokers, topic) =
        arguments.next().zip(arguments.next()).context("usage: search_index BROKERS TOPIC")?;
    let consumer = read_from_start(&brokers, &topic)?;
    let (typed, queries) = mpsc::channel();
    std::thread::spawn(move || {
        std::io::stdin().lines().map_while(Result::ok).try_for_each(|line| typed.send(line))
    });

    let mut indexes: HashMap<i32, Index> = HashMap::new();
    loop {
        match consumer.poll(Duration::from_millis(20)) {
            Some(Ok(record)) => {
                let index = indexes.entry(record.partition()).or_default();
                match record.payload() {
                    Some(value) => index.apply(parse(value)?)?,
                    None => index.apply_tombstone(&record)?,
                }
            }
            Some(Err(error)) => eprintln!("{error}"),
            None => {}
        }
        match queries.try_recv() {
            Ok(query) => {
                let found: BTreeSet<_> = indexes.values().flat_map(|index| index.search(&query)).collect();
                println!("{}", Vec::from_iter(found).join(" "));
            }
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return Ok(()),
        }
    }
}
