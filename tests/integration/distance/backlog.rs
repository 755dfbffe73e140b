use anyhow::Result;
use bson::doc;
use xtask::servers::ReplicaSetPlan;
use xtask::{Wait, wait_until};

use super::{FAR, Link, NEAR};
use crate::fixtures::*;

const SPAN_REQUEST: &[&str] = &["oplog.rs", "afterClusterTime"];

/// Each stretch upsets the estimate of how much time holds a span's worth of entries.
#[test]
fn a_backlog_that_is_read_ahead_has_every_change_once_and_in_order() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    replica_set.admin(doc! { "setParameter": 1, "internalInsertMaxBatchSize": 1 })?;
    let link = Link::to(&replica_set)?;
    let stream = link.stream(&replica_set)?.with(&["--source", "oplog"]);
    stream.insert_padded(0..6000, 8000)?;
    let unwatched = (0..6000).map(|id| doc! { "_id": id });
    replica_set.collection("unwatched", "items").insert_many(unwatched).wait()?;
    stream.insert_padded(6000..9000, 8000)?;
    stream.insert_padded(9000..9200, 100_000)?;
    replica_set.admin(doc! { "replSetStepDown": 1, "force": true, "secondaryCatchUpPeriodSecs": 0 })?;
    let member = &replica_set.members[0];
    wait_until("the next term", || {
        Ok(member.is("isWritablePrimary") || member.admin(doc! { "replSetStepUp": 1 }).is_ok())
    })?;
    replica_set.mark()?;
    stream.insert_padded(9200..12_000, 8000)?;
    stream.insert(12_000..15_000)?;

    for round_trip in [NEAR, FAR] {
        link.count(round_trip, SPAN_REQUEST);
        let events = stream.optail.on_another_host()?.catch_up(&[])?.events()?;
        assert_eq!(ids(&events), numbers(0..15_000), "at {round_trip:?}");
        assert!(link.counted() >= 5, "only {} spans were read at {round_trip:?}", link.counted());
    }
    Ok(())
}

#[test]
fn nothing_is_read_ahead_from_another_replica_set_that_takes_the_address_while_the_output_is_blocked()
-> Result<()> {
    let (other, replica_set) = (ReplicaSetPlan::of(1).start()?, ReplicaSetPlan::of(1).start()?);
    let link = Link::to(&replica_set)?;
    let stream = link.stream(&replica_set)?.with(&["--source", "oplog"]);
    for member in [&other, &replica_set] {
        member.admin(doc! { "setParameter": 1, "internalInsertMaxBatchSize": 1 })?;
    }
    for first in (0..12_000).step_by(500) {
        stream.insert_padded(first..first + 500, 8000)?;
        let foreign = (first..first + 500).map(|id| doc! { "_id": -1 - id });
        other.collection(&stream.name, "items").insert_many(foreign).wait()?;
    }

    link.count(NEAR, SPAN_REQUEST);
    let (run, mut output) = spawn_blocked(&stream.optail, &["--until", "now"])?;
    let mut events = read_events(&mut output, 5000)?;
    assert!(link.counted() > 0, "the backlog is not read ahead");
    // A request that is under way would fail, and so would the first one before the driver has noticed the change.
    let await_heartbeats = || {
        link.count(NEAR, &["hello"]);
        wait_until("some heartbeats", || Ok(link.counted() >= 6))
    };
    await_heartbeats()?;
    link.proxy.redirect(&other.members[0].address());
    await_heartbeats()?;

    events.extend(read_events(&mut output, usize::MAX)?);
    assert!(ids(&events).into_iter().eq(0..events.len() as i64), "events of the other replica set");
    run.exits_with(3).map(drop)
}

/// The replica set is its own, as each drop or rename by another test would end a batch among the updates.
#[test]
fn lookups_from_far_away_grow_within_one_batch_and_find_each_document() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let link = Link::to(&replica_set)?;
    let stream = link.stream(&replica_set)?.with(&["--full-document", "lookup"]);
    stream.insert(0..3000)?;
    stream.items.update_many(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;

    link.count(FAR, &["find", "items", "$in", "afterClusterTime"]);
    let events = stream.optail.catch_up(&[])?.events()?;
    let found = events[3000..].iter().filter_map(|event| event["fullDocument"]["_id"].as_i64());
    assert_eq!(Vec::from_iter(found), numbers(0..3000));
    assert!((1..=40).contains(&link.counted()), "{} requests", link.counted());
    Ok(())
}
