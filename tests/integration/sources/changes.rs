//! A stream changes its source at a restart, with no gap and no repeat.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::doc;
use xtask::oracle::{ServerTraits, change_stream, ensure_same_per_document};
use xtask::workload::{Transaction, Writers, sharded};

use super::*;

#[test]
fn on_a_replica_set_the_output_is_that_of_one_source() -> Result<()> {
    let (stream, mut output) = (Stream::new()?, String::new());
    for (round, source) in (0..).zip([OPLOG, CHANGE_STREAM].repeat(3)) {
        let mut run = stream.optail.start(&source)?;
        under_writes_from(&stream, round * 10_000, || {
            run.wait_for_events(20).and_then(|_| {
                output += &run.stop()?.output()?;
                Ok(())
            })
        })?;
    }
    output += &stream.optail.catch_up(&[])?.reports("source-chosen", &["is the oplog"])?.output()?;
    assert_eq!(output, stream.optail.on_another_host()?.catch_up(&OPLOG)?.output()?);
    Ok(())
}

fn under_writes_from(stream: &Stream, mut id: i64, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let write = || {
        id += 5;
        stream.insert(id - 5..id)
    };
    while_repeating(write, meanwhile)
}

#[test]
fn either_source_goes_on_within_a_transaction_that_the_other_began() -> Result<()> {
    let stream = Stream::new()?;
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    transaction
        .insert(&REPLICA_SET.collection(&format!("{}x", stream.name), "unwatched"), [doc! {}, doc! {}])?;
    transaction.insert(&stream.items, (0..6).map(|id| doc! { "_id": id }))?;
    transaction.commit()?;
    for (first, second) in [(OPLOG, CHANGE_STREAM), (CHANGE_STREAM, OPLOG)] {
        let events = stream.optail.on_another_host()?.catch_up(&first)?.events()?;
        let optail = stream.optail.on_another_host()?.with(&second);
        optail.checkpoint(&["set", events[2]["_id"].as_str().context("no id")?])?.exits_with(0)?;
        assert_eq!((events.len(), optail.catch_up(&[])?.events()?), (6, events[3..].to_vec()));
    }
    Ok(())
}

#[test]
fn on_a_cluster_ids_ascend_and_a_moved_document_is_deleted_before_it_is_inserted() -> Result<()> {
    let stream = Stream::of_accounts(&CLUSTER, doc! { "k": 1 }, 100)?.with(&["--json", "canonical"]);
    let (from, mut published) = (CLUSTER.mark()?, Vec::new());
    let writers = Writers::start(&stream.items, &sharded::WRITES, seed()?);
    for source in [OPLOG, CHANGE_STREAM].repeat(3) {
        let mut run = stream.optail.start(&source)?;
        run.wait_for_events(100)?;
        published.extend(
            run.stop()?.never_reported("source-changed")?.never_reported("start-in-future")?.events()?,
        );
    }
    drop(writers);
    published.extend(stream.optail.catch_up(&[])?.events()?);

    let mut expected = change_stream(&CLUSTER, from, doc! {})?;
    expected.retain(|event| event["ns"]["db"] == stream.name);
    let comparison =
        ensure_same_per_document(&published, &expected, ServerTraits::of(&CLUSTER, false)?, true)?;
    assert!(comparison.moved > 5, "{comparison:?}");
    assert_ids_ascend(&published);
    Ok(())
}

#[test]
fn on_a_cluster_a_cluster_time_is_finished_by_the_source_that_began_it() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 100 }])?;
    let mut transaction = Transaction::start(&CLUSTER.client)?;
    transaction.insert(&stream.items, (0..6).map(|id| doc! { "_id": id }))?;
    transaction.commit()?;
    stream.insert(100..102)?;
    for (first, second) in [(OPLOG, CHANGE_STREAM), (CHANGE_STREAM, OPLOG)] {
        let mut events = stream.optail.on_another_host()?.catch_up(&first)?.events()?;
        events.truncate(3);
        let optail = stream.optail.on_another_host()?.with(&second);
        optail.checkpoint(&["set", events[2]["_id"].as_str().context("no id")?])?.exits_with(0)?;
        events.extend(optail.catch_up(&[])?.events()?);
        assert_eq!(ids(&events), [0, 1, 2, 3, 4, 5, 100, 101], "{first:?}");
        assert_ids_ascend(&events);
    }
    Ok(())
}

#[test]
fn a_snapshot_through_mongos_goes_on_when_the_stream_returns_to_the_oplog() -> Result<()> {
    let stream = Stream::of_accounts(&CLUSTER, doc! { "k": 1 }, 3000)?.with_snapshot();
    let mut run = stream.optail.start(&[&CHANGE_STREAM[..], &["--snapshot-rate", "200"]].concat())?;
    run.wait_for_events(100)?;
    let begun = run.stop()?.events()?;
    let rest = stream.optail.catch_up(&OPLOG)?.never_reported("snapshot-restarted")?.events()?;
    assert!(!rest.is_empty() && rest.iter().all(|event| event["documentKey"].get("k").is_some()));
    let keys = BTreeSet::from_iter(begun.iter().chain(&rest).map(|event| event["documentKey"].to_string()));
    assert_eq!((begun.len() + rest.len(), keys.len()), (3000, 3000));
    Ok(())
}

#[test]
fn on_a_cluster_what_a_crash_repeats_keeps_its_ids_though_the_source_changes() -> Result<()> {
    for (first, second) in [(OPLOG, CHANGE_STREAM), (CHANGE_STREAM, OPLOG)] {
        let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
        stream.insert(0..1)?;
        stream.optail.catch_up(&first)?;
        // Another daemon stands for the run whose checkpoints the crash has lost.
        stream.insert(1..4)?;
        let before_the_crash = stream.optail.on_another_host()?.catch_up(&first)?.events()?;

        let mut run = stream.optail.start(&second)?;
        assert_eq!(run.wait_for_events(3)?, before_the_crash[1..]);
        run.wait_until("the new source", |run| Ok(run.count("stream-started", &[])? == 2))?;
        stream.insert(4..5)?;
        let is_through_mongos = run.wait_for_events(4)?[3]["_id"].to_string().contains("-fffffffe-");
        assert_eq!(is_through_mongos, second == CHANGE_STREAM);
    }
    Ok(())
}
