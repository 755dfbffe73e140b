//! `optail status`, and logs as JSON.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use anyhow::Result;
use bson::doc;
use serde_json::{Value, json};
use xtask::daemon::{Optail, Run};
use xtask::process::run_tool;
use xtask::servers::ReplicaSetPlan;
use xtask::workload::Transaction;
use xtask::{Wait, wait_for};

use crate::fixtures::*;
use crate::http::Http;
use crate::short_oplog::{roll_over, short_oplog};

/// The first status from `--watch` for which `holds` is true.
fn watch_for(optail: &Optail, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
    let mut watch = optail.status(&["--json", "--watch"])?;
    watch.wait_until(what, |watch| Ok(watch.events()?.iter().any(&holds)))?;
    Ok(watch.stop()?.events()?.into_iter().find(holds).expect("it has been seen"))
}

fn each<'a>(status: &'a Value, list: &str, field: &str) -> Vec<&'a Value> {
    status[list].as_array().into_iter().flatten().map(|entry| &entry[field]).collect()
}

fn log_lines(run: &Run) -> Result<Vec<Value>> {
    run.log()?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

#[test]
fn it_asks_a_running_daemon_and_otherwise_looks_for_itself_and_changes_nothing() -> Result<()> {
    let stream = Stream::new()?;
    let state_dir = stream.optail.home().join("optail-state");
    assert_eq!((status(&stream.optail)?["position"].take(), state_dir.exists()), (Value::Null, false));

    stream.insert(0..3)?;
    let run = stream.optail.start(&[])?;
    let live = watch_for(&stream.optail, "3 events", |it| {
        it["daemon"]["totals"]["events"] == 3 && it["lagSeconds"] == 0
    })?;
    assert!(
        live["ready"] == true && live["daemon"]["rates"]["eventsPerSecond"].as_f64() > Some(0.0),
        "{live}"
    );
    assert_eq!(live["shards"][0]["owner"], live["daemon"]["name"]);
    let mut bare = Command::new(env!("CARGO_BIN_EXE_optail"));
    let text = run_tool(bare.env_clear().args(["status", "--state-dir"]).arg(&state_dir))?;
    for expected in [&stream.name, ", ready", "3 events", &REPLICA_SET.members[0].address(), "primary"] {
        assert!(text.contains(expected), "{text}");
    }
    stream.optail.status(&["--name", "other"])?.fails_with(2, "stream-name-mismatch", &[&stream.name])?;

    run.stop()?;
    let (position, stored) = (stream.optail.position()?, fs::read(state_dir.join("sled/db"))?);
    stream.insert(3..4)?;
    let stopped = watch_for(&stream.optail, "lag", |it| it["lagSeconds"].as_u64() >= Some(1))?;
    assert_eq!((&stopped["daemon"], &stopped["position"]), (&Value::Null, &json!(position)));
    assert!(stopped["headroomSeconds"].as_i64() > Some(0), "{stopped}");
    assert!(fs::read(state_dir.join("sled/db"))? == stored);
    Ok(())
}

#[test]
fn lag_counts_each_kind_of_watched_change_and_no_other() -> Result<()> {
    // Another test's large transaction would count as lag.
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let streams = [Stream::on(&replica_set)?, Stream::on(&replica_set)?, Stream::on(&replica_set)?];
    let [filtered, batched, dropped] = &streams;
    dropped.insert(0..1)?;
    streams.iter().try_for_each(|stream| stream.optail.catch_up(&[]).map(drop))?;
    filtered.insert(0..1)?;
    let mut transaction = Transaction::start(&replica_set.client)?;
    transaction.insert(&batched.items, [doc! {}, doc! {}])?;
    transaction.commit()?;
    dropped.items.drop().wait()?;

    for stream in [dropped, batched, filtered] {
        watch_for(&stream.optail, "lag", |it| it["lagSeconds"].as_u64() >= Some(1))?;
        assert_eq!(status(&stream.optail.clone().with(&["--exclude", "*.it*ms"]))?["lagSeconds"], 0);
    }
    Ok(())
}

#[test]
fn headroom_is_negative_once_history_is_lost_and_unknown_in_another_deployment() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?;
    stream.optail.catch_up(&[])?;
    roll_over(&replica_set, &replica_set.members[0])?;
    let lost = status(&stream.optail)?;
    assert!(lost["headroomSeconds"].as_i64().is_some_and(i64::is_negative), "{lost}");
    assert!(has_problem(&lost["warnings"], "state", "oplog"), "{lost}");

    let foreign = status(&stream.optail.with(&["--uri", &REPLICA_SET.uri()]))?;
    assert!(has_problem(&foreign["warnings"], "state", "deployment"), "{foreign}");
    assert_eq!(foreign["headroomSeconds"], Value::Null);
    Ok(())
}

