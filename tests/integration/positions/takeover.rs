//! A stream that goes on from another host.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use rdkafka::producer::{FutureProducer, FutureRecord};
use xtask::Wait;
use xtask::records::{read_topic, wait_for_records, watch_end_offsets};
use xtask::servers::ReplicaSetPlan;

use crate::fixtures::*;

#[test]
fn of_two_at_least_once_daemons_the_older_stops() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let older = stream.optail.start(&[])?;
    let newer = stream.optail.on_another_host()?.start(&[])?;
    older.fails_with(1, "stream-taken-over", &[])?;
    stream.insert(0..10)?;
    wait_for_records(&BROKER, &stream.topic(), 10)?;
    newer.stop()?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..10));
    Ok(())
}

#[test]
fn an_at_least_once_daemon_also_gives_way_to_an_exactly_once_one_while_it_is_busy() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let older = stream.optail.start(&[])?;
    let (written, newer) = under_writes(&stream, || {
        let newer = stream.optail.on_another_host()?.start(&["--delivery", "exactly-once"])?;
        older.fails_with(1, "stream-taken-over", &[])?;
        Ok(newer)
    })?;
    newer.stop()?;
    stream.optail.catch_up(&[])?;
    assert_eq!(distinct(record_ids(&read_topic(&BROKER, &stream.topic())?)), numbers(0..written));
    Ok(())
}

#[test]
fn a_replaced_daemon_does_not_confirm_a_snapshot_request() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..1)?;
    let mut older = stream.optail.start(&[])?;
    older.freeze()?;
    let newer = stream.optail.on_another_host()?.start(&[])?;
    let request = stream.optail.snapshot(&[&stream.namespace()])?;
    older.thaw()?;
    older.fails_with(1, "stream-taken-over", &[])?.never_reported("snapshot-requested")?;
    request.exits_with(1)?;
    newer.stop().map(drop)
}

#[test]
fn a_late_checkpoint_does_not_undo_a_snapshot_request() -> Result<()> {
    request_before_a_late_checkpoint(&[], |_| Ok(()))
}

/// A pool reads the checkpoint topic in another way than a single daemon.
#[test]
fn a_pool_passes_over_a_late_checkpoint_too() -> Result<()> {
    request_before_a_late_checkpoint(&["--pool", "standby"], |_| Ok(()))
}

/// The offsets that the older daemon knows are then those of another topic.
#[test]
fn a_late_checkpoint_is_passed_over_in_a_topic_that_was_made_again() -> Result<()> {
    request_before_a_late_checkpoint(&[], |stream| BROKER.delete_topic(&stream.checkpoint_topic()))
}

#[test]
fn a_replaced_daemon_stops_although_the_claims_were_deleted_with_their_topic() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let topic = stream.checkpoint_topic();
    let mut older = stream.optail.start(&[])?;
    older.freeze()?;
    let mut newer = stream.optail.on_another_host()?.start(&[])?;
    // The daemon would make the topic again itself, but only after its producer has waited half a minute for it.
    newer.freeze()?;
    BROKER.delete_topic(&topic)?;
    BROKER.create_topic(&topic, 1)?;
    BROKER.set_topic_option(&topic, "cleanup.policy", "compact")?;
    newer.thaw()?;
    stream.insert(0..5)?;
    newer.wait_until("its new claim", |_| {
        Ok(read_topic(&BROKER, &topic)?.iter().any(|it| it.key == "/claim"))
    })?;

    older.thaw()?;
    older.fails_with(1, "stream-taken-over", &[])?;
    stream.insert(5..10)?;
    newer.wait_until("all events", |_| {
        Ok(distinct(record_ids(&read_topic(&BROKER, &stream.topic())?)) == numbers(0..10))
    })?;
    newer.stop().map(drop)
}

/// An older daemon may still be sending, if its checkpoint topic has just been deleted. This is a least time, not a speed.
#[test]
fn a_snapshot_waits_for_an_older_daemon_even_without_a_checkpoint_topic() -> Result<()> {
    for pool in ["off", "standby"] {
        let stream = Stream::new()?.to(&BROKER);
        stream.insert(0..1)?;
        let began = Instant::now();
        let run = stream.optail.spawn(&["--from", "snapshot", "--pool", pool])?;
        wait_for_records(&BROKER, &stream.topic(), 1)?;
        assert!(began.elapsed() >= Duration::from_secs(3), "{pool}: {:?}", began.elapsed());
        run.stop()?;
    }
    Ok(())
}

/// Freezes a daemon with a checkpoint in its producer, and lets that arrive after its successor has stopped with a
/// snapshot pending. A third daemon, with `next_flags`, must finish the snapshot.
fn request_before_a_late_checkpoint(
    next_flags: &[&str],
    while_frozen: impl FnOnce(&Stream) -> Result<()>,
) -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let (events, topic) = (stream.topic(), stream.checkpoint_topic());
    stream.insert(0..19)?;
    stream.optail.catch_up(&[])?;
    // A checkpoint is sent one linger time after its records, and the freeze falls between the two.
    let mut older = stream.optail.start(&["--kafka-option", "linger.ms=4000"])?;
    let records = watch_end_offsets(&BROKER, &events)?;
    stream.insert(19..20)?;
    older.wait_until("its record", |_| Ok(records()? == 20))?;
    older.freeze()?;
    while_frozen(&stream)?;

    let host = stream.optail.on_another_host()?;
    let newer = host.start(&["--snapshot-rate", "1"])?;
    host.snapshot(&[&stream.namespace()])?.exits_with(0)?;
    newer.stop()?;
    // The newer daemon's claim is then not among the last records, where a reader looks first.
    let producer: FutureProducer = BROKER.client_config().create()?;
    let other = || FutureRecord::to(&topic).partition(0).key("other").payload("x");
    try_join_all((0..300).map(|_| producer.send(other(), Duration::ZERO))).wait().map_err(|it| it.0)?;
    older.thaw()?;
    older.fails_with(1, "stream-taken-over", &[])?;
    let last = read_topic(&BROKER, &topic)?.pop().context("no checkpoint")?;
    assert_eq!(last.key, stream.name, "the older daemon's checkpoint must come last");

    let host = stream.optail.on_another_host()?;
    let mut next = host.start(next_flags)?;
    next.wait_until("the whole snapshot", |_| {
        Ok(distinct(ids(&snapshot_events(&topic_events(&events)?))) == numbers(0..20))
    })?;
    next.stop().map(drop)
}

#[test]
fn on_a_new_host_a_stream_with_a_checkpoint_in_kafka_waits_for_mongodb() -> Result<()> {
    let mut replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?.to(&BROKER);
    stream.optail.catch_up(&[])?;
    stream.insert(0..3)?;
    replica_set.members[0].shut_down()?;
    let mut run = stream.optail.on_another_host()?.spawn(&[])?;
    run.wait_for("mongodb-unreachable", &["WARN"])?;
    replica_set.members[0].revive()?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 3)?), [0, 1, 2]);
    run.stop().map(drop)
}
