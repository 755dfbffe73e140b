//! A stream that goes on from another host.

use anyhow::Result;
use xtask::records::{read_topic, wait_for_records};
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
