//! A fault repeats a little of a snapshot, and never loses any of it.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::{Document, doc};
use xtask::daemon::Run;
use xtask::records::{Record, read_topic, wait_for_records};
use xtask::servers::{MONGODB_VERSIONS, Mongod, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use crate::fixtures::*;
use crate::replica::{Replica, load};

fn fail_reads(member: &Mongod, stream: &Stream, times: i32, mut how: Document) -> Result<()> {
    how.extend(doc! { "failCommands": ["find"], "namespace": stream.namespace() });
    member
        .admin(doc! { "configureFailPoint": "failCommand", "mode": { "times": times }, "data": how })
        .map(drop)
}

/// What a run has published, and then what the next one has left to publish.
fn ids_through_a_restart(run: Run, stream: &Stream) -> Result<Vec<i64>> {
    Ok([ids(&run.stop()?.events()?), ids(&stream.optail.catch_up(&[])?.events()?)].concat())
}

/// The index of the member that a snapshot is read from, according to the log.
fn member_read(members: &[Mongod], run: &Run) -> Result<usize> {
    let starts = run.messages()?.matching("snapshot-collection-started", &[])?;
    let is_named = |member: &Mongod| starts.iter().any(|start| start.has(&[&member.address()]));
    members.iter().position(is_named).context("the log names no member")
}

#[test]
fn a_kill_with_the_output_blocked_repeats_at_most_ten_thousand_documents() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert(0..70_000)?;
    for scan in ["natural", "ranges"] {
        let optail = stream.optail.on_another_host()?.with(&["--snapshot-scan", scan]);
        let (run, mut output) = spawn_blocked(&optail, &[])?;
        let mut snapshotted = ids(&read_events(&mut output, 35_000)?);
        run.kill()?;
        snapshotted.extend(ids(&read_events(&mut output, usize::MAX)?));
        snapshotted
            .extend(ids(&optail.catch_up(&[])?.reports("snapshot-collection-resumed", &[])?.events()?));
        assert!(snapshotted.len() <= 80_000, "{} snapshot events", snapshotted.len());
        assert_eq!(distinct(snapshotted), numbers(0..70_000));
    }
    Ok(())
}

#[test]
fn exactly_once_repeats_no_page_even_without_the_state_directory() -> Result<()> {
    for scan in ["natural", "ranges"] {
        let flags = ["--delivery", "exactly-once", "--partitions", "1", "--snapshot-scan", scan];
        let stream = Stream::new()?.with_snapshot().to(&BROKER).with(&flags);
        let write = load(&stream.items, 6000)?;
        let replica = Replica::before_the_stream(&stream.items)?;
        let mut run = stream.optail.start(&["--snapshot-rate", "1000"])?;
        while_repeating(write, || {
            for round in 1..=3 {
                let snapshotted = |record: &&Record| record.value.contains(r#""snapshot":true"#);
                wait_until("more snapshot events", || {
                    Ok(read_topic(&BROKER, &stream.topic())?.iter().filter(snapshotted).count()
                        >= round * 800)
                })?;
                run.kill()?;
                run = stream.optail.on_another_host()?.start(&["--snapshot-rate", "1000"])?;
            }
            run.kill()
        })?;
        stream.optail.on_another_host()?.catch_up(&[])?;

        let events = topic_events(&stream.topic())?;
        let snapshotted = ids(&snapshot_events(&events));
        assert_eq!(distinct(snapshotted.clone()).len(), snapshotted.len());
        assert_eq!(BTreeSet::from_iter(events.iter().map(|event| event["_id"].as_str())).len(), events.len());
        replica.check(&events, &stream.items)?;
    }
    Ok(())
}

#[test]
fn a_read_that_is_killed_cut_off_or_expired_is_tried_again() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    for scan in ["natural", "ranges"] {
        let stream = Stream::on(&replica_set)?.with_snapshot().with(&[
            "--snapshot-scan",
            scan,
            "--snapshot-parallelism",
            "1",
        ]);
        stream.insert(0..4000)?;
        let mut run = stream.optail.spawn(&["--snapshot-rate", "500", "--log-level", "debug"])?;
        for (how, cause) in [
            (doc! { "errorCode": 11601 }, "Interrupted"),
            (doc! { "closeConnection": true }, "cannot reach"),
            (doc! { "errorCode": 239 }, "minSnapshotHistoryWindowInSeconds"),
        ] {
            let so_far = run.output()?.lines().count();
            run.wait_for_events(so_far + 100)?;
            fail_reads(&replica_set.members[0], &stream, 1, how)?;
            run.wait_until(cause, |run| Ok(failed_reads(run, &stream, cause)? > 0))?;
        }
        assert_eq!(ids_through_a_restart(run, &stream)?, numbers(0..4000));
    }
    Ok(())
}

