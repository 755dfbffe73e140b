//! Which members are read.

use anyhow::Result;
use bson::{Document, doc};
use futures_util::TryStreamExt;
use xtask::servers::{Mongod, ReplicaSet, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

fn is_being_read(member: &Mongod) -> Result<bool> {
    let waiting_cursors =
        [doc! { "$currentOp": {} }, doc! { "$match": { "appName": "optail", "op": "getmore" } }];
    let read = async { member.client().database("admin").aggregate(waiting_cursors).await?.try_next().await };
    Ok(read.wait()?.is_some())
}

/// Waits until exactly these members have a cursor of optail, and calls `nudge` between looks.
pub fn wait_for_readers(
    replica_set: &ReplicaSet,
    expected: &[usize],
    mut nudge: impl FnMut() -> Result<()>,
) -> Result<()> {
    wait_until(&format!("cursors on members {expected:?} alone"), || {
        nudge()?;
        let read: Vec<_> =
            replica_set.members.iter().map(|member| is_being_read(member).unwrap_or(false)).collect();
        Ok((0..read.len()).filter(|&index| read[index]).eq(expected.iter().copied()))
    })
}

fn bytes_sent(member: &Mongod) -> Result<i64> {
    Ok(network(member)?.get_i64("bytesOut")?)
}

fn network(member: &Mongod) -> Result<Document> {
    Ok(member.admin(doc! { "serverStatus": 1 })?.get_document("network")?.clone())
}

#[test]
fn members_are_picked_up_and_let_go_without_a_restart() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    replica_set.add(doc! { "priority": 0, "votes": 0 })?;
    replica_set.add(doc! { "priority": 0, "votes": 0, "hidden": true })?;
    wait_for_readers(&replica_set, &[0, 1, 2], || publishes_next(&stream, &mut run))?;

    replica_set.reconfigure(|members| drop(members.remove(1)))?;
    wait_for_readers(&replica_set, &[0, 2], || publishes_next(&stream, &mut run))?;

    replica_set.reconfigure(|members| {
        drop(members[1].as_document_mut().unwrap().insert("secondaryDelaySecs", 3600))
    })?;
    publishes_next(&stream, &mut run)?;
    run.stop()?;
    stream.insert(-1..0)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [-1]);
    Ok(())
}

#[test]
fn follow_keeps_one_cursor_and_moves_it_with_the_role() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(2).start()?;
    for (follow, before, after) in [("primary", 0, 1), ("secondary", 1, 0)] {
        replica_set.elect(0)?;
        let stream = Stream::on(&replica_set)?;
        let mut run = stream.optail.start(&["--follow", follow])?;
        wait_for_readers(&replica_set, &[before], || publishes_next(&stream, &mut run))?;
        replica_set.elect(1)?;
        wait_for_readers(&replica_set, &[after], || publishes_next(&stream, &mut run))?;
    }
    Ok(())
}

#[test]
fn one_address_finds_all_members_unless_the_connection_is_direct() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(2).start()?;
    let secondary = &replica_set.members[1];
    for (uri, read) in [(secondary.uri(), &[1][..]), (format!("mongodb://{}", secondary.address()), &[0, 1])]
    {
        let stream = Stream::through(&replica_set, &uri)?;
        let mut run = stream.optail.start(&[])?;
        wait_for_readers(&replica_set, read, || publishes_next(&stream, &mut run))?;
    }
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn a_backlog_is_not_shipped_once_per_member() -> Result<()> {
    const MEGABYTES: i64 = 200;
    let replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?;
    stream.insert_padded(0..MEGABYTES * 10, 100_000)?;
    replica_set.mark_on_all()?;
    let sent = || replica_set.members.iter().map(bytes_sent).sum::<Result<i64>>();

    let before = sent()?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), numbers(0..MEGABYTES * 10));
    let shipped = (sent()? - before) / 1_000_000;
    assert!((MEGABYTES..2 * MEGABYTES).contains(&shipped), "{shipped} MB were shipped");
    Ok(())
}

#[test]
fn connections_to_discovered_members_inherit_wire_compression() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(2).start()?;
    for compressor in ["zstd", "zlib", "snappy"] {
        let compressed = || {
            let network = network(&replica_set.members[1])?;
            let counters = network.get_document("compression")?.get_document(compressor)?;
            anyhow::Ok(counters.get_document("compressor")?.get_i64("bytesIn")?)
        };
        let stream = Stream::through(
            &replica_set,
            &format!("mongodb://{}/?compressors={compressor}", replica_set.members[0].address()),
        )?;
        stream.insert_padded(0..1, 5_000_000)?;

        let before = compressed()?;
        assert_eq!(ids(&stream.optail.catch_up(&["--follow", "secondary"])?.events()?), [0]);
        assert!(compressed()? - before > 5_000_000, "{compressor}");
    }
    Ok(())
}
