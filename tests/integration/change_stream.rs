//! Every form of write gives the events of the server's own change stream, on every supported version and through either
//! source.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::{Timestamp, doc};
use xtask::daemon::{parse_event, time_flag};
use xtask::oracle::{END_DATABASE, ServerTraits, change_stream, comparable, ensure_same};
use xtask::servers::{MONGODB_VERSIONS, ReplicaSet, ReplicaSetPlan};
use xtask::workload;

use crate::fixtures::{operations, optail, seed};

/// Returns the operation types that were compared.
fn compare(replica_set: &ReplicaSet, from: Timestamp, ddl: bool) -> Result<BTreeSet<String>> {
    let optail =
        optail()?.with(&["--uri", &replica_set.uri(), "--from", &time_flag(from), "--exclude", END_DATABASE]);
    let optail = optail.with(&["--json", "canonical"]).with(if ddl { &["--ddl"] } else { &[] });
    let through = |source| {
        let output = optail.on_another_host()?.catch_up(&["--source", source])?.output()?;
        // A change stream does not show the documents that a rename brings, and their time is that of the run.
        anyhow::Ok(Vec::from_iter(
            output.lines().filter(|it| !it.contains(r#""snapshot":true"#)).map(str::to_owned),
        ))
    };
    let (lines, of_change_stream) = (through("oplog")?, through("change-stream")?);
    let published = lines.iter().map(|line| parse_event(line)).collect::<Result<Vec<_>>>()?;
    let (series, server) = (replica_set.series()?, ServerTraits::of(replica_set, ddl)?);
    assert_eq!(lines.len(), of_change_stream.len());
    for ((line, event), other_line) in lines.iter().zip(&published).zip(&of_change_stream) {
        if series >= (6, 0) {
            assert_eq!(line, other_line);
        } else {
            // This server shows no `wallTime`, and does not tell a name with dots or digits from a path.
            let other = parse_event(other_line)?;
            assert_eq!(
                (&event["_id"], comparable(event, server)?),
                (&other["_id"], comparable(&other, server)?)
            );
        }
    }
    let options = if ddl {
        doc! { "showExpandedEvents": true }
    } else {
        doc! {}
    };
    ensure_same(&published, &change_stream(replica_set, from, options)?, server)
        .with_context(|| format!("with seed {} and ddl={ddl}", seed().unwrap_or_default()))?;
    assert!(published.is_sorted_by(|a, b| a["_id"].as_str() < b["_id"].as_str()), "ids must rise strictly");
    Ok(operations(&published).into_iter().map(str::to_owned).collect())
}

fn same_events_on(version: &'static str) -> Result<()> {
    let replica_set = ReplicaSetPlan { version, ..ReplicaSetPlan::of(1) }.start()?;
    let from = replica_set.mark()?;
    workload::run(&replica_set, seed()?, 1)?;

    let plain = compare(&replica_set, from, false)?;
    assert_eq!(
        Vec::from_iter(&plain),
        ["delete", "drop", "dropDatabase", "insert", "rename", "replace", "update"]
    );
    if replica_set.series()? >= (6, 0) {
        let with_ddl = compare(&replica_set, from, true)?;
        assert_eq!(
            Vec::from_iter(with_ddl.difference(&plain)),
            ["create", "createIndexes", "dropIndexes", "modify"]
        );
    }
    Ok(())
}

#[test]
fn same_events_on_5_0() -> Result<()> {
    same_events_on(MONGODB_VERSIONS[0])
}

#[test]
fn same_events_on_6_0() -> Result<()> {
    same_events_on(MONGODB_VERSIONS[1])
}

#[test]
fn same_events_on_7_0() -> Result<()> {
    same_events_on(MONGODB_VERSIONS[2])
}

#[test]
fn same_events_on_8_0() -> Result<()> {
    same_events_on(MONGODB_VERSIONS[3])
}

#[test]
fn same_events_on_8_3() -> Result<()> {
    same_events_on(MONGODB_VERSIONS[4])
}

#[test]
fn same_events_for_updates_logged_as_set_and_unset() -> Result<()> {
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[0], ..ReplicaSetPlan::of(1) }.start()?;
    replica_set.admin(doc! { "setParameter": 1, "internalQueryEnableLoggingV2OplogEntries": false })?;
    let from = replica_set.mark()?;
    workload::run(&replica_set, seed()?, 1)?;

    let classic = doc! { "count": "oplog.rs", "query": { "op": "u", "o.$v": 1 } };
    assert!(replica_set.command("local", classic)?.get_i32("n")? > 10);
    assert!(compare(&replica_set, from, false)?.contains("update"));
    Ok(())
}
