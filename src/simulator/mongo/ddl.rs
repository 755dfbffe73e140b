//! Changes to collections, chunks and shards. Each returns `None`, and does nothing, if the servers could not do it now.

use std::collections::BTreeMap;

use bson::doc;
use fastrand::Rng;

use super::collection::{CollectionModel, DATABASE, KEYS, KEYS_A_CHUNK, LATEST, chunk_bound};
use super::model::{MAX_SHARDS, MongoModel};
use super::replica_set::EntryKind;
use crate::event::Timestamp;
use crate::oplog::SHARDS_NAMESPACE;
use crate::state::ShardAddress;

/// There are few, so that names are used again.
const NAMES: [&str; 5] = ["a", "b", "c", "d", "e"];

pub fn create_collection(mongo: &mut MongoModel, rng: &mut Rng, is_sharded: bool) -> Option<usize> {
    let name = free_name(mongo, rng)?;
    create_as(mongo, name, rng, is_sharded)
}

fn create_as(mongo: &mut MongoModel, name: String, rng: &mut Rng, is_sharded: bool) -> Option<usize> {
    let uuid = mongo.next_serial();
    let owner = |_| vec![(Timestamp::ZERO, rng.choice(&mongo.shards).copied().unwrap())];
    let chunks = (0..if is_sharded { KEYS / KEYS_A_CHUNK } else { 0 }).map(owner).collect();
    let command = doc! { "create": &name[DATABASE.len() + 1..] };
    let since = run_command(mongo, is_sharded, command, vec![metadata("i", &name)])?;
    mongo.collections.push(CollectionModel {
        uuid,
        names: vec![(since, Some(name))],
        chunks,
        documents: BTreeMap::new(),
        ids_to_bring_back: Vec::new(),
    });
    Some(mongo.collections.len() - 1)
}

pub fn rename_collection(mongo: &mut MongoModel, rng: &mut Rng) -> Option<()> {
    let collection = idle_collection(mongo, rng)?;
    // A sharded collection is not replaced, as that takes steps of its own.
    let may_be_replaced = |&other: &usize| other != collection && !mongo.collections[other].is_sharded();
    let replaced = idle_collection(mongo, rng).filter(may_be_replaced).filter(|_| rng.u8(..3) == 0);
    let to = match replaced {
        Some(replaced) => mongo.collections[replaced].name()?.to_owned(),
        None => free_name(mongo, rng)?,
    };
    let (from, is_sharded) =
        (mongo.collections[collection].name()?.to_owned(), mongo.collections[collection].is_sharded());
    let command = doc! { "renameCollection": &from, "to": &to };
    let since = run_command(mongo, is_sharded, command, vec![metadata("d", &from), metadata("i", &to)])?;
    mongo.collections[collection].names.push((since, Some(to)));
    mongo.collection_changes.push(("rename", from));
    if let Some(replaced) = replaced {
        mongo.collections[replaced].names.push((since, None));
        create_collection(mongo, rng, false);
    }
    Some(())
}

/// Drops a collection and makes it again, as a restore does. Later inserts bring some of its ids back.
pub fn reload_collection(mongo: &mut MongoModel, rng: &mut Rng) -> Option<()> {
    let dropped = drop_collection(mongo, rng)?;
    let model = &mongo.collections[dropped];
    let (name, ids) =
        (model.names[model.names.len() - 2].1.clone()?, model.documents_at(LATEST).map(|it| it.id).collect());
    let is_sharded = model.is_sharded();
    let reloaded = create_as(mongo, name, rng, is_sharded)?;
    mongo.collections[reloaded].ids_to_bring_back = ids;
    Some(())
}

pub fn drop_collection(mongo: &mut MongoModel, rng: &mut Rng) -> Option<usize> {
    let collection = idle_collection(mongo, rng)?;
    let (name, is_sharded) =
        (mongo.collections[collection].name()?.to_owned(), mongo.collections[collection].is_sharded());
    let since = run_command(
        mongo,
        is_sharded,
        doc! { "drop": &name[DATABASE.len() + 1..] },
        vec![metadata("d", &name)],
    )?;
    mongo.collections[collection].names.push((since, None));
    mongo.collection_changes.push(("drop", name));
    Some(collection)
}

/// Moves any chunk that is on `donor`.
pub fn migrate_chunk(mongo: &mut MongoModel, rng: &mut Rng, donor: usize, recipient: usize) -> Option<()> {
    let config = mongo.config_server()?;
    let chunks = chunks_on(mongo, donor).filter(|&(collection, _)| is_idle(mongo, collection));
    let (collection, chunk) = rng.choice(Vec::from_iter(chunks))?;
    if donor == recipient || ![donor, recipient, config].iter().all(|&set| mongo.sets[set].is_writable()) {
        return None;
    }
    let model = &mongo.collections[collection];
    let (uuid, name) = (model.uuid, model.name().unwrap().to_owned());
    let moved = |op| doc! { "op": op, "ns": &name, "ui": uuid, "o": { "_id": 0 }, "fromMigrate": true };
    let cloned_at = mongo.sets[recipient].append(EntryKind::Ordinary, moved("i"));

    // The config server logs the move after the donor's last write, and before the recipient's first.
    let valid_after = cloned_at.max(mongo.sets[donor].last_write()).max(mongo.sets[config].last_write());
    let [to, from] = [recipient, donor].map(|set| mongo.sets[set].name.clone());
    let document = doc! {
        "_id": chunk as i32, "uuid": uuid, "min": chunk_bound(chunk), "max": chunk_bound(chunk + 1), "shard": &to,
        "history": [{ "validAfter": valid_after, "shard": &to }, { "validAfter": Timestamp::ZERO, "shard": from }],
    };
    let update = doc! { "op": "u", "ns": "config.chunks", "o": document, "o2": { "_id": chunk as i32 } };
    mongo.sets[config].advance_clock(valid_after);
    let ts = mongo.sets[config].append(EntryKind::Ordinary, apply_ops(vec![update]));
    mongo.collections[collection].chunks[chunk].push((ts, recipient));
    [donor, recipient].iter().for_each(|&set| mongo.sets[set].advance_clock(ts));
    mongo.sets[donor].append(EntryKind::Ordinary, moved("d"));
    Some(())
}

