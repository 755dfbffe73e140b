//! Writes to a sharded collection, among them changes of the shard key, and migrations of its chunks.

use std::ops::Range;

use anyhow::{Context, Result};
use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::{Collection, IndexModel};
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use super::{Job, Transaction};
use crate::Wait;
use crate::servers::Cluster;

/// Of the fields `k` and `j`, either of which can be the shard key.
const KEYS: Range<i32> = 0..1000;

pub const WRITES: [Job; 3] = [single_write, change_key, transfer];

/// Shards the collection over all shards, by `k` or by its hash, and fills it.
pub fn open_accounts(
    cluster: &Cluster,
    accounts: &Collection<Document>,
    key: Document,
    count: usize,
    rng: &mut StdRng,
) -> Result<()> {
    let cuts = KEYS.step_by(KEYS.len() / 5).skip(1).map(|k| doc! { "k": k });
    let cuts = Vec::from_iter(cuts.filter(|_| key.get_str("k").is_err()));
    cluster.shard_by_ranges(&accounts.namespace().to_string(), key, &cuts)?;
    accounts.create_index(IndexModel::builder().keys(doc! { "k": 1 }).build()).wait()?;
    cluster.load(accounts, (0..count).map(|_| account(rng)))
}

fn account(rng: &mut StdRng) -> Document {
    doc! { "_id": ObjectId::new(), "k": rng.random_range(KEYS), "j": rng.random_range(KEYS), "balance": 0 }
}

/// The `_id` and both keys of some document.
fn pick(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<Document> {
    let first = rng.random_range(KEYS);
    let found = accounts.find_one(doc! { "k": { "$gte": first, "$lt": first + 20 } });
    found.projection(doc! { "k": 1, "j": 1 }).wait()?.context("there is none")
}

fn new_keys(rng: &mut StdRng) -> Document {
    doc! { "$set": { "k": rng.random_range(KEYS), "j": rng.random_range(KEYS) } }
}

pub fn single_write(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    match rng.random_range(0..10) {
        0 | 1 => drop(accounts.insert_one(account(rng)).wait()?),
        2 => accounts.delete_one(pick(accounts, rng)?).wait().map(drop)?,
        _ => drop(accounts.update_one(pick(accounts, rng)?, doc! { "$inc": { "balance": 1 } }).wait()?),
    }
    Ok(())
}

fn change_key(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    Ok(accounts.update_one(pick(accounts, rng)?, new_keys(rng)).wait().map(drop)?)
}

/// Changes three documents, and may then move the last.
fn transfer(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    let mut transaction = Transaction::start(accounts.client())?;
    let mut key = Document::new();
    for amount in 1..4 {
        key = pick(accounts, rng)?;
        let update = accounts.update_one(key.clone(), doc! { "$inc": { "balance": amount } });
        update.session(&mut transaction.session).wait()?;
    }
    if rng.random() {
        accounts.update_one(key, new_keys(rng)).session(&mut transaction.session).wait()?;
    }
    if rng.random_bool(0.1) { transaction.abort() } else { transaction.commit() }
}

pub fn move_a_chunk(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    let admin = accounts.client().database("admin");
    let listed = admin.run_command(doc! { "listShards": 1 }).wait()?;
    let shard = listed.get_array("shards")?.choose(rng).and_then(|shard| shard.as_document()?.get("_id"));
    let key = doc! { "k": rng.random_range(KEYS), "j": rng.random_range(KEYS) };
    let command = doc! { "moveChunk": accounts.namespace().to_string(), "find": key, "to": shard };
    Ok(admin.run_command(command).wait().map(drop)?)
}
