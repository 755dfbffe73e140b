//! What a change stream cannot give is refused at the start, with the reason.

use anyhow::Result;
use xtask::servers::{MONGODB_VERSIONS, ReplicaSetPlan};

use super::*;

#[test]
fn settings_that_need_the_shards_are_refused() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with(&CHANGE_STREAM).to(&BROKER);
    for flags in [["--pool", "shards"], ["--snapshot-scan", "natural"]] {
        stream.optail.spawn(&flags)?.fails_with(2, "settings-conflict", &[&flags.join(" "), "shard"])?;
    }
    Ok(())
}

#[test]
#[ignore = "full tier: another version of MongoDB"]
fn ddl_events_are_refused_where_the_server_shows_none() -> Result<()> {
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[0], ..ReplicaSetPlan::of(1) }.start()?;
    let run = Stream::on(&replica_set)?.with(&CHANGE_STREAM).optail.spawn(&["--ddl"])?;
    run.fails_with(2, "settings-conflict", &["--ddl", "6.0"]).map(drop)
}
