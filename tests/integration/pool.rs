//! `--pool standby`, and what both kinds of pool share.

use anyhow::{Context, Result};
use xtask::pool::{Pool, ROOT};
use xtask::records::{read_topic, wait_for_records};

use crate::fixtures::*;

fn standby(stream: &Stream) -> Pool {
    Pool::new(&stream.optail, &SET.uri(), "standby").impatient()
}

fn wait_for_more(stream: &Stream) -> Result<()> {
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
        assert!(pool.units(second)?.is_empty());
        pool.daemons[second].0.snapshot(&[&stream.name])?.exits_with(1)?.says(&["this daemon stands by"])?;

        pool.drain(first)?.says(&["released", "left the pool"])?;
        wait_for_more(&stream)?;
        let third = pool.add(&[])?;
        pool.kill(second)?;
        assert_eq!(pool.owner(ROOT)?, third);
        wait_for_more(&stream)?;

        let fourth = pool.add(&[])?;
        pool.run(third)?.freeze()?;
        pool.run(fourth)?.wait_until_streaming()?;
        pool.run(third)?.thaw()?;
        pool.run(third)?.wait_for_log("released")?;
        wait_for_more(&stream)?;
        let undisturbed = pool.drain(fourth)?.log()?;
        assert_eq!(undisturbed.matches("INFO streaming ").count(), 1, "it was never fenced: {undisturbed}");
        assert_eq!(pool.owner(ROOT)?, third, "the one that was frozen has joined again");
        wait_for_more(&stream)
    })?;
    pool.wait_until_past(SET.mark()?)?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..written));
    Ok(())
}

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
    alone.exits_with(1)?.says(&["a pool is running the stream"])?;
    stream.optail.check(&[])?.exits_with(1)?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(1)?.says(&["drain its daemons first"])?;
    wait_for_records(&BROKER, &stream.topic(), 3)?;

    pool.stop()?;
    stream.insert(3..4)?;
    stream.optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..4));
    Ok(())
}

#[test]
fn other_settings_are_refused_until_the_pool_has_been_drained() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let mut pool = standby(&stream);
    let first = pool.add(&[])?;
    pool.owner(ROOT)?;
    let rules = pool.daemons[first].0.home().join("rules.toml");
    std::fs::write(&rules, "[[rule]]\ncollection = '*'\ndrop = ['secret']")?;
    for (flags, difference) in [
        (["--json", "canonical"], r#"json is "canonical" here and "relaxed" there"#),
        (["--exclude", "a.b"], r#"exclude is "a.b" here and "" there"#),
        (["--topic", "{db}"], r#"topic is "{db}" here and "{name}.{db}.{coll}" there"#),
        (["--config", &rules.display().to_string()], "rule is "),
    ] {
        pool.outsider()?.spawn(&flags)?.exits_with(2)?.says(&[difference, "drain all its daemons"])?;
    }
    let finding = pool.outsider()?.check(&["--json", "canonical"])?.exits_with(2)?.output()?;
    assert!(finding.contains("settings differ from its pool's"), "{finding}");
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
    let created = format!("created topic {}-pool", stream.name);
    pool.run(daemon)?
        .wait_until("the topic to be made again", |run| Ok(run.log()?.matches(&created).count() > 1))?;
    stream.insert(0..1)?;
    wait_for_records(&BROKER, &stream.topic(), 1)?;

    pool.stop()?;
    stream.insert(1..2)?;
    let folder = pool.daemons[daemon].0.home().join("optail-state").display().to_string();
    let without_kafka =
        optail()?.with(&["--uri", &SET.uri(), "--name", &stream.name, "--state-dir", &folder]);
    without_kafka.checkpoint(&["set", "now"])?.exits_with(0)?;
    pool.revive(daemon)?;
    stream.insert(2..3)?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 2)?), [0, 2]);

    BROKER.delete_topic(&stream.checkpoint_topic())?;
    stream.insert(3..4)?;
    pool.daemons[daemon].1.take().context("it runs")?.exits_with(1)?.says(&["has been deleted"])?;
    pool.revive(daemon)?;
    pool.wait_until_past(SET.mark()?)?;
    assert_eq!(distinct(record_ids(&read_topic(&BROKER, &stream.topic())?)), [0, 2, 3]);
    Ok(())
}

#[test]
fn what_cannot_go_with_a_pool_is_named() -> Result<()> {
    let pooled = optail()?.with(&["--pool", "shards"]);
    pooled.spawn(&[])?.exits_with(2)?.says(&["without --kafka"])?;
    let pooled = pooled.with(&["--kafka", &BROKER.address(), "--uri", &SET.uri(), "--name", "misfit"]);
    for (flags, cause) in [
        (["--delivery", "at-least-once"], "cannot deliver at least once"),
        (["--until", "now"], "--until ends one daemon"),
        (["--snapshot-markers", "true"], "each shard is copied at its own pace"),
        (["--kafka-option", "group.protocol=consumer"], "cannot be changed in a pool"),
    ] {
        pooled.spawn(&flags)?.exits_with(2)?.says(&[cause])?;
    }
    pooled
        .spawn(&["--kafka-option", "session.timeout.ms=500"])?
        .exits_with(1)?
        .says(&["group.min.session.timeout.ms"])?;
    pooled.drain()?.exits_with(1)?.says(&["no daemon answers"]).map(drop)
}
