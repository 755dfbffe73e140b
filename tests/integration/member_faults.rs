//! Members that die, freeze, lag, roll back and are upgraded.

use anyhow::Result;
use bson::{Document, doc};
use xtask::servers::{MONGODB_VERSIONS, Mongod, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use crate::fixtures::*;
use crate::membership::wait_for_readers;

/// A write that is on this member's disk, and waits for no other.
fn insert_alone(member: &Mongod, stream: &Stream, id: i64) -> Result<()> {
    let insert =
        doc! { "insert": "items", "documents": [{ "_id": id }], "writeConcern": { "w": 1, "j": true } };
    Ok(member.client().database(&stream.name).run_command(insert).wait().map(drop)?)
}

#[test]
fn the_stream_goes_on_with_any_one_member_frozen_lagging_or_dead() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    for secondary in [1, 2] {
        replica_set.members[secondary].freeze()?;
        publishes_next(&stream, &mut run)?;
        replica_set.members[secondary].thaw()?;
        replica_set.members[secondary].set_replicating(false)?;
        publishes_next(&stream, &mut run)?;
        replica_set.members[secondary].set_replicating(true)?;
    }
    replica_set.members[0].freeze()?;
    replica_set.elect(1)?;
    publishes_next(&stream, &mut run)?;
    replica_set.members[0].thaw()?;

    for primary in [1, 2, 0] {
        replica_set.elect(primary)?;
        publishes_next(&stream, &mut run)?;
        replica_set.members[primary].kill();
        replica_set.elect_any()?;
        publishes_next(&stream, &mut run)?;
        replica_set.members[primary].revive()?;
        replica_set.wait_until_all_joined()?;
    }
    Ok(())
}

#[test]
fn a_write_that_is_rolled_back_is_never_published() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    replica_set.members[1..].iter().try_for_each(|member| member.set_replicating(false))?;
    insert_alone(&replica_set.members[0], &stream, -1)?;
    run.wait_for("no-majority", &[])?;
    replica_set.members[0].kill();
    replica_set.members[1..].iter().try_for_each(|member| member.set_replicating(true))?;
    replica_set.elect_any()?;
    publishes_next(&stream, &mut run)?;

    replica_set.members[0].revive()?;
    replica_set.elect(0)?;
    let items = replica_set.members[0].client().database(&stream.name).collection::<Document>("items");
    assert_eq!(items.find_one(doc! { "_id": -1 }).wait()?, None);
    publishes_next(&stream, &mut run)
}

#[test]
fn without_a_majority_it_says_so_and_catches_up_later() -> Result<()> {
    let mut replica_set = ReplicaSetPlan {
        members: vec![doc! {}, doc! {}, doc! { "arbiterOnly": true }],
        ..ReplicaSetPlan::of(0)
    }
    .start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    replica_set.members[1].kill();
    insert_alone(&replica_set.members[0], &stream, 1)?;
    run.wait_for("no-majority", &[])?;
    assert_eq!(ids(&run.events()?), [0]);
    replica_set.members[1].revive()?;
    assert_eq!(ids(&run.wait_for_events(2)?), [0, 1]);
    run.wait_for("majority-restored", &[])?;

    // The other members are found through an arbiter, which cannot be read itself.
    let optail = stream.optail.on_another_host()?;
    let through_arbiter =
        optail.catch_up(&["--uri", &format!("mongodb://{}", replica_set.members[2].address())])?;
    assert_eq!(ids(&through_arbiter.events()?), [0, 1]);
    optail.spawn(&["--uri", &replica_set.members[2].uri()])?.fails_with(
        2,
        "not-a-replica-set",
        &["arbiter"],
    )?;
    Ok(())
}

#[test]
fn a_member_that_resyncs_from_nothing_delays_nothing_and_is_read_again() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    replica_set.members[2].wipe()?;
    replica_set.members[2].revive()?;
    publishes_next(&stream, &mut run)?;
    replica_set.wait_until_all_joined()?;
    publishes_next(&stream, &mut run)?;
    wait_for_readers(&replica_set, &[0, 1, 2], || publishes_next(&stream, &mut run))
}

#[test]
fn a_lone_member_that_stops_replicating_is_reported() -> Result<()> {
    let replica_set = ReplicaSetPlan {
        members: vec![doc! {}, doc! { "priority": 0, "votes": 0 }],
        ..ReplicaSetPlan::of(0)
    }
    .start()?;
    let stream = Stream::through(&replica_set, &replica_set.members[1].uri())?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;
    replica_set.members[1].set_replicating(false)?;
    run.wait_for("no-majority", &["replicating"])?;
    replica_set.members[1].set_replicating(true)?;
    publishes_next(&stream, &mut run)
}

#[test]
fn an_outage_of_the_whole_replica_replica_set_is_waited_out() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;
    replica_set.members[0].kill();
    replica_set.members[0].revive()?;
    publishes_next(&stream, &mut run)?;
    run.stop()?;

    replica_set.members[0].kill();
    let mut run = stream.optail.spawn(&[])?;
    run.wait_for("mongodb-unreachable", &["WARN"])?;
    replica_set.members[0].revive()?;
    stream.insert(2..3)?;
    assert_eq!(ids(&run.wait_for_events(1)?), [2]);
    Ok(())
}

#[test]
fn a_rolling_upgrade_from_7_0_to_8_0_loses_nothing() -> Result<()> {
    let mut replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[2], ..ReplicaSetPlan::of(3) }.start()?;
    let stream = Stream::on(&replica_set)?;
    // All user data, so that nothing which the upgrade logs is filtered out on the server.
    let mut run = stream.optail.start(&["--include", "*", "--ddl"])?;
    let (written, ()) = under_writes(&stream, || {
        for index in [2, 1, 0] {
            if index == 0 {
                replica_set.elect(1)?;
            }
            replica_set.members[index].shut_down()?;
            replica_set.members[index].version = MONGODB_VERSIONS[3];
            replica_set.members[index].revive()?;
            replica_set.wait_until_all_joined()?;
        }
        replica_set.admin(doc! { "setFeatureCompatibilityVersion": "8.0", "confirm": true })?;
        let so_far = stream.items.count_documents(doc! {}).wait()?;
        wait_until("writes in the new format", || {
            Ok(stream.items.count_documents(doc! {}).wait()? > so_far + 20)
        })
    })?;

    let events = run.wait_for_events(usize::try_from(written)? + 1)?;
    assert_eq!(events[0]["operationType"], "create");
    assert_eq!(ids(&events[1..]), numbers(0..written));
    Ok(())
}
