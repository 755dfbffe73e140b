//! The standard backlog: 60% inserts of 510-byte orders, 30% updates and 10% deletes, one oplog entry each.

use anyhow::{Context, Result, ensure};
use bson::{DateTime, Document, Timestamp, doc};
use futures_util::TryStreamExt;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use xtask::Wait;
use xtask::daemon::{Optail, time_flag};
use xtask::servers::{Cluster, Entrance, Mongod, ReplicaSet};
use xtask::workload::order;

pub struct Backlog {
    pub changes: i64,
    pub from: Timestamp,
    pub until: Timestamp,
}

impl Backlog {
    pub fn load(set: &ReplicaSet, thousands: i64) -> Result<Self> {
        set.command("shop", doc! { "create": "orders" })?;
        Self::write(set, std::slice::from_ref(set), thousands)
    }

    /// Spread by the hash of `_id`.
    pub fn load_sharded(cluster: &Cluster, thousands: i64) -> Result<Self> {
        cluster.shard("shop.orders", doc! { "_id": "hashed" })?;
        Self::write(cluster, &cluster.shards, thousands)
    }

    fn write(entrance: &Entrance, sets: &[ReplicaSet], thousands: i64) -> Result<Self> {
        eprintln!("loading {thousands} thousand changes");
        let mut rng = StdRng::seed_from_u64(1);
        let from = entrance.mark()?;
        let secondaries = || sets.iter().flat_map(|set| &set.members[1..]);
        for set in sets {
            // A batch of inserts would otherwise share one entry.
            set.admin(doc! { "setParameter": 1, "internalInsertMaxBatchSize": 1 })?;
            // Secondaries take a backlog much faster than a trickle.
            set.admin(doc! { "setParameter": 1, "enableFlowControl": false })?;
        }
        secondaries().try_for_each(|member| member.set_replicating(false))?;
        for first in (0..thousands).map(|round| round * 600) {
            let inserts: Vec<_> = (first..first + 600).map(|id| order(&mut rng, id)).collect();
            let updates: Vec<_> = (first..first + 300).map(|id| update(&mut rng, id)).collect();
            let deletes: Vec<_> =
                (first + 250..first + 350).map(|id| doc! { "q": { "_id": id }, "limit": 1 }).collect();
            for (command, field, statements) in [
                ("insert", "documents", inserts),
                ("update", "updates", updates),
                ("delete", "deletes", deletes),
            ] {
                entrance.command(
                    "shop",
                    doc! { command: "orders", field: statements, "ordered": sets.len() == 1, "writeConcern": { "w": 1 } },
                )?;
            }
        }
        secondaries().try_for_each(|member| member.set_replicating(true))?;
        sets.iter().try_for_each(|set| set.mark_on_all().map(drop))?;
        let backlog = Self { changes: thousands * 1000, from, until: entrance.mark()? };
        for member in sets.iter().flat_map(|set| &set.members) {
            // Otherwise a storage checkpoint takes a core in the middle of some run.
            member.admin(doc! { "fsync": 1 })?;
        }
        Ok(backlog)
    }

    /// Sets a new stream to deliver exactly this backlog.
    pub fn reader(&self, optail: &Optail) -> Result<Optail> {
        Ok(optail.on_another_host()?.with(&[
            "--from",
            &time_flag(self.from),
            "--until",
            &time_flag(self.until),
        ]))
    }

    /// Fetches the events of the server's change stream and counts them, decoding nothing.
    pub fn read_change_stream(&self, entrance: &Entrance, batch_size: u32) -> Result<()> {
        let stage =
            doc! { "$changeStream": { "allChangesForCluster": true, "startAtOperationTime": self.from } };
        let aggregate = doc! { "aggregate": 1, "pipeline": [stage], "cursor": {} };
        let read = async {
            let admin = entrance.client.database("admin");
            let mut batches = admin.run_cursor_command(aggregate).batch_size(batch_size).batch().await?;
            let mut events = 0;
            while events < self.changes {
                let batch = batches.try_next().await?.context("the change stream ended")?;
                events += i64::try_from(batch.doc_slices()?.iter_elements().count())?;
            }
            ensure!(events == self.changes, "the change stream has {events} events");
            Ok(())
        };
        read.wait()
    }

    /// Fetches the entries and counts them, decoding nothing.
    pub fn read_raw(&self, member: &Mongod, batch_size: u32) -> Result<()> {
        let find = doc! {
            "find": "oplog.rs",
            "filter": { "ts": { "$gt": self.from, "$lt": self.until } },
            "readConcern": { "level": "majority" },
        };
        let read = async {
            let local = member.client().database("local");
            let mut batches = local.run_cursor_command(find).batch_size(batch_size).batch().await?;
            let mut entries = 0;
            while let Some(batch) = batches.try_next().await? {
                entries += batch.doc_slices()?.iter_elements().count();
            }
            anyhow::Ok(i64::try_from(entries)?)
        };
        // The server adds a few entries of its own.
        let entries = read.wait()?;
        ensure!((self.changes..self.changes + 100).contains(&entries), "the backlog has {entries} entries");
        Ok(())
    }
}

fn update(rng: &mut StdRng, id: i64) -> Document {
    let fields = doc! {
        "status": "shipped",
        "shippedAt": DateTime::from_millis(1_700_000_000_000 + id * 41),
        "items.0.quantity": rng.random_range(10..20),
    };
    doc! { "q": { "_id": id }, "u": { "$set": fields } }
}