#[test]
fn reads_that_stall_or_keep_expiring_are_reported_and_repeat_nothing() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?.with_snapshot().with(&["--snapshot-scan", "natural"]);
    stream.insert(0..2000)?;
    let mut run = stream.optail.spawn(&["--snapshot-rate", "100", "--log-level", "debug"])?;
    run.wait_for_events(1)?;
    fail_reads(&replica_set.members[0], &stream, 1, doc! { "blockConnection": true, "blockTimeMS": 7000 })?;
    run.wait_for("snapshot-slows-stream", &[])?;

    fail_reads(&replica_set.members[0], &stream, i32::MAX, doc! { "errorCode": 239 })?;
    run.wait_for("snapshot-stalled", &[])?;
    run.wait_until("misses for longer than a natural scan waits for an absent member", |run| {
        Ok(run.log()?.matches("minSnapshotHistoryWindowInSeconds").count() >= 14)
    })?;
    fail_reads(&replica_set.members[0], &stream, 0, doc! {})?;
    assert_eq!(ids_through_a_restart(run, &stream)?, numbers(0..2000));
    Ok(())
}

#[test]
fn a_new_collection_of_the_same_name_does_not_pass_for_the_end_of_a_snapshot() -> Result<()> {
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[1], ..ReplicaSetPlan::of(1) }.start()?;
    let stream = Stream::on(&replica_set)?.with(&[
        "--from",
        "now",
        "--snapshot-scan",
        "natural",
        "--snapshot-markers",
    ]);
    stream.insert(0..2000)?;
    let [from, to] = ["items", "rotated"].map(|name| format!("{}.{name}", stream.name));
    let mut run = stream.optail.start(&["--snapshot-rate", "100"])?;
    stream.optail.snapshot(&[&from])?.exits_with(0)?;
    run.wait_for_events(2)?;

    // The rename comes before a read, and the new collection before the listing that follows the read.
    let slow =
        doc! { "failCommands": ["find", "listCollections"], "blockConnection": true, "blockTimeMS": 1500 };
    let before = replica_set
        .admin(doc! { "configureFailPoint": "failCommand", "mode": { "times": 2 }, "data": slow })?;
    let before = before.get_i32("count")?;
    let held = |times| {
        replica_set.admin(
            doc! { "waitForFailPoint": "failCommand", "timesEntered": before + times, "maxTimeMS": 60_000 },
        )
    };
    held(1)?;
    replica_set.admin(doc! { "renameCollection": from, "to": to })?;
    held(2)?;
    stream.insert(0..1)?;
    run.wait_until("the rename", |run| Ok(run.output()?.contains(r#""rename""#)))?;
    assert!(!run.stop()?.output()?.contains("snapshotEnd"));
    assert!(
        stream.optail.catch_up(&[])?.output()?.contains(r#""coll":"rotated"},"documentKey":{"_id":1999}"#)
    );
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn ranges_go_on_from_another_member_and_natural_order_falls_back() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    for (scan, restarts) in [("ranges", false), ("natural", false), ("natural", true)] {
        let stream = Stream::on(&replica_set)?.with_snapshot().with(&[
            "--snapshot-scan",
            scan,
            "--snapshot-rate",
            "1000",
        ]);
        let write = load(&stream.items, 4000)?;
        replica_set.mark_on_all()?;
        let replica = Replica::before_the_stream(&stream.items)?;
        let mut run = stream.optail.start(&[])?;
        run.wait_for_events(500)?;
        let read = member_read(&replica_set.members, &run)?;
        assert_ne!(read, 0, "a secondary is preferred");
        replica_set.members[read].kill();
        if restarts {
            replica_set.members[read].revive()?;
        }
        while_repeating(write, || run.wait_for("snapshot-complete", &[]))?;

        let run = run.stop()?;
        let (mut events, falls_back) = (run.events()?, run.count("snapshot-restarted", &["ranges"])? > 0);
        assert_eq!(falls_back, scan == "natural");
        let snapshotted = ids(&snapshot_events(&events));
        assert_eq!(distinct(snapshotted.clone()).len() < snapshotted.len(), falls_back);
        events.extend(stream.optail.catch_up(&[])?.events()?);
        replica.check(&events, &stream.items)?;
        if !restarts {
            replica_set.members[read].revive()?;
        }
        replica_set.wait_until_all_joined()?;
    }
    Ok(())
}

#[test]
fn changes_flow_while_the_member_being_read_is_frozen_or_behind() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    for scan in ["natural", "ranges"] {
        let stream = Stream::on(&replica_set)?.with_snapshot().with(&[
            "--snapshot-scan",
            scan,
            "--snapshot-rate",
            "500",
        ]);
        stream.insert(0..3000)?;
        replica_set.mark_on_all()?;
        let mut run = stream.optail.start(&[])?;
        let snapshotted = ids(&run.wait_for_events(100)?)[0];
        let read = member_read(&replica_set.members, &run)?;
        let member = &mut replica_set.members[read];
        if scan == "natural" {
            member.freeze()?
        } else {
            member.set_replicating(false)?
        }
        stream.items.delete_one(doc! { "_id": snapshotted }).wait()?;
        run.wait_until("the delete", |run| Ok(run.output()?.contains(r#""delete""#)))?;
        if scan == "natural" {
            member.thaw()?;
        }
        run.wait_for("snapshot-complete", &[])?;
        member.set_replicating(true)?;
        assert_eq!(distinct(ids(&snapshot_events(&run.events()?))), numbers(0..3000));
    }
    Ok(())
}

#[test]
fn a_collection_whose_drop_is_rolled_back_is_still_snapshotted() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::on(&replica_set)?.with_snapshot();
    stream.insert(0..100)?;
    replica_set.mark_on_all()?;
    replica_set.members[1..].iter().try_for_each(|member| member.set_replicating(false))?;
    let drop = doc! { "drop": "items", "writeConcern": { "w": 1, "j": true } };
    replica_set.members[0].client().database(&stream.name).run_command(drop).wait()?;

    let mut run = stream.optail.start(&[])?;
    run.wait_for("no-majority", &[])?;
    replica_set.members[0].kill();
    replica_set.members[1..].iter().try_for_each(|member| member.set_replicating(true))?;
    replica_set.elect_any()?;
    run.wait_for("snapshot-complete", &[])?;
    assert_eq!(distinct(ids(&run.stop()?.events()?)), numbers(0..100));
    Ok(())
}

#[test]
fn a_snapshot_event_that_kafka_rejects_stops_the_stream_or_gets_a_dead_letter() -> Result<()> {
    for (delivery, compression) in [("at-least-once", "none"), ("exactly-once", "zstd")] {
        let compression = format!("compression.type={compression}");
        let flags = ["--delivery", delivery, "--kafka-option", &compression, "--snapshot-scan", "natural"];
        let stream = Stream::new()?.with_snapshot().to(&BROKER).with(&flags);
        let stream = stream.with(&["--topic-option", "max.message.bytes=1048588"]);
        let noise: String = (0..1_500_000).map(|_| format!("{:02x}", rand::random::<u8>())).collect();
        stream.insert(0..2)?;
        stream.items.insert_one(doc! { "_id": 2, "noise": noise }).wait()?;
        stream.insert(3..5)?;
        stream.optail.spawn(&[])?.fails_with(1, "record-too-large", &["insert", r#"{"_id":2}"#])?;

        let dead_letters = format!("{}-dead", stream.name);
        let (_, run) = under_writes(&Stream::new()?, || {
            stream.optail.catch_up(&["--dead-letter-topic", &dead_letters])
        })?;
        run.reports("snapshot-complete", &[])?;
        let delivered = record_ids(&wait_for_records(&BROKER, &stream.topic(), 4)?);
        assert_eq!(if delivery == "exactly-once" { delivered } else { distinct(delivered) }, [0, 1, 3, 4]);
        assert_eq!(read_topic(&BROKER, &dead_letters)?.len(), 1);
    }
    Ok(())
}
