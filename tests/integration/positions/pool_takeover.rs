//! A pool and a daemon outside it never run one stream at once, whichever starts first.

use anyhow::Result;
use xtask::pool::Pool;
use xtask::records::{read_topic, wait_for_records, watch_end_offsets};
use xtask::transaction::OpenTransaction;
use xtask::wait_until;

use crate::fixtures::*;
use crate::pool::{standby, wait_for_more};

#[test]
fn a_stream_goes_from_one_daemon_to_a_pool_and_back_and_only_ever_to_one_of_them() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..1)?;
    stream.optail.catch_up(&[])?;
    stream.insert(1..2)?;
    let alone = stream.optail.start(&["--delivery", "exactly-once"])?;
    wait_for_records(&BROKER, &stream.topic(), 2)?;

    let mut pool = standby(&stream);
    let member = pool.add(&[])?;
    pool.run(member)?.wait_until_streaming()?;
    stream.insert(2..3)?;
    alone.fails_with(1, "stream-taken-over", &[])?;
    stream.optail.spawn(&[])?.fails_with(1, "pool-running", &["--pool"])?;
    stream.optail.check(&[])?.exits_with(1)?;
    stream.optail.checkpoint(&["set", "now"])?.fails_with(1, "pool-running", &["drain"])?;
    wait_for_records(&BROKER, &stream.topic(), 3)?;

    pool.stop()?;
    stream.insert(3..4)?;
    stream.optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..4));
    Ok(())
}

#[test]
fn an_at_least_once_daemon_gives_way_to_a_pool_while_it_is_busy() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let alone = stream.optail.start(&[])?;
    let mut pool = standby(&stream);
    let (written, ()) = under_writes(&stream, || {
        pool.add(&[])?;
        alone.fails_with(1, "stream-taken-over", &[])?;
        wait_for_more(&stream)
    })?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    assert_eq!(distinct(record_ids(&read_topic(&BROKER, &stream.topic())?)), numbers(0..written));
    Ok(())
}

/// While it is open, a daemon gets as far as its claim, and no further.
fn open_transaction_in_checkpoint_topic(stream: &Stream) -> Result<OpenTransaction> {
    OpenTransaction::begin(&BROKER, &stream.checkpoint_topic())
}

/// Starts a daemon, and returns once it has added its claim to the checkpoint topic.
fn until_claimed<T>(stream: &Stream, start: impl FnOnce() -> Result<T>) -> Result<T> {
    let topic = stream.checkpoint_topic();
    let records = watch_end_offsets(&BROKER, &topic)?;
    let (before, started) = (records()?, start()?);
    wait_until("the claim", || Ok(records()? > before))?;
    Ok(started)
}

/// Leaves the pool's topic and settings behind, and the pool's checkpoint as the last.
fn drained_pool(stream: &Stream) -> Result<Pool> {
    let mut pool = standby(stream);
    let member = pool.add(&[])?;
    pool.run(member)?.wait_until_streaming()?;
    pool.drain(member)?;
    Ok(pool)
}

#[test]
fn a_lone_daemon_is_refused_by_a_pool_that_has_yet_to_write_a_checkpoint() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let mut pool = drained_pool(&stream)?;
    stream.optail.catch_up(&[])?;
    let other = open_transaction_in_checkpoint_topic(&stream)?;
    until_claimed(&stream, || pool.add(&[]))?;
    stream.optail.spawn(&[])?.fails_with(1, "pool-running", &[])?;
    other.abort()?;
    stream.insert(0..3)?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..3));
    Ok(())
}

#[test]
fn a_pool_replaces_a_lone_daemon_that_has_yet_to_write_a_checkpoint() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let mut pool = drained_pool(&stream)?;
    let other = open_transaction_in_checkpoint_topic(&stream)?;
    let mut alone = until_claimed(&stream, || stream.optail.spawn(&[]))?;
    alone.wait_for("kafka-transaction-open", &[])?;
    let member = pool.add(&[])?;
    pool.run(member)?.wait_for("task-assigned", &[])?;
    other.abort()?;
    alone.fails_with(1, "stream-taken-over", &[])?;
    stream.insert(0..3)?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..3));
    Ok(())
}
