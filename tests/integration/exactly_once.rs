//! `--delivery exactly-once`.

use anyhow::Result;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use xtask::records::{end_offsets, read_topic, wait_for_records};
use xtask::servers::ReplicaSetPlan;

use crate::fixtures::*;

const EXACTLY_ONCE: &[&str] = &["--delivery", "exactly-once"];

#[test]
fn each_change_arrives_once_though_every_daemon_is_killed_and_loses_its_disk() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(EXACTLY_ONCE);
    let mut rng = StdRng::seed_from_u64(4);
    let (written, ()) = under_writes(&stream, || {
        for _ in 0..10 {
            let goal = end_offsets(&BROKER, &stream.topic())? + rng.random_range(1..200);
            let mut run = stream.optail.on_another_host()?.spawn(&[])?;
            run.wait_until("more records", |_| Ok(end_offsets(&BROKER, &stream.topic())? >= goal))?;
            run.kill()?;
        }
        Ok(())
    })?;
    stream.optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..written));
    Ok(())
}

#[test]
fn an_older_daemon_that_wakes_up_is_fenced() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(EXACTLY_ONCE);
    let (written, newer) = under_writes(&stream, || {
        let mut older = stream.optail.start(&[])?;
        wait_for_records(&BROKER, &stream.topic(), 50)?;
        older.freeze()?;
        let newer = stream.optail.on_another_host()?.start(&[])?;
        older.thaw()?;
        older.fails_with(1, "stream-taken-over", &[])?;
        Ok(newer)
    })?;
    wait_for_records(&BROKER, &stream.topic(), usize::try_from(written)?)?;
    newer.stop()?;

    // The older one's disk is behind, and Kafka's checkpoint is the truth.
    stream.optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..written));
    Ok(())
}

#[test]
fn switching_the_delivery_mode_keeps_the_position() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    for (id, delivery) in (0..).zip(["at-least-once", "exactly-once"].repeat(3)) {
        stream.insert(id..id + 1)?;
        let optail = if id < 3 { stream.optail.clone() } else { stream.optail.on_another_host()? };
        optail.catch_up(&["--delivery", delivery])?;
    }
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..6));
    Ok(())
}

#[test]
fn a_switch_to_at_least_once_ends_the_open_transaction_and_fences_its_daemon() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..50_000)?;
    // So long that only fencing can end the transaction in time.
    let mut older = stream
        .optail
        .spawn(&[EXACTLY_ONCE, &["--kafka-option", "transaction.timeout.ms=900000"]].concat())?;
    older.wait_until("some records", |_| Ok(end_offsets(&BROKER, &stream.topic())? > 0))?;
    older.freeze()?;

    stream.optail.on_another_host()?.catch_up(&[])?;
    older.thaw()?;
    older.fails_with(1, "stream-taken-over", &[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..50_000));
    Ok(())
}

#[test]
fn another_deployment_under_the_same_name_is_refused_and_fences_nobody() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(EXACTLY_ONCE);
    let rightful = stream.optail.start(&[])?;
    let other = ReplicaSetPlan::of(1).start()?;
    let intruder = stream.optail.on_another_host()?.spawn(&["--uri", &other.uri()])?;
    intruder.fails_with(3, "deployment-mismatch", &[])?;

    stream.insert(0..3)?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 3)?), [0, 1, 2]);
    // A daemon that had been fenced would have started anew.
    assert_eq!(rightful.stop()?.never_reported("producer-fenced")?.count("stream-started", &[])?, 1);
    Ok(())
}
