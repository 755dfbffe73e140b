//! A set whose oplog can be made to roll over.

use anyhow::Result;
use bson::{Document, Timestamp, doc};
use xtask::servers::{Mongod, ReplicaSet, SetPlan};
use xtask::{Wait, wait_until};

/// The oplog is cut only up to the last storage checkpoint, so those are frequent.
pub fn short_memory(members: usize) -> SetPlan {
    SetPlan { oplog_megabytes: 1, options: vec!["--syncdelay=1".to_owned()], ..SetPlan::of(members) }
}

fn oldest_entry(member: &Mongod) -> Result<Option<Timestamp>> {
    let oplog = member.client().database("local").collection::<Document>("oplog.rs");
    // The read fails if it races with a cut.
    Ok(oplog.find_one(doc! {}).wait().ok().flatten().map(|entry| entry.get_timestamp("ts")).transpose()?)
}

/// Writes unwatched data until `member` has forgotten all that came before.
pub fn roll_over(set: &ReplicaSet, member: &Mongod) -> Result<()> {
    let mark = set.mark()?;
    wait_until("the oplog to roll over", || {
        set.collection("config", "filler").insert_one(doc! { "filler": "x".repeat(50_000) }).wait()?;
        Ok(oldest_entry(member)? > Some(mark))
    })
}
