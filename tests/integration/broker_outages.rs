//! A slow or absent broker only delays.

use std::collections::HashMap;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::{end_offsets, read_topic, visit_topic};
use xtask::servers::{Broker, ReplicaSetPlan};

use crate::fixtures::*;

#[test]
#[ignore = "full tier: it is among the slowest"]
fn the_checkpoint_never_gets_ahead_of_a_slow_broker() -> Result<()> {
    through_a_frozen_broker_and_a_stop(250_000, 20_000)
}

#[test]
#[ignore = "full tier: a larger backlog"]
fn the_checkpoint_never_gets_ahead_of_a_slow_broker_with_a_million_documents() -> Result<()> {
    through_a_frozen_broker_and_a_stop(1_000_000, 100_000)
}

/// Each of the two interruptions comes after `step` more records.
fn through_a_frozen_broker_and_a_stop(documents: i64, step: i64) -> Result<()> {
    let (replica_set, mut broker) = (ReplicaSetPlan::of(1).start()?, Broker::start()?);
    let stream = Stream::on(&replica_set)?.to(&broker);
    stream.insert(0..documents)?;
    let topic = stream.topic();
    let run_to = |broker: &Broker, records: i64| {
        let mut run = stream.optail.spawn(&[])?;
        run.wait_until("more records", |_| Ok(end_offsets(broker, &topic)? > records))?;
        anyhow::Ok(run)
    };

    let mut run = run_to(&broker, step)?;
    broker.freeze()?;
    run.wait_for("kafka-stalled", &[])?;
    run.kill()?;
    // What the frozen broker had yet to read dies with it.
    broker.kill();
    broker.revive()?;
    let (checkpoint, at_kill) = (stream.optail.position()?, end_offsets(&broker, &topic)?);

    run_to(&broker, at_kill + step)?.stop()?;
    assert!(end_offsets(&broker, &topic)? < documents, "it must have been stopped while behind");
    stream.optail.catch_up(&[])?;

    let (mut next, mut rewinds) = (0, 0);
    visit_topic(&broker, &topic, |record| {
        let id = key_id(&record.key);
        assert!(id <= next, "document {next} is missing");
        if id < next {
            assert!(record.headers["optail.id"] > checkpoint, "document {id} was confirmed, and came again");
            rewinds += 1;
        }
        next = id + 1;
        Ok(())
    })?;
    assert_eq!(next, documents);
    assert!(rewinds <= 1, "only the kill may repeat records");
    Ok(())
}

#[test]
fn the_checkpoint_stands_still_through_an_outage_and_nothing_floods_after_it() -> Result<()> {
    let mut broker = Broker::start()?;
    let stream = Stream::new()?.to(&broker);
    let mut run = stream.optail.start(&[])?;
    let (written, ()) = under_writes(&stream, || {
        run.wait_until("some records", |_| Ok(end_offsets(&broker, &stream.topic())? > 100))?;
        broker.shut_down()?;
        run.wait_for("kafka-stalled", &[])?;
        let (position, so_far) = (stream.optail.position()?, stream.items.count_documents(doc! {}).wait()?);
        run.wait_until("more writes", |_| Ok(stream.items.count_documents(doc! {}).wait()? > so_far + 1000))?;
        assert_eq!(stream.optail.position()?, position);
        broker.revive()?;
        run.wait_for("kafka-recovered", &[])
    })?;
    run.stop()?;

    // A restart in the middle of an outage waits too.
    broker.kill();
    stream.insert(written..written + 1)?;
    let mut run = stream.optail.spawn(&["--until", "now"])?;
    run.wait_for("kafka-unreachable|kafka-request-failed", &["WARN"])?;
    broker.revive()?;
    run.exits_with(0)?;
    assert_eq!(record_ids(&read_topic(&broker, &stream.topic())?), numbers(0..written + 1));
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn deletes_and_reinserts_keep_their_order_through_a_broker_restart() -> Result<()> {
    let mut broker = Broker::start()?;
    let stream = Stream::new()?.to(&broker);
    let mut run = stream.optail.start(&["--partitions", "12"])?;
    stream.insert(0..1000)?;
    let churn = |rounds| {
        (0..rounds).try_for_each(|_| {
            stream.items.delete_many(doc! {}).wait()?;
            stream.insert(0..1000)
        })
    };
    churn(20)?;
    run.wait_until("some records", |_| Ok(end_offsets(&broker, &stream.topic())? > 0))?;
    churn(5)?;
    broker.kill();
    churn(5)?;
    broker.revive()?;
    churn(20)?;
    run.stop()?;
    stream.optail.catch_up(&[])?;

    let mut histories: HashMap<_, Vec<_>> = HashMap::new();
    for record in read_topic(&broker, &stream.topic())? {
        histories.entry((record.key, record.partition)).or_default().push(record.headers);
    }
    assert_eq!(histories.len(), 1000, "each id stays in one partition");
    let expected = [&["insert"][..], &["delete", "insert"].repeat(50)].concat();
    for history in histories.values() {
        assert_eq!(Vec::from_iter(history.iter().map(|headers| &headers["optail.op"])), expected);
        assert!(history.is_sorted_by_key(|headers| &headers["optail.id"]));
    }
    Ok(())
}
