//! Every form of write gives the events of the server's own change stream, on every supported version.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::{Timestamp, doc};
use xtask::daemon::time_flag;
use xtask::oracle::{END_DATABASE, ServerTraits, change_stream, ensure_same};
use xtask::servers::{MONGODB_VERSIONS, ReplicaSet, ReplicaSetPlan};
use xtask::workload;

use crate::fixtures::{operations, optail, seed};

/// Returns the operation types that were compared.
fn compare(replica_set: &ReplicaSet, from: Timestamp, ddl: bool) -> Result<BTreeSet<String>> {
    let optail =
        optail()?.with(&["--uri", &replica_set.uri(), "--from", &time_flag(from), "--exclude", END_DATABASE]);
    let mut published =
        optail.with(&["--json", "canonical"]).catch_up(if ddl { &["--ddl"] } else { &[] })?.events()?;
    // A change stream does not show the documents that a rename brings.
    published.retain(|event| event["snapshot"] != true);
    let options = if ddl {
        doc! { "showExpandedEvents": true }
    } else {
        doc! {}
    };
    ensure_same(&published, &change_stream(replica_set, from, options)?, ServerTraits::of(replica_set, ddl)?)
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