/// Adds the spare shard, if it has never been part of the cluster.
pub fn add_shard(mongo: &mut MongoModel) -> Option<()> {
    let (config, spare) = (mongo.config_server()?, MAX_SHARDS - 1);
    if mongo.shards.contains(&spare) || !mongo.sets[config].is_writable() {
        return None;
    }
    let (ShardAddress { name, hosts }, latest) = (mongo.address(spare), mongo.last_write());
    mongo.sets[config].advance_clock(latest);
    let insert = doc! { "op": "i", "ns": SHARDS_NAMESPACE, "o": { "_id": name, "host": hosts } };
    let ts = mongo.sets[config].append(EntryKind::Ordinary, insert);
    mongo.sets[spare].advance_clock(ts);
    mongo.shards.push(spare);
    Some(())
}

/// Drains and removes the second shard, once the spare has been added. Its servers stay up.
pub fn remove_shard(mongo: &mut MongoModel, rng: &mut Rng) -> Option<()> {
    let config = mongo
        .config_server()
        .filter(|&config| mongo.sets[config].is_writable() && mongo.shards.len() == MAX_SHARDS)?;
    while chunks_on(mongo, 1).next().is_some() {
        let recipient = if rng.bool() { 0 } else { MAX_SHARDS - 1 };
        migrate_chunk(mongo, rng, 1, recipient)?;
    }
    let (name, last_write) = (mongo.sets[1].name.clone(), mongo.sets[1].last_write());
    mongo.sets[config].advance_clock(last_write);
    mongo.sets[config]
        .append(EntryKind::ShardRemoval, doc! { "op": "d", "ns": SHARDS_NAMESPACE, "o": { "_id": name } });
    mongo.shards.remove(1);
    Some(())
}

/// Logs a command on the shards, of which only the first gives an event, and then its `metadata` on the config server.
/// Returns the time of the last of those entries.
fn run_command(
    mongo: &mut MongoModel,
    is_sharded: bool,
    command: bson::Document,
    metadata: Vec<bson::Document>,
) -> Option<Timestamp> {
    let (shards, config) =
        if is_sharded { (mongo.shards.clone(), mongo.config_server()) } else { (vec![0], None) };
    if !shards.iter().chain(&config).all(|&set| mongo.sets[set].is_writable()) {
        return None;
    }
    // The command waits for the writes before it on every shard.
    let mut ts = mongo.last_write();
    for &set in &shards {
        mongo.sets[set].advance_clock(ts);
        let entry =
            doc! { "op": "c", "ns": format!("{DATABASE}.$cmd"), "o": &command, "fromMigrate": set != 0 };
        ts = mongo.sets[set].append(EntryKind::Ordinary, entry);
    }
    if let Some(config) = config {
        mongo.sets[config].advance_clock(ts);
        ts = mongo.sets[config].append(EntryKind::Ordinary, apply_ops(metadata));
    }
    mongo.sets.iter_mut().for_each(|set| set.advance_clock(ts));
    Some(ts)
}

fn metadata(op: &str, name: &str) -> bson::Document {
    doc! { "op": op, "ns": "config.collections", "o": { "_id": name } }
}

fn apply_ops(operations: Vec<bson::Document>) -> bson::Document {
    doc! { "op": "c", "ns": "admin.$cmd", "o": { "applyOps": operations }, "lsid": { "id": 0 }, "txnNumber": 1_i64 }
}

/// Each as the number of its collection, and its own.
fn chunks_on(mongo: &MongoModel, shard: usize) -> impl Iterator<Item = (usize, usize)> {
    let live = mongo.collections.iter().enumerate().filter(|(_, model)| model.name().is_some());
    live.flat_map(move |(collection, model)| {
        let owned =
            (0..model.chunks.len()).filter(move |&chunk| model.owner(chunk as i32 * KEYS_A_CHUNK) == shard);
        owned.map(move |chunk| (collection, chunk))
    })
}

fn free_name(mongo: &MongoModel, rng: &mut Rng) -> Option<String> {
    Some(format!("{DATABASE}.{}", rng.choice(NAMES)?)).filter(|name| mongo.collection_named(name).is_none())
}

fn idle_collection(mongo: &MongoModel, rng: &mut Rng) -> Option<usize> {
    mongo.live_collection(rng).filter(|&collection| is_idle(mongo, collection))
}

/// A prepared transaction holds its collection's lock.
fn is_idle(mongo: &MongoModel, collection: usize) -> bool {
    mongo.prepared.iter().all(|part| part.collection != collection)
}
