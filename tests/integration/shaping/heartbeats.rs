//! `--heartbeat`. The chaos run checks it under faults.

use bson::Timestamp;
use xtask::pool::{Pool, hold_back};
use xtask::servers::ClusterPlan;

use super::*;
use crate::rows::avro_values;

fn time_of(heartbeat: &Value) -> Option<Timestamp> {
    let number = |name: &str| heartbeat[name].as_u64()?.try_into().ok();
    Some(Timestamp { time: number("sec")?, increment: number("ord")? })
}

fn latest(topic: &str) -> Result<Option<Timestamp>> {
    Ok(topic_events(topic)?.iter().filter_map(time_of).max())
}

#[test]
fn on_stdout_it_follows_all_that_it_covers_and_goes_on_while_idle() -> Result<()> {
    for source in ["oplog", "change-stream"] {
        let stream = Stream::new()?;
        let mut run = stream.optail.start(&["--heartbeat", "1", "--source", source])?;
        stream.insert(0..50)?;
        let later = REPLICA_SET.mark()?;
        run.wait_until("three heartbeats after the writes", |run| {
            Ok(run.events()?.iter().filter(|it| time_of(it) >= Some(later)).count() >= 3)
        })?;
        let mut covered = None;
        for event in run.stop()?.events()? {
            let time = serde_json::from_value::<ChangeEvent>(event.clone())?.change().cluster_time;
            let is_heartbeat = event["operationType"] == "heartbeat";
            assert!(if is_heartbeat { covered <= Some(time) } else { covered < Some(time) }, "{event}");
            covered = covered.max(time_of(&event));
        }
    }
    Ok(())
}

#[test]
fn there_is_none_until_the_first_snapshot_is_whole() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert(0..30)?;
    let mut run = stream.optail.start(&["--heartbeat", "1", "--snapshot-rate", "10"])?;
    let events = run.wait_for_events(31)?;
    assert_eq!(operations(&events[..31]), [&["insert"; 30][..], &["heartbeat"]].concat());
    run.stop().map(drop)
}

#[test]
fn debeziums_format_has_debeziums_topic_also_in_avro() -> Result<()> {
    let stream = Stream::new()?.with(&["--format", "debezium", "--heartbeat", "1"]).in_avro();
    let (topic, time) = (format!("__debezium-heartbeat.{}", stream.name), REPLICA_SET.mark()?);
    let mut run = stream.optail.start(&["--delivery", "exactly-once"])?;
    run.wait_until("a heartbeat", |_| {
        Ok(avro_values(&topic)?.iter().any(|it| time_of(it) >= Some(time) && it["ts_ms"].is_u64()))
    })?;
    run.stop().map(drop)
}

#[test]
fn in_a_pool_it_waits_for_the_slowest_shard() -> Result<()> {
    let cluster = ClusterPlan::of(2).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.to(&BROKER).with(&["--heartbeat", "1"]);
    cluster.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 100 }])?;
    let (mut pool, topic) =
        (Pool::new(&stream.optail, &cluster.uri(), "shards"), format!("{}.heartbeat", stream.name));
    pool.add(&[])?;
    pool.add(&[])?;
    pool.wait_for_spread(&[1, 1])?;
    // At the barrier of the chunk's migration, the other shard's task would wait for the one that is held back.
    pool.wait_until_past(cluster.mark()?)?;

    hold_back(&cluster.shards[0], true)?;
    pool.wait_for("the shard's task to fail", |pool| {
        Ok(pool.logs().contains("WARN shard{name=\"s0\"}").then_some(()))
    })?;
    stream.insert(0..1)?;
    let held_back = cluster.mark()?;
    stream.insert(100..101)?;
    wait_for_records(&BROKER, &stream.topic(), 1)?;
    wait_for_records(&BROKER, &topic, read_topic(&BROKER, &topic)?.len() + 3)?;
    assert!(latest(&topic)? < Some(held_back));

    hold_back(&cluster.shards[0], false)?;
    pool.wait_for("a later heartbeat", |_| Ok((latest(&topic)? >= Some(held_back)).then_some(())))?;
    assert_eq!(distinct(ids(&topic_events(&stream.topic())?)), [0, 100]);
    pool.stop()
}
