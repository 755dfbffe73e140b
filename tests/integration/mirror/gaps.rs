//! What was deleted or dropped while the oplog rolled over.

use anyhow::Result;
use xtask::Wait;

use super::*;
use crate::short_oplog::{roll_over, short_oplog};

#[test]
fn a_gap_leaves_nothing_stale_in_a_topic_and_stdout_says_what_is_gone() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?.with(&["--on-history-lost", "snapshot"]);
    let (dropped, optail) = (replica_set.collection(&stream.name, "dropped"), &stream.optail);
    let to_kafka =
        optail.on_another_host()?.with(&["--kafka", &BROKER.address()]).with(&DOCUMENTS).with(&COMPACTED);
    let (events, debezium) = (optail.on_another_host()?, optail.on_another_host()?.with(&DEBEZIUM));
    fill(&stream.items, 0..5, 1)?;
    fill(&dropped, 0..5, 1)?;
    [&to_kafka, &events, &debezium].iter().try_for_each(|it| it.catch_up(&[]).map(drop))?;

    stream.items.delete_many(doc! { "_id": { "$gte": 2 } }).wait()?;
    dropped.drop().wait()?;
    roll_over(&replica_set, &replica_set.members[0])?;

    to_kafka.catch_up(&[])?;
    assert_eq!(live_ids(&stream.topic())?, [0, 1]);
    assert_eq!(live_ids(&format!("{}.{}", stream.name, dropped.namespace()))?, [0; 0]);

    let printed = events.catch_up(&[])?.events()?;
    assert_eq!(operations(&printed), ["snapshotBegin", "insert", "insert", "snapshotEnd", "drop"]);
    assert_eq!(printed[4]["ns"]["coll"], "dropped");

    let shown = |line: &Value| {
        let value = line.get("payload").unwrap_or(line);
        let kind = value["message"]["prefix"].as_str().or(value["op"].as_str());
        format!("{} {}", kind.unwrap_or_default(), value["source"]["collection"].as_str().unwrap_or_default())
    };
    let printed = Vec::from_iter(debezium.catch_up(&[])?.events()?.iter().map(shown));
    assert_eq!(printed, ["snapshotBegin items", "r items", "r items", "snapshotEnd items", "t dropped"]);
    stream.items.drop().wait()?;
    assert_eq!(Vec::from_iter(debezium.catch_up(&[])?.events()?.iter().map(shown)), ["t items"]);
    Ok(())
}
