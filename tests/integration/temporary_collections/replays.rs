//! A replay takes the documents of a command's target from its dump.

use anyhow::Result;
use bson::{Document, RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use xtask::Wait;
use xtask::daemon::{Run, time_flag};
use xtask::servers::{MongoClient, ReplicaSetPlan};

use super::{HIDE_PINS, PIN, elsewhere, held, stored};
use crate::fixtures::*;
use crate::replay::{as_bson, entry, replay};

const TEMPORARY: &str = "tmp.agg_out.b38eb4b6-a2da-4333-99eb-50c1d2e3f4a5";

/// With the stream's filter and rules.
pub fn replay_oplog(server: &MongoClient, stream: &Stream, flags: &[&str]) -> Result<Run> {
    let oplog = server.collection("local", "oplog.rs").clone_with_type::<RawDocumentBuf>();
    let entries: Vec<_> = oplog.find(doc! {}).wait()?.try_collect().wait()?;
    let dump = Vec::from_iter(entries.iter().map(|entry| entry.as_bytes())).concat();
    std::fs::write(stream.optail.home().join("dump"), dump)?;
    stream.optail.replay(&[&["dump"], flags].concat())?.exits_with(0)
}

/// One document goes through `temporary` into `club.members`, which then gets two more.
fn entries_of_out(temporary: &str) -> Vec<Document> {
    let name = format!("club.{temporary}");
    let entries = [
        doc! { "op": "c", "ns": "club.$cmd", "o": { "create": temporary, "temp": true } },
        doc! { "op": "i", "ns": &name, "o": { "_id": 1, "pin": PIN } },
        doc! { "op": "c", "ns": "club.$cmd", "o": { "renameCollection": &name, "to": "club.members" } },
        doc! { "op": "i", "ns": "club.members", "o": { "_id": 2 } },
        doc! { "op": "i", "ns": "club.members", "o": { "_id": 3 } },
    ];
    (1..).zip(entries).map(|(increment, fields)| entry(increment, fields)).collect()
}

#[test]
fn a_large_output_and_an_overflowing_capped_one_arrive_whole_on_stdout_and_in_kafka() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?.with_settings(HIDE_PINS)?.with(&["--json", "canonical"]);
    let documents = || (0..3000).map(|id| doc! { "_id": id, "pin": PIN, "text": "x".repeat(1500) });
    replica_set.load(&replica_set.collection(&elsewhere(&stream), "source"), documents())?;
    replica_set.load(&replica_set.collection(&stream.name, "target_capped"), documents().take(6))?;
    let from = time_flag(replica_set.mark()?);
    super::aggregate_out(&replica_set, &stream, "target_out")?;
    replica_set.command(&stream.name, doc! { "convertToCapped": "target_capped", "size": 4096 })?;
    replica_set.mark()?;

    let expected = stored(&replica_set, &stream, &["target_out", "target_capped"])?;
    assert_eq!(expected["target_capped"].len(), 2);
    assert!(held(&replay_oplog(&replica_set, &stream, &["--from", &from])?.events()?)? == expected);
    replay_oplog(&replica_set, &stream, &["--from", &from, "--kafka", &BROKER.address()])?;
    let topic = stream.topic().replace("items", "target_out");
    assert!(topic_events(&topic)?.iter().all(|event| !event.to_string().contains(PIN)));
    assert_eq!(snapshot_events(&topic_events(&topic)?).len(), 3000);
    Ok(())
}

#[test]
fn the_snapshot_events_follow_the_rename_also_if_the_command_began_before_the_range() -> Result<()> {
    let dump = as_bson(&entries_of_out(TEMPORARY));
    for from in ["1400000000:1", "1400000000:3"] {
        let events = replay(&dump, &["--from", from, "--until", "1400000000:4"])?.exits_with(0)?.events()?;
        assert_eq!(operations(&events), ["rename", "insert", "insert"]);
        assert_eq!(ids(&events[1..]), [1, 2]);
        assert!(events[1..].iter().all(|event| event["ns"]["coll"] == "members"));
    }
    assert_eq!(ids(&replay(&dump, &["--from", "1400000000:4"])?.exits_with(0)?.events()?), [2, 3]);
    let marked = replay(&dump, &["--snapshot-markers=true"])?.exits_with(0)?.events()?;
    assert_eq!(operations(&marked), ["rename", "snapshotBegin", "insert", "snapshotEnd", "insert", "insert"]);
    Ok(())
}

#[test]
fn a_command_that_began_before_the_dump_is_lost_history() -> Result<()> {
    let dump = as_bson(&entries_of_out(TEMPORARY)[1..]);
    let stopped = replay(&dump, &[])?.exits_with(3)?;
    assert_eq!(stopped.reports("history-lost", &[r#""club.members""#, "dump", "earlier"])?.output()?, "");
    let skipped = replay(&dump, &["--on-history-lost", "skip", "--until", "1400000000:4"])?.exits_with(0)?;
    assert_eq!(operations(&skipped.events()?), ["rename", "insert"]);
    assert_eq!(replay(&dump, &["--exclude", "club.members"])?.exits_with(0)?.output()?, "");
    Ok(())
}

#[test]
fn numbered_names_are_temporary_only_in_the_dump_of_a_server_before_4_4() -> Result<()> {
    let written_to = |name: &str, is_old: bool| -> Result<_> {
        let mut entries = entries_of_out(name);
        entries.iter_mut().filter(|_| is_old).for_each(|entry| drop(entry.insert("h", 0_i64)));
        let events = replay(&as_bson(&entries), &[])?.exits_with(0)?.events()?;
        let first = events.iter().find(|event| event["operationType"] == "insert");
        Ok(first.map(|event| event["ns"]["coll"].clone()).unwrap_or_default())
    };
    for name in ["tmp.agg_out.2", "tmp.mr.source_0", "tmp.mrs.source_1400000000_3"] {
        assert_eq!(written_to(name, true)?, "members");
        assert_eq!(written_to(name, false)?, name);
    }
    for name in ["tmp.agg_out.mine", "tmp.agg_out.v2", "tmp.mr.totals", "tmp.mr.totals_"] {
        assert_eq!(written_to(name, true)?, name);
    }
    Ok(())
}
