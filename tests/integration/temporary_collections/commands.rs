//! Each command that works through a temporary collection, on each version.

use anyhow::Result;
use bson::{Bson, doc};
use serde_json::Value;
use xtask::daemon::time_flag;
use xtask::oracle::{ServerTraits, change_stream, ensure_same};
use xtask::servers::{MONGODB_VERSIONS, MongoClient, ReplicaSetPlan};

use super::replays::replay_oplog;
use super::{HIDE_PINS, PIN, aggregate_out, elsewhere, fill, held, stored};
use crate::fixtures::*;

const TARGETS: [&str; 5] = ["target_out", "target_reduced", "target_moved", "target_capped", "target_cloned"];

/// Users may have collections of these names.
const LOOKALIKES: [&str; 4] =
    ["tmp.agg_out.mine", "tmp.mr.totals", "tmp_2026.renameCollection", "tmpAb3dE.convertToCapped"];

/// Writes the [`TARGETS`], and some collections that give no events.
fn run_commands(server: &MongoClient, stream: &Stream) -> Result<()> {
    let (database, elsewhere) = (&stream.name, elsewhere(stream));
    aggregate_out(server, stream, "target_out")?;
    aggregate_out(server, stream, "excluded")?;
    server.command(
        &elsewhere,
        doc! {
            "mapReduce": "source",
            "map": Bson::JavaScriptCode("function() { emit('total', 1) }".to_owned()),
            "reduce": Bson::JavaScriptCode("function(key, counts) { return Array.sum(counts) }".to_owned()),
            "out": { "replace": "target_reduced", "db": database },
        },
    )?;
    server.command(database, doc! { "convertToCapped": "target_capped", "size": 1 << 20 })?;
    server.command(
        database,
        doc! { "cloneCollectionAsCapped": "excluded", "toCollection": "target_cloned", "size": 1 << 20 },
    )?;
    if server.series()? >= (7, 0) {
        let out = doc! { "db": database, "coll": "measurements", "timeseries": { "timeField": "at" } };
        server.command(
            &elsewhere,
            doc! { "aggregate": "source", "pipeline": [{ "$out": out }], "cursor": {} },
        )?;
        server.command(database, doc! { "create": "enxcol_.encrypted.esc" })?;
        server.command(database, doc! { "create": "enxcol_.encrypted.ecoc" })?;
        server.command(database, doc! { "create": "encrypted", "encryptedFields": { "fields": [] } })?;
        server.command(
            database,
            doc! { "compactStructuredEncryptionData": "encrypted", "compactionTokens": {} },
        )?;
    }
    let [from, to] = [format!("{elsewhere}.source"), format!("{database}.target_moved")];
    server.admin(doc! { "renameCollection": from, "to": to })?;
    server.mark().map(drop)
}

fn is_in_a_temporary_collection(event: &Value) -> bool {
    let name = event["ns"]["coll"].as_str().unwrap_or_default();
    (name.starts_with("tmp") || name.ends_with(".compact")) && !LOOKALIKES.contains(&name)
}

fn hidden_on(version: &'static str) -> Result<()> {
    let replica_set = ReplicaSetPlan { version, ..ReplicaSetPlan::of(1) }.start()?;
    let stream = Stream::on(&replica_set)?.with_settings(HIDE_PINS)?;
    let stream = stream.with(&["--exclude", "*.excluded", "--json", "canonical"]);
    fill(&replica_set, &elsewhere(&stream), "source")?;
    fill(&replica_set, &stream.name, "target_capped")?;
    let from = replica_set.mark()?;
    for name in LOOKALIKES {
        replica_set.load(&replica_set.collection(&stream.name, name), [doc! { "_id": 1 }])?;
    }
    run_commands(&replica_set, &stream)?;
    let expected = stored(&replica_set, &stream, &[&TARGETS[..], &LOOKALIKES].concat())?;

    let ddl = replica_set.series()? >= (6, 0);
    let flags = ["--from", &time_flag(from), &format!("--ddl={ddl}")];
    let run = stream.optail.catch_up(&flags)?;
    assert!(!run.output()?.contains(PIN), "{}", run.output()?);
    assert_eq!(held(&run.events()?)?, expected);

    // Apart from the snapshot, the events equal the change stream's. Of a temporary collection's, only the rename is
    // kept.
    let changes = Vec::from_iter(run.events()?.into_iter().filter(|event| event["snapshot"] != true));
    let options = bson::Document::from_iter(ddl.then(|| ("showExpandedEvents".to_owned(), true.into())));
    let mut of_the_server = change_stream(&replica_set, from, options)?;
    of_the_server.retain(|event| {
        let is_watched =
            |field: &str| event[field]["db"] == *stream.name && event[field]["coll"] != "excluded";
        is_watched("to") || (is_watched("ns") && !is_in_a_temporary_collection(event))
    });
    ensure_same(&changes, &of_the_server, ServerTraits::of(&replica_set, ddl)?)?;

    let replayed = replay_oplog(&replica_set, &stream, &["--from", &time_flag(from)])?;
    assert!(!replayed.output()?.contains(PIN), "{}", replayed.output()?);
    assert_eq!(held(&replayed.events()?)?, expected);

    // This is what a snapshot finds while a `$out` is under way, or after one has failed.
    fill(&replica_set, &stream.name, "tmp.agg_out.b38eb4b6-a2da-4333-99eb-50c1d2e3f4a5")?;
    let snapshotted = stream.optail.on_another_host()?.catch_up(&["--from", "snapshot"])?.events()?;
    assert_eq!(held(&snapshotted)?, expected);
    Ok(())
}

#[test]
fn hidden_on_5_0() -> Result<()> {
    hidden_on(MONGODB_VERSIONS[0])
}

#[test]
fn hidden_on_6_0() -> Result<()> {
    hidden_on(MONGODB_VERSIONS[1])
}

#[test]
fn hidden_on_7_0() -> Result<()> {
    hidden_on(MONGODB_VERSIONS[2])
}

#[test]
fn hidden_on_8_0() -> Result<()> {
    hidden_on(MONGODB_VERSIONS[3])
}

#[test]
fn hidden_on_8_3() -> Result<()> {
    hidden_on(MONGODB_VERSIONS[4])
}
