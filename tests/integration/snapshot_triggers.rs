//! What starts a snapshot, and what does not.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;

use anyhow::Result;
use bson::doc;
use serde_json::Value;
use xtask::Wait;
use xtask::daemon::time_flag;
use xtask::records::read_topic;

use crate::fixtures::*;

fn fill(stream: &Stream, collection: &str, count: i64) -> Result<()> {
    Ok(REPLICA_SET
        .collection(&stream.name, collection)
        .insert_many((0..count).map(|id| doc! { "_id": id }))
        .wait()
        .map(drop)?)
}

fn rename(stream: &Stream, from: &str, to: &str) -> Result<()> {
    let [from, to] = [from, to].map(|name| format!("{}.{name}", stream.name));
    REPLICA_SET.admin(doc! { "renameCollection": from, "to": to, "dropTarget": true }).map(drop)
}

/// For each collection, how many snapshot events there are.
fn tally(events: &[Value]) -> Vec<(String, usize)> {
    let mut counts = BTreeMap::new();
    for snapshot_event in snapshot_events(events) {
        *counts.entry(snapshot_event["ns"]["coll"].as_str().unwrap().to_owned()).or_default() += 1;
    }
    counts.into_iter().collect()
}

fn counts<const N: usize>(counts: [(&str, usize); N]) -> [(String, usize); N] {
    counts.map(|(name, count)| (name.to_owned(), count))
}

#[test]
fn a_finished_snapshot_never_runs_again_unless_the_checkpoint_is_set_so() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    (0..12).try_for_each(|n| fill(&stream, &format!("c{n}"), 10))?;
    assert_eq!(
        snapshot_events(&stream.optail.catch_up(&[])?.reports("snapshot-complete", &[])?.events()?).len(),
        120
    );
    for _ in 0..2 {
        assert_eq!(stream.optail.catch_up(&[])?.output()?, "");
    }
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    assert_eq!(stream.optail.catch_up(&[])?.output()?, "");
    stream.optail.checkpoint(&["set", "snapshot"])?.exits_with(0)?;
    assert_eq!(snapshot_events(&stream.optail.catch_up(&[])?.events()?).len(), 120);
    Ok(())
}

#[test]
fn what_comes_to_be_watched_is_snapshotted_if_the_stream_began_with_a_snapshot() -> Result<()> {
    let stream = Stream::new()?;
    fill(&stream, "first", 2)?;
    fill(&stream, "second", 3)?;
    let [first, second, result] = ["first", "second", "result"].map(|name| format!("{}.{name}", stream.name));
    let (narrow, wide) =
        (["--include", &first], ["--include", &first, "--include", &second, "--include", &result]);
    let plain = stream.optail.on_another_host()?.with(&["--from", "now"]);
    let snapshotting = stream.optail.clone().with(&["--from", "snapshot"]);
    plain.catch_up(&narrow)?;
    assert_eq!(tally(&snapshotting.catch_up(&narrow)?.events()?), counts([("first", 2)]));
    assert_eq!(tally(&snapshotting.catch_up(&wide)?.events()?), counts([("second", 3)]));

    fill(&stream, "unwatched", 3)?;
    rename(&stream, "unwatched", "result")?;
    let events = snapshotting.catch_up(&wide)?.events()?;
    assert_eq!((operations(&events)[0], tally(&events)), ("rename", counts([("result", 3)]).to_vec()));
    assert_eq!(tally(&plain.catch_up(&wide)?.events()?), counts([("result", 3)]));
    Ok(())
}