#[test]
fn a_snapshots_progress_is_shown_with_its_name_as_text() -> Result<()> {
    let (stream, name) = (Stream::new()?.with_snapshot(), "a\u{1b}[2J\"b");
    REPLICA_SET.collection(&stream.name, name).insert_many((0..1000).map(|id| doc! { "_id": id })).wait()?;
    let _run = stream.optail.start(&["--snapshot-rate", "20"])?;
    let snapshotting = |status: &Value| status["snapshot"]["copying"][0].clone();
    let snapshot = snapshotting(&watch_for(&stream.optail, "a snapshot", |it| {
        snapshotting(it)["copied"].as_u64() > Some(0)
    })?);
    assert_eq!(
        (&snapshot["namespace"], &snapshot["expected"]),
        (&json!(format!("{}.{name}", stream.name)), &json!(1000))
    );
    let text = stream.optail.status(&[])?.exits_with(0)?.output()?;
    assert!(text.contains(r#"a\u{1b}[2J"b"#) && text.contains(" 1,000"), "{text}");
    Ok(())
}

#[test]
fn a_quiet_cluster_has_no_lag_though_its_checkpoint_is_seconds_old() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
    let _run = stream.optail.start(&[])?;
    CLUSTER.collection(&format!("{}-unwatched", stream.name), "items").insert_one(doc! {}).wait()?;
    let second = |time: &Value| {
        Some(bson::DateTime::parse_rfc3339_str(time.as_str()?).ok()?.timestamp_millis() / 1000)
    };
    let shown = watch_for(&stream.optail, "an old checkpoint and no lag", |it| {
        let age = second(&it["sampledAt"]).zip(second(&it["time"])).map(|(now, time)| now - time);
        age >= Some(2) && it["lagSeconds"] == 0
    })?;
    assert_eq!(each(&shown, "shards", "name"), ["config", "s0", "s1"]);
    assert_eq!(shown["ready"], true, "{shown}");
    Ok(())
}

#[test]
fn any_daemon_of_a_pool_shows_who_owns_each_shard() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.to(&BROKER).with(&["--pool", "shards"]);
    let (other, elsewhere) = (stream.optail.on_another_host()?, stream.optail.on_another_host()?);
    let runs = [stream.optail.spawn(&["--log-format=json"])?, other.spawn(&["--log-format=json"])?];
    for optail in [&stream.optail, &other, &elsewhere] {
        let shown = watch_for(optail, "two owners", |it| {
            let owners = BTreeSet::from_iter(each(it, "shards", "owner").into_iter().map(Value::as_str));
            owners.len() == 2 && !owners.contains(&None) && it["lagSeconds"] == 0
        })?;
        assert_eq!(each(&shown, "shards", "name"), ["config", "s0", "s1"]);
        assert_eq!(each(&shown, "daemons", "name").len(), 2);
    }
    wait_for("a log line of a shard", || {
        let lines = [log_lines(&runs[0])?, log_lines(&runs[1])?].concat();
        Ok(lines.into_iter().find(|line| line["shard"] == "s1"))
    })
    .map(drop)
}

#[test]
fn a_standby_is_ready_and_names_the_daemon_that_works() -> Result<()> {
    let (stream, http) = (Stream::new()?.to(&BROKER).with(&["--pool", "standby"]), Http::new()?);
    let active = stream.optail.start(&[])?;
    let standby = stream.optail.on_another_host()?;
    let mut run = standby.spawn(&[&http.flag()])?;
    http.wait_for(&mut run, "/readyz", 200, "ready")?;
    let shown =
        watch_for(&standby, "an owner", |it| it["shards"][0]["owner"].is_string() && it["lagSeconds"] == 0)?;
    let owner = shown["shards"][0]["owner"].as_str().unwrap_or_default();
    assert!(owner.ends_with(&format!(":{}", active.process.id())), "{shown}");
    assert_eq!(shown["ready"], true);
    Ok(())
}

#[test]
fn in_json_mode_all_of_stderr_is_json() -> Result<()> {
    let stream = Stream::new()?;
    let optail = stream.optail.clone().with(&["--log-format", "json"]);
    let lines = log_lines(&optail.catch_up(&[])?)?;
    let start = lines.iter().find(|line| line["code"] == "stream-started").expect("the start is logged");
    assert!(start["level"] == "info" && start["time"].is_string(), "{start}");

    stream.insert(0..1)?;
    stream.items.delete_one(doc! { "_id": 0 }).wait()?;
    let lines = log_lines(&optail.spawn(&["--before"])?.exits_with(1)?)?;
    let stop = lines.last().expect("the failure is logged");
    assert!(
        stop["code"] == "pre-image-missing" && stop["ns"] == stream.namespace() && stop["event"].is_string(),
        "{stop}"
    );

    let lines = log_lines(&optail.catch_up(&["--include", "absent.things"])?)?;
    assert!(
        lines.iter().any(|it| it["code"] == "pattern-unmatched" && it["pattern"] == "absent.things"),
        "{lines:?}"
    );

    for (flag, code) in [("--unknown", 2), ("--config=absent\n.toml", 2), ("--state-dir=/dev/null/x", 1)] {
        let lines = log_lines(&optail.spawn(&[flag])?.exits_with(code)?)?;
        assert!(
            matches!(&lines[..], [line] if line["level"] == "error" && line["fix"].is_string()),
            "{lines:?}"
        );
    }
    Ok(())
}
