//! The ways in which a topic could stop being its collection.

use anyhow::Result;
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use rand::Rng;
use rand::rngs::StdRng;
use xtask::Wait;
use xtask::servers::{Cluster, MongoClient};

use super::fill;
use crate::fixtures::BROKER;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    Drop,
    Reload,
    DropDatabase,
    RenameAway,
    RenameOver,
    RenameFromDatabase,
    Out,
    MapReduce,
    AddPartitions,
    ChangeIdType,
    ConvertToCapped,
    CloneAsCapped,
    MovePrimary,
    ShardAndReload,
    RenameShardedOver,
}

use Operation::*;

const ANYWHERE: [Operation; 10] = [
    Drop,
    Reload,
    DropDatabase,
    RenameAway,
    RenameOver,
    RenameFromDatabase,
    Out,
    MapReduce,
    AddPartitions,
    ChangeIdType,
];
const IDS: i32 = 30;

pub struct Workload<'a> {
    pub client: &'a MongoClient,
    pub cluster: Option<&'a Cluster>,
    /// The databases' names begin with it. Collections named `staging` are not watched.
    pub prefix: &'a str,
    pub rng: StdRng,
}

impl Workload<'_> {
    pub fn operations(&self) -> Vec<Operation> {
        let others: &[_] = match self.cluster {
            Some(_) => &[MovePrimary, ShardAndReload, RenameShardedOver],
            None => &[ConvertToCapped, CloneAsCapped],
        };
        [&ANYWHERE[..], others].concat()
    }

    /// Each operation has a collection of its own, so that no later one hides its effect.
    pub fn collection(&self, operation: Operation) -> Collection<Document> {
        let database = match operation {
            DropDatabase | MovePrimary => format!("{}{operation:?}", self.prefix),
            _ => self.prefix.to_owned(),
        };
        self.client.collection(&database, &format!("{operation:?}"))
    }

    /// A rename between databases needs both on one shard.
    pub fn create(&self, collection: &Collection<Document>) -> Result<()> {
        if let Some(cluster) = self.cluster {
            let database = collection.namespace().db;
            if cluster.collection("config", "databases").find_one(doc! { "_id": &database }).wait()?.is_none()
            {
                cluster.admin(doc! { "enableSharding": database, "primaryShard": "s0" })?;
            }
        }
        Ok(())
    }

    pub fn write(&mut self, collection: &Collection<Document>, count: usize) -> Result<()> {
        self.create(collection)?;
        // Before MongoDB 6.0, no document of a capped collection can be deleted or change its size.
        let is_only_for_inserts = collection.name().ends_with("Capped") && self.client.series()? < (6, 0);
        for _ in 0..count {
            let (key, version) =
                (doc! { "_id": self.rng.random_range(0..IDS) }, self.rng.random_range(0..1000));
            match self.rng.random_range(0..5) {
                _ if is_only_for_inserts => drop(collection.insert_one(doc! { "v": version }).wait()?),
                0 => collection.delete_one(key).wait().map(drop)?,
                1 => drop(collection.replace_one(key, doc! { "v": version }).upsert(true).wait()?),
                _ => drop(collection.update_one(key, doc! { "$set": { "v": version } }).upsert(true).wait()?),
            }
        }
        Ok(())
    }

    /// `streams` are the names that the collection's topics begin with.
    pub fn apply(
        &mut self,
        operation: Operation,
        target: &Collection<Document>,
        streams: &[String],
    ) -> Result<()> {
        let (client, database, name) = (self.client, &target.namespace().db, target.name());
        let staging = client.collection(database, "staging");
        let rename = |from: &Collection<Document>, to: &Collection<Document>| {
            let [from, to] = [from, to].map(|it| it.namespace().to_string());
            client.admin(doc! { "renameCollection": from, "to": to, "dropTarget": true }).map(drop)
        };
        match operation {
            Drop => target.drop().wait()?,
            Reload => self.load(target)?,
            DropDatabase => client.client.database(database).drop().wait()?,
            RenameAway => rename(target, &staging)?,
            RenameOver => self.load(&staging).and_then(|()| rename(&staging, target))?,
            RenameFromDatabase => {
                let elsewhere = client.collection(&format!("{}Elsewhere", self.prefix), "staging");
                self.load(&elsewhere).and_then(|()| rename(&elsewhere, target))?;
            }
            Out => {
                self.load(&staging)?;
                staging.aggregate([doc! { "$out": name }]).wait()?;
            }
            MapReduce => {
                self.load(&staging)?;
                let code = |text: &str| Bson::JavaScriptCode(format!("function(key, values) {{ {text} }}"));
                let (map, reduce) = (code("emit('k' + this._id, 1)"), code("return 1"));
                client.command(
                    database,
                    doc! { "mapReduce": "staging", "map": map, "reduce": reduce, "out": name },
                )?;
            }
            AddPartitions => {
                let suffix = format!(".{}", target.namespace());
                for (topic, partitions) in BROKER.topics()? {
                    if streams.iter().any(|stream| topic.strip_suffix(&suffix) == Some(stream)) {
                        BROKER.grow_topic(&topic, partitions + 1)?;
                    }
                }
            }
            ChangeIdType => {
                let all: Vec<Document> =
                    target.find(doc! { "_id": { "$type": "int" } }).wait()?.try_collect().wait()?;
                for (place, document) in all.iter().enumerate().take(6) {
                    let (id, key) =
                        (f64::from(document.get_i32("_id")?), doc! { "_id": document.get("_id") });
                    match place % 3 {
                        0 => drop(
                            target
                                .update_one(key.clone(), vec![doc! { "$set": { "_id": id, "v": -1 } }])
                                .wait()?,
                        ),
                        _ => drop(target.replace_one(key.clone(), doc! { "_id": id, "v": -2 }).wait()?),
                    }
                    if place == 1 {
                        target.delete_one(key).wait()?;
                    }
                }
            }
            ConvertToCapped => {
                drop(client.command(database, doc! { "convertToCapped": name, "size": 1 << 20 })?)
            }
            CloneAsCapped => {
                self.load(&staging)?;
                target.drop().wait()?;
                let clone =
                    doc! { "cloneCollectionAsCapped": "staging", "toCollection": name, "size": 1 << 20 };
                client.command(database, clone)?;
            }
            MovePrimary => {
                let primary =
                    client.collection("config", "databases").find_one(doc! { "_id": database }).wait()?;
                let other = if primary.is_some_and(|it| it.get_str("primary").is_ok_and(|it| it == "s0")) {
                    "s1"
                } else {
                    "s0"
                };
                client.admin(doc! { "movePrimary": database, "to": other })?;
            }
            ShardAndReload => self.load_sharded(target)?,
            RenameShardedOver => self.load_sharded(&staging).and_then(|()| rename(&staging, target))?,
        }
        Ok(())
    }

    /// Drops it, and fills it with some of the same keys.
    fn load(&mut self, collection: &Collection<Document>) -> Result<()> {
        self.create(collection)?;
        collection.drop().wait()?;
        self.fill_some(collection)
    }

    fn load_sharded(&mut self, collection: &Collection<Document>) -> Result<()> {
        collection.drop().wait()?;
        if let Some(cluster) = self.cluster {
            cluster.shard_by_ranges(
                &collection.namespace().to_string(),
                doc! { "_id": 1 },
                &[doc! { "_id": IDS / 2 }],
            )?;
        }
        self.fill_some(collection)
    }

    fn fill_some(&mut self, collection: &Collection<Document>) -> Result<()> {
        let version = self.rng.random_range(1000..2000);
        fill(collection, Vec::from_iter((0..IDS + 5).filter(|_| self.rng.random_bool(0.6))), version)
    }
}
