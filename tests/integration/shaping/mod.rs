//! Filters, renames, the outbox, transactions, heartbeats, and changing them while the stream runs.

mod debezium;
mod filter_changes;
mod filters;
mod heartbeats;
mod matching;
mod metrics;
mod outbox;
mod reload;
mod renames;
mod rolling_restart;
mod transactions;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use nix::sys::signal::Signal;
use optail::{ChangeEvent, apply_update};
use serde_json::{Value, json};
use xtask::Wait;
use xtask::daemon::Run;
use xtask::records::{read_binary_topic, read_topic, wait_for_records};
use xtask::workload::Transaction;

use crate::fixtures::*;

const TENANT_A: &str = "where = { tenant = 'a' }";

/// A settings file with one rule, for the stream's items.
fn rule(keys: &str) -> String {
    format!("[[rule]]\ncollection = 'DB.items'\n{keys}\n")
}

fn with_rule(stream: Stream, keys: &str) -> Result<Stream> {
    stream.with_settings(&rule(keys))
}

/// Writes the stream's settings file anew.
fn rewrite(stream: &Stream, toml: &str) -> Result<()> {
    Ok(std::fs::write(stream.optail.home().join("optail.toml"), toml.replace("DB", &stream.name))?)
}

/// Sends SIGHUP, and waits for one more message with this code and these facts.
fn reload(run: &mut Run, code: &str, facts: &[&str]) -> Result<()> {
    let before = run.count(code, facts)?;
    run.process.signal(Signal::SIGHUP)?;
    run.wait_until(&format!("{code} with {facts:?}"), |run| Ok(run.count(code, facts)? > before))
}

fn insert(stream: &Stream, documents: impl IntoIterator<Item = Document>) -> Result<()> {
    Ok(stream.items.insert_many(documents).wait().map(drop)?)
}

fn update(stream: &Stream, id: i32, update: Document) -> Result<()> {
    Ok(stream.items.update_one(doc! { "_id": id }, update).wait().map(drop)?)
}

/// The even ones are tenant a's, and the odd ones b's.
fn insert_for_two_tenants(stream: &Stream, ids: std::ops::Range<i32>) -> Result<()> {
    insert(stream, ids.map(|id| doc! { "_id": id, "tenant": if id % 2 == 0 { "a" } else { "b" } }))
}

/// What a consumer holds who follows the manual, by `_id`.
fn held(events: &[Value]) -> Result<BTreeMap<String, Value>> {
    let mut documents = BTreeMap::<String, Document>::new();
    for event in events {
        let parsed: ChangeEvent = serde_json::from_value(event.clone())?;
        let key = event["documentKey"]["_id"].to_string();
        match (&parsed, parsed.change().full_document.clone()) {
            (_, Some(document)) => drop(documents.insert(key, document)),
            (ChangeEvent::Update(_, update), None) => {
                apply_update(
                    documents.get_mut(&key).with_context(|| format!("it has no document for {event}"))?,
                    update,
                )?;
            }
            (ChangeEvent::Delete(_), _) => drop(documents.remove(&key)),
            (ChangeEvent::SnapshotBegin(_), _) => documents.clear(),
            _ => {}
        }
    }
    Ok(documents.into_iter().map(|(key, document)| (key, comparable(document))).collect())
}

fn held_in_topic(stream: &Stream) -> Result<BTreeMap<String, Value>> {
    held(&topic_events(&stream.topic())?)
}

/// What the server finds, in the form of [`held`].
fn found(collection: &Collection<Document>, filter: Document) -> Result<BTreeMap<String, Value>> {
    let documents: Vec<_> = collection.find(filter).wait()?.try_collect().wait()?;
    Ok(documents.into_iter().map(comparable).map(|it| (it["_id"].to_string(), it)).collect())
}

fn comparable(document: Document) -> Value {
    Bson::from(document).into_relaxed_extjson()
}