#[test]
fn a_collection_may_be_dropped_renamed_or_created_during_the_snapshot() -> Result<()> {
    for scan in ["natural", "ranges"] {
        let stream =
            Stream::new()?.with_snapshot().with(&["--snapshot-scan", scan, "--snapshot-parallelism", "3"]);
        for name in ["a dropped", "b renamed", "c replaced", "d waiting", "e dropped early", "f replacement"]
        {
            fill(&stream, name, if name.starts_with('f') { 7 } else { 2000 })?;
        }
        let mut run = stream.optail.spawn(&["--snapshot-rate", "60"])?;
        run.wait_until("three snapshots", |run| Ok(tally(&run.events()?).len() == 3))?;
        REPLICA_SET.collection(&stream.name, "e dropped early").drop().wait()?;
        rename(&stream, "d waiting", "a moved early")?;
        rename(&stream, "f replacement", "c replaced")?;
        rename(&stream, "b renamed", "b moved")?;
        REPLICA_SET.collection(&stream.name, "a dropped").drop().wait()?;
        fill(&stream, "a dropped", 5)?;
        fill(&stream, "new", 4)?;
        run.wait_until("the new collection", |run| Ok(run.output()?.contains(r#""coll":"new""#)))?;
        let mut events = run.stop()?.events()?;
        events.extend(stream.optail.catch_up(&[])?.events()?);

        let mut held = BTreeMap::<&str, Vec<i64>>::new();
        for event in &events {
            let [name, to] = ["ns", "to"].map(|field| event[field]["coll"].as_str().unwrap_or_default());
            match event["documentKey"]["_id"].as_i64() {
                Some(id) => held.entry(name).or_default().push(id),
                None => held.retain(|&other, _| other != name && other != to),
            }
        }
        let expected =
            [("a dropped", 5), ("a moved early", 2000), ("b moved", 2000), ("c replaced", 7), ("new", 4)];
        assert_eq!(Vec::from_iter(held.into_iter().map(|(name, ids)| (name, distinct(ids).len()))), expected);
    }
    Ok(())
}

#[test]
fn a_request_is_durable_once_it_is_confirmed() -> Result<()> {
    let stream = Stream::new()?;
    fill(&stream, "wanted", 1000)?;
    fill(&stream, "other", 10)?;
    let wanted = format!("{}.want*", stream.name);
    let optail = stream.optail.with(&["--from", "now"]);
    optail.snapshot(&[&wanted])?.fails_with(1, "daemon-unreachable", &[])?;

    let mut run = optail.start(&["--snapshot-rate", "1"])?;
    let socket = optail.home().join("optail-state/control.sock").metadata()?;
    assert_eq!(socket.permissions().mode() & 0o777, 0o600);
    optail.snapshot(&[&wanted])?.exits_with(0)?.reports("snapshot-requested", &["collections: 1"])?;
    let mut events = run.kill()?.events()?;

    run = optail.start(&["--snapshot-rate", "1"])?;
    run.wait_until("progress", |_| {
        Ok(shown_checkpoint(&optail)?["snapshot"]["copying"][0]["expected"] == 1000)
    })?;
    events.extend(run.stop()?.events()?);
    events.extend(optail.catch_up(&[])?.events()?);
    assert!(events.iter().all(|event| event["ns"]["coll"] == "wanted"));
    assert_eq!(distinct(ids(&events)), numbers(0..1000));
    assert!(shown_checkpoint(&optail)?.get("snapshot").is_none());
    Ok(())
}

#[test]
fn a_request_that_cannot_be_met_is_refused_and_does_no_harm() -> Result<()> {
    let stream = Stream::new()?.with_settings("[[rule]]\ncollection = 'DB.log'\noperations = ['delete']")?;
    for name in ["items", "log", "unwatched"] {
        fill(&stream, name, 1)?;
    }
    REPLICA_SET.command(&stream.name, doc! { "create": "view", "viewOn": "items", "pipeline": [] })?;
    let full = |name: &str| format!("{}.{name}", stream.name);
    let mut run = stream.optail.start(&["--from", "now", "--exclude", &full("unwatched")])?;
    for (name, reason) in
        [("Items", "matches no"), ("unwatched", "matches no"), ("view", "a view"), ("log", "rule")]
    {
        stream.optail.snapshot(&[&full("items"), &full(name)])?.fails_with(
            2,
            "pattern-unmatched",
            &[&full(name), reason],
        )?;
    }
    stream.insert(1..2)?;
    assert_eq!(ids(&run.wait_for_events(1)?), [1]);
    run.stop()?.never_reported("snapshot-requested")?;
    Ok(())
}

#[test]
fn a_snapshot_is_given_up_when_its_collection_is_excluded() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert(0..1000)?;
    let mut run = stream.optail.spawn(&["--snapshot-rate", "10"])?;
    let snapshot_event = run.wait_for_events(1)?.remove(0);
    run.stop()?;
    let run = stream.optail.catch_up(&["--exclude", "*.items"])?.reports("snapshot-abandoned", &[])?;
    assert_eq!(run.output()?, "");
    assert_eq!(distinct(ids(&stream.optail.catch_up(&[])?.events()?)), numbers(0..1000));

    stream.optail.checkpoint(&["set", snapshot_event["_id"].as_str().unwrap()])?.fails_with(
        2,
        "arguments-invalid",
        &["snapshot", "_id"],
    )?;
    stream.optail.replay(&[])?.fails_with(2, "replay-unsupported", &["snapshot"]).map(drop)
}

#[test]
fn a_drop_ends_a_snapshot_only_once_the_events_before_it_are_delivered() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with_snapshot().with(&["--delivery", "exactly-once"]);
    let stream = stream.with(&["--topic-option", "max.message.bytes=1048588"]);
    fill(&stream, "items", 2000)?;
    let mut run = stream.optail.spawn(&["--snapshot-rate", "20"])?;
    run.wait_until("a first snapshot event", |_| Ok(!read_topic(&BROKER, &stream.topic())?.is_empty()))?;
    run.stop()?;
    let documents = [doc! {}, doc! { "too large": "x".repeat(1_100_000) }, doc! {}];
    REPLICA_SET.collection(&stream.name, "others").insert_many(documents).wait()?;
    let before_the_drop = time_flag(REPLICA_SET.mark()?);
    stream.items.drop().wait()?;

    let refused =
        stream.optail.spawn(&["--until", &before_the_drop])?.fails_with(1, "record-too-large", &[])?;
    refused.never_reported("snapshot-complete")?;
    let flags = ["--until", &before_the_drop, "--dead-letter-topic", &format!("{}-dead", stream.name)];
    stream.optail.spawn(&flags)?.exits_with(0)?;
    let last = read_topic(&BROKER, &stream.topic())?.pop().unwrap();
    assert_eq!(last.event()?["operationType"], "drop");
    Ok(())
}
