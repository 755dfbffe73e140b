//! `--pool standby`, and what both kinds of pool share.

use anyhow::{Context, Result};
use xtask::pool::{Pool, ROOT};
use xtask::records::{read_topic, wait_for_records};

use crate::check::check;
use crate::fixtures::*;

pub fn standby(stream: &Stream) -> Pool {
    Pool::new(&stream.optail, &REPLICA_SET.uri(), "standby").with_short_session_timeout()
}

pub fn wait_for_more(stream: &Stream) -> Result<()> {
    let so_far = read_topic(&BROKER, &stream.topic())?.len();
    wait_for_records(&BROKER, &stream.topic(), so_far + 20).map(drop)
}

#[test]
fn a_standby_takes_over_from_a_daemon_that_is_drained_killed_or_frozen() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let mut pool = standby(&stream);
    let (written, ()) = under_writes(&stream, || {
        let first = pool.add(&[])?;
        assert_eq!(pool.owner(ROOT)?, first);
        let second = pool.add(&[])?;
        wait_for_more(&stream)?;
        assert!(pool.tasks(second)?.is_empty());
        pool.daemons[second].0.snapshot(&[&stream.name])?.fails_with(1, "pool-standby", &[])?;

        pool.drain(first)?.reports("task-released", &[])?.reports("pool-left", &[])?;
        wait_for_more(&stream)?;
        let third = pool.add(&[])?;
        pool.kill(second)?;
        assert_eq!(pool.owner(ROOT)?, third);
        wait_for_more(&stream)?;

        let fourth = pool.add(&[])?;
        pool.run(third)?.freeze()?;
        pool.run(fourth)?.wait_until_streaming()?;
        pool.run(third)?.thaw()?;
        pool.run(third)?.wait_for("task-released", &[])?;
        wait_for_more(&stream)?;
        let undisturbed = pool.drain(fourth)?;
        assert_eq!(
            undisturbed.count("stream-started", &[])?,
            1,
            "it was never fenced: {}",
            undisturbed.log()?
        );
        assert_eq!(pool.owner(ROOT)?, third, "the one that was frozen has joined again");
        wait_for_more(&stream)
    })?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..written));
    Ok(())
}

#[test]
fn other_settings_are_refused_until_the_pool_has_been_drained() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let mut pool = standby(&stream);
    pool.add(&[])?;
    pool.owner(ROOT)?;
    for (flags, difference) in [
        (["--json", "canonical"], &["json", r#""canonical" here"#, r#""relaxed""#][..]),
        (["--topic", "{db}"], &["topic", r#""{db}" here"#, r#""{name}.{db}.{coll}""#]),
    ] {
        pool.outsider()?.spawn(&flags)?.fails_with(
            2,
            "pool-settings-differ",
            &[difference, &["drain"]].concat(),
        )?;
    }
    check(&pool.outsider()?, &["--json", "canonical"], 2)?.fails("pool-settings-differ", &[])?;
    pool.outsider()?.check(&[])?.exits_with(0)?;
    pool.add(&["--json", "RELAXED", "--snapshot-rate", "5", "--key", "id"])?;
    stream.insert(0..1)?;
    wait_for_records(&BROKER, &stream.topic(), 1)?;

    pool.stop()?;
    stream.insert(1..2)?;
    pool.add(&["--json", "canonical"])?;
    let records = wait_for_records(&BROKER, &stream.topic(), 2)?;
    assert_eq!(Vec::from_iter(records.iter().map(|it| it.value.contains("$numberLong"))), [false, true]);
    Ok(())
}

#[test]
fn a_deleted_topic_or_a_checkpoint_moved_on_disk_alone_does_not_go_unnoticed() -> Result<()> {
    let stream =
        Stream::new()?.to(&BROKER).with(&["--kafka-option", "topic.metadata.propagation.max.ms=500"]);
    let mut pool = standby(&stream);
    let daemon = pool.add(&["--kafka-option", "transaction.timeout.ms=5000"])?;
    pool.run(daemon)?.wait_until_streaming()?;
    BROKER.delete_topic(&format!("{}-pool", stream.name))?;
    let topic = format!("{}-pool", stream.name);
    pool.run(daemon)?
        .wait_until("the topic to be made again", |run| Ok(run.count("topic-created", &[&topic])? > 1))?;
    stream.insert(0..1)?;
    wait_for_records(&BROKER, &stream.topic(), 1)?;

    pool.stop()?;
    stream.insert(1..2)?;
    let directory = pool.daemons[daemon].0.home().join("optail-state").display().to_string();
    let without_kafka =
        optail()?.with(&["--uri", &REPLICA_SET.uri(), "--name", &stream.name, "--state-dir", &directory]);
    without_kafka.checkpoint(&["set", "now"])?.exits_with(0)?;
    pool.revive(daemon)?;
    stream.insert(2..3)?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 2)?), [0, 2]);

    BROKER.delete_topic(&stream.checkpoint_topic())?;
    stream.insert(3..4)?;
    pool.daemons[daemon].1.take().context("it runs")?.fails_with(
        1,
        "topic-deleted",
        &[&stream.checkpoint_topic()],
    )?;
    pool.revive(daemon)?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    // So young a topic may have been deleted with the checkpoint topic, and a snapshot of it may have begun.
    let mut changes = topic_events(&stream.topic())?;
    changes.retain(|event| event["snapshot"] != true);
    assert_eq!(distinct(ids(&changes)), [0, 2, 3]);
    Ok(())
}

#[test]
fn what_cannot_go_with_a_pool_is_named() -> Result<()> {
    let pooled = optail()?.with(&["--pool", "shards"]);
    pooled.spawn(&[])?.fails_with(2, "kafka-required", &["--kafka"])?;
    let pooled =
        pooled.with(&["--kafka", &BROKER.address(), "--uri", &REPLICA_SET.uri(), "--name", "misfit"]);
    for (flags, code, fact) in [
        (["--delivery", "at-least-once"], "settings-conflict", "--delivery"),
        (["--until", "now"], "settings-conflict", "--until"),
        (["--snapshot-markers", "true"], "settings-conflict", "--pool shards"),
        (["--kafka-option", "group.protocol=consumer"], "kafka-option-invalid", "group.protocol"),
    ] {
        pooled.spawn(&flags)?.fails_with(2, code, &[fact])?;
    }
    pooled.spawn(&["--kafka-option", "session.timeout.ms=500"])?.fails_with(
        1,
        "kafka-option-invalid",
        &["group.min.session.timeout.ms"],
    )?;
    pooled.drain()?.fails_with(1, "daemon-unreachable", &[]).map(drop)
}
