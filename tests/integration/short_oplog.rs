//! A replica set whose oplog can be made to roll over.

use anyhow::Result;
use bson::{Document, Timestamp, doc};
use xtask::servers::{Mongod, ReplicaSet, ReplicaSetPlan};
use xtask::{Wait, wait_until};

/// The oplog is cut only up to the last storage checkpoint, so those are frequent.
pub fn short_oplog(members: usize) -> ReplicaSetPlan {
    ReplicaSetPlan {
        oplog_megabytes: 1,
        options: vec!["--syncdelay=1".to_owned()],
        ..ReplicaSetPlan::of(members)
    }
}

fn oldest_entry(member: &Mongod) -> Result<Option<Timestamp>> {
    let oplog = member.client().database("local").collection::<Document>("oplog.rs");
    // The read fails if it races with a cut.
    Ok(oplog.find_one(doc! {}).wait().ok().flatten().map(|entry| entry.get_timestamp("ts")).transpose()?)
}

/// Writes unwatched data until `member` has truncated all earlier entries from its oplog.
pub fn roll_over(replica_set: &ReplicaSet, member: &Mongod) -> Result<()> {
    let mark = replica_set.mark()?;
    wait_until("the oplog to roll over", || {
        replica_set
            .collection("config", "filler")
            .insert_one(doc! { "filler": "x".repeat(50_000) })
            .wait()?;
        Ok(oldest_entry(member)? > Some(mark))
    })
}
