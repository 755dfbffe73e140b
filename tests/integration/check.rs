//! `optail check`.

mod misconfigured_servers;
mod privileges;
mod unsupported_services;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bson::doc;
use xtask::Wait;
use xtask::daemon::{Optail, Run};
use xtask::messages::Messages;
use xtask::records::{end_offsets, wait_for_records};
use xtask::servers::{ClusterPlan, Port};

use crate::fixtures::*;
use crate::short_oplog::{roll_over, short_oplog};

/// The line that places the checkpoint between the oplog's newest and oldest entries.
const AT_CHECKPOINT: [&str; 2] = ["checkpoint", "oldest"];

/// What one check printed.
pub struct Findings(pub String);

/// Fails unless it exits with `code`, prints only findings, and has a failure exactly if `code` is not 0.
pub fn check(optail: &Optail, flags: &[&str], code: i32) -> Result<Findings> {
    findings_of(optail.check(flags)?, code)
}

fn findings_of(mut run: Run, code: i32) -> Result<Findings> {
    let status = run.process.wait()?;
    let findings = Findings(run.output()?);
    ensure!(
        status.code() == Some(code),
        "expected exit code {code}, got {status}:\n{}{}",
        findings.0,
        run.log()?
    );
    let is_finding = |line: &str| {
        line.starts_with("ok ")
            || ["warning ", "failure "].iter().any(|it| line.starts_with(it)) && line.contains("; fix: ")
    };
    ensure!(findings.0.lines().all(is_finding), "a line is no finding:\n{}", findings.0);
    ensure!((findings.count("failure") > 0) == (code != 0), "exit code {code} for:\n{}", findings.0);
    ensure!(!(run.log()? + &findings.0).contains("sesame"), "a password is shown:\n{}", findings.0);
    Ok(findings)
}

impl Findings {
    /// Fails unless one `ok` line has all these facts. Those lines have no code.
    pub fn confirms(self, facts: &[&str]) -> Result<Self> {
        let is_found = Messages::parse(&self.0).at_level("ok").iter().any(|line| line.has(facts));
        ensure!(is_found, "expected ok with {facts:?} in:\n{}", self.0);
        Ok(self)
    }

    pub fn warns(self, code: &str, facts: &[&str]) -> Result<Self> {
        self.has("warning", code, facts)
    }

    pub fn fails(self, code: &str, facts: &[&str]) -> Result<Self> {
        self.has("failure", code, facts)
    }

    pub fn lacks(self, code: &str) -> Result<Self> {
        ensure!(
            Messages::parse(&self.0).matching(code, &[])?.is_empty(),
            "did not expect {code} in:\n{}",
            self.0
        );
        Ok(self)
    }

    fn has(self, level: &str, code: &str, facts: &[&str]) -> Result<Self> {
        let lines = Messages::parse(&self.0).at_level(level);
        lines.require(code, facts).with_context(|| format!("among the {level}s in:\n{}", self.0))?;
        Ok(self)
    }

    pub fn count(&self, level: &str) -> usize {
        self.0.lines().filter(|line| line.starts_with(level)).count()
    }
}

fn files_in(directory: &Path) -> Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(files_in(&path)?);
        }
        files.insert(path.clone(), if path.is_file() { fs::read(&path)? } else { Vec::new() });
    }
    Ok(files)
}

#[test]
fn a_sound_stream_passes_and_nothing_changes_before_beside_or_after_its_daemon() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--delivery", "exactly-once"]);
    let (optail, checkpoints) = (&stream.optail, stream.checkpoint_topic());
    stream.insert(0..1)?;

    let (major, minor) = REPLICA_SET.series()?;
    check(optail, &[], 0)?
        .confirms(&[&REPLICA_SET.members[0].address(), "primary", &format!(" {major}.{minor}.")])?
        .confirms(&["oplog", "read"])?
        .confirms(&["1 collection", &stream.namespace()])?
        .confirms(&["Kafka", &BROKER.address()])?
        .confirms(&[&checkpoints, "created"])?
        .confirms(&["transactions", "--delivery exactly-once"])?;
    assert!(files_in(optail.home())?.is_empty());
    let is_its_own = |topic: &str| topic == checkpoints || topic.starts_with(&format!("{}.", stream.name));
    assert!(!BROKER.topics()?.iter().any(|(topic, _)| is_its_own(topic)));

    let run = optail.start(&[])?;
    wait_for_records(&BROKER, &stream.topic(), 1)?;
    check(optail, &[], 0)?.confirms(&["optail-state", "daemon"])?.confirms(&AT_CHECKPOINT)?;
    check(&optail.on_another_host()?, &[], 0)?.confirms(&AT_CHECKPOINT)?;
    check(optail, &["--name", "another"], 1)?.fails("state-directory-locked", &[])?;
    stream.insert(1..2)?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 2)?), [0, 1]);
    // A daemon that had been fenced would have started anew.
    let run = run.stop()?;
    assert_eq!(run.count("stream-started", &[])?, 1, "{}", run.log()?);

    let state = || {
        anyhow::Ok((
            files_in(optail.home())?,
            end_offsets(&BROKER, &checkpoints)?,
            end_offsets(&BROKER, &stream.topic())?,
        ))
    };
    let before = state()?;
    check(optail, &[], 0)?.confirms(&["optail-state", "a checkpoint"])?;
    assert!(state()? == before);
    Ok(())
}

#[test]
fn one_failure_does_not_hide_the_next() -> Result<()> {
    let (optail, silent) = (optail()?, Port::reserve()?);
    fs::write(optail.home().join("a\nfile"), "")?;
    let uri = format!("mongodb://user:sesame@{}/?serverSelectionTimeoutMS=200", silent.address());
    let flags = [
        "--uri",
        &uri,
        "--state-dir",
        "a\nfile/state",
        "--kafka",
        &BROKER.address(),
        "--topic-option",
        "retention=1",
    ];
    check(&optail, &flags, 1)?
        .fails("state-directory-unusable", &[r"a\nfile/state", "--state-dir"])?
        .fails("mongodb-unreachable", &[&silent.address(), "--uri"])?
        .confirms(&["Kafka", &BROKER.address()])?
        .fails("topic-settings-rejected", &[r#"--topic-option "retention""#])?;
    Ok(())
}

#[test]
fn a_pattern_that_matches_nothing_gets_a_warning_and_a_suggestion() -> Result<()> {
    let stream = Stream::new()?;
    let database = format!("{}_warehouse", stream.name);
    REPLICA_SET.command(&database, doc! { "create": "orders" })?;
    REPLICA_SET.command(&database, doc! { "create": "summary", "viewOn": "orders" })?;
    let [orders, typo, view, absent] =
        ["orders", "ordres", "summary", "absent"].map(|it| format!("{database}.{it}"));
    let (shouted, suggestion) = (database.to_uppercase(), format!("{orders:?}"));

    let flags = [
        "--include",
        &typo,
        "--include",
        &shouted,
        "--include",
        &view,
        "--exclude",
        &absent,
        "--exclude",
        "other",
    ];
    check(&stream.optail, &flags, 0)?
        .warns("pattern-unmatched", &["--include", &typo, &suggestion])?
        .warns("pattern-unmatched", &[&shouted, &format!("\"{database}.*\"")])?
        .warns("pattern-unpublishable", &[&view])?
        .warns("pattern-unmatched", &["--exclude", &absent])?
        .warns("pattern-unmatched", &["--exclude", r#""other.*""#])?
        .warns("nothing-watched", &[])?;
    stream.optail.catch_up(&["--include", &typo])?.reports("pattern-unmatched", &[&typo, &suggestion])?;

    assert_eq!(check(&stream.optail, &["--include", &orders], 0)?.count("warning"), 0);
    stream.optail.catch_up(&["--include", &orders])?.never_reported("pattern-unmatched")?;
    Ok(())
}

#[test]
fn pre_images_are_checked_where_the_settings_need_them() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    keep_pre_images(&REPLICA_SET, &stream.name, "kept")?;
    let (optail, items) = (&stream.optail, stream.namespace());

    check(optail, &["--before"], 1)?
        .fails("pre-images-disabled", &[&items, "changeStreamPreAndPostImages"])?
        .confirms(&["pre-images", ".kept"])?;
    check(optail, &["--full-document", "exact", "--on-missing-image", "omit"], 0)?
        .warns("pre-images-disabled", &[])?;
    check(optail, &["--before", "--exclude", &items], 0)?;

    let by_field =
        stream.to(&BROKER).with_settings("[[rule]]\ncollection = 'DB'\npartition-by = 'owner'")?.optail;
    check(&by_field, &[], 2)?.fails("pre-images-disabled", &[&items, "owner"])?;
    by_field.spawn(&[])?.fails_with(2, "pre-images-disabled", &[&items, "owner"])?;
    Ok(())
}

#[test]
fn topics_are_held_against_the_settings() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..1)?;
    let (optail, topic, checkpoints) = (&stream.optail, stream.topic(), stream.checkpoint_topic());

    check(optail, &["--topic-option", "max.message.bytes=5000"], 0)?
        .warns("record-limit-low", &[&topic, "created", "5000 bytes"])?;
    check(optail, &["--topic-option", "max.message.bytes=20000000"], 0)?
        .confirms(&[&topic, "20000000 bytes"])?;
    check(optail, &["--replication-factor", "3"], 1)?
        .fails("topic-settings-rejected", &[&topic, "--replication-factor"])?;
    check(optail, &["--topic-option", "retention.ms=soon", "--topic-option", "flush.ms=9"], 1)?
        .fails("topic-settings-rejected", &[&topic, r#"--topic-option "retention.ms""#])?;
    check(optail, &["--create-topics", "false"], 1)?
        .fails("topic-missing", &[&checkpoints])?
        .fails("topic-missing", &[&topic])?;
    check(optail, &["--kafka-option", "lingr.ms=1"], 2)?.fails("kafka-option-invalid", &["lingr.ms"])?;
    check(optail, &["--delivery", "exactly-once", "--kafka-option", "transaction.timeout.ms=3600000"], 1)?
        .fails("kafka-request-rejected", &["transaction.max.timeout.ms"])?;

    BROKER.create_topic(&topic, 1)?;
    BROKER.set_topic_option(&topic, "max.message.bytes", "7000")?;
    check(optail, &[], 0)?
        .warns("record-limit-low", &[&topic, "used", "7000 bytes", "--dead-letter-topic"])?;
    BROKER.set_topic_option(&topic, "cleanup.policy", "compact")?;
    check(optail, &["--full-document", "lookup"], 0)?;
    BROKER.create_topic(&checkpoints, 1)?;
    let Findings(found) = check(optail, &[], 1)?
        .fails("topic-not-compacted", &[&checkpoints, "cleanup.policy=compact"])?
        .fails("topic-compacted", &[&topic, "--full-document"])?;
    assert!(!found.contains("no topic has events"), "{found}");
    Ok(())
}

#[test]
fn reads_are_tried_on_the_other_collections_when_a_snapshot_has_none() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert(0..1)?;
    stream.optail.catch_up(&[])?;
    let absent = format!("{}_absent.items", stream.name);
    let widened = ["--include", &stream.name, "--include", &absent];
    let Findings(found) = check(&stream.optail, &widened, 0)?.confirms(&["read", "sweep"])?;
    assert!(!found.contains("0 collections"), "{found}");
    Ok(())
}

#[test]
fn a_topic_for_all_collections_is_tried_before_there_is_any() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let topic = format!("{}.all", stream.name);
    BROKER.create_topic(&topic, 1)?;
    check(&stream.optail, &["--topic", &topic], 0)?.confirms(&["sweep", "1 topic"]).map(drop)
}

#[test]
fn the_start_is_held_against_the_oplog() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?;
    let optail = &stream.optail;
    let mistyped = format!("{:08x}7fffffff-00000000-00000000", replica_set.mark()?.time);
    assert_eq!(
        check(optail, &["--from", &mistyped], 2)?.fails("start-not-found", &["--from"])?.count("failure"),
        1
    );
    check(optail, &["--follow", "secondary"], 1)?.fails("no-eligible-member", &["--follow secondary"])?;
    optail.catch_up(&[])?;
    check(optail, &[], 0)?.confirms(&AT_CHECKPOINT)?;
    check(optail, &["--uri", &REPLICA_SET.uri()], 3)?.fails("deployment-mismatch", &[])?;

    roll_over(&replica_set, &replica_set.members[0])?;
    check(optail, &[], 3)?
        .warns("oplog-window-short", &["replSetResizeOplog"])?
        .fails("history-lost", &["--on-history-lost snapshot"])?;
    check(&optail.on_another_host()?, &[], 3)?.fails("history-lost", &[])?;
    check(optail, &["--on-history-lost", "skip"], 0)?.warns("history-lost", &[])?;
    Ok(())
}

#[test]
fn each_shard_is_checked() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
    stream.insert(0..1)?;
    check(&stream.optail, &["--from", "snapshot"], 0)?.confirms(&["snapshot", "1 collection"])?;
    stream.optail.catch_up(&[])?;

    let mut findings = check(&stream.optail, &[], 0)?.confirms(&["mongos", &CLUSTER.router.address()])?;
    let places = [r#""s0""#, r#""s1""#, "config server"];
    for (place, replica_set) in places.into_iter().zip(CLUSTER.shards.iter().chain([&CLUSTER.config])) {
        findings = findings.confirms(&[place, &replica_set.members[0].address(), "version"])?.confirms(&[
            place,
            AT_CHECKPOINT[0],
            AT_CHECKPOINT[1],
        ])?;
    }
    Ok(())
}

#[test]
fn idle_shards_are_not_nudged_and_one_that_is_down_hides_no_other() -> Result<()> {
    let mut cluster = ClusterPlan::of(2).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?;
    stream.insert(0..1)?;
    let nudges = || -> Result<u64> {
        let nudge = doc! { "o.noop write for afterClusterTime read concern": { "$exists": true } };
        let oplogs = cluster.shards.iter().map(|shard| shard.collection("local", "oplog.rs"));
        oplogs.map(|oplog| Ok(oplog.count_documents(nudge.clone()).wait()?)).sum()
    };
    let before = nudges()?;
    check(&stream.optail, &["--until", "now"], 0)?;
    check(&stream.optail, &["--from", "snapshot", "--full-document", "lookup"], 0)?;
    assert_eq!(nudges()?, before);
    let mut run = stream.optail.start(&[])?;
    run.wait_until("a run to nudge the idle shard", |_| {
        stream.items.insert_one(doc! {}).wait()?;
        Ok(nudges()? > before)
    })?;
    run.stop()?;

    cluster.shards[0].members[0].kill();
    let uri = format!("mongodb://{}/?serverSelectionTimeoutMS=1000", cluster.router.address());
    check(&optail()?, &["--uri", &uri], 1)?
        .fails("mongodb-unreachable", &[r#""s0""#, &cluster.shards[0].members[0].address(), "reachable"])?
        .confirms(&[r#""s1""#, "oplog", "read"])?;
    Ok(())
}

#[test]
fn an_http_address_in_use_fails_unless_the_streams_own_daemon_has_it() -> Result<()> {
    let (stream, port) = (Stream::new()?, Port::reserve()?);
    let optail = stream.optail.with(&["--http", &port.address()]);
    check(&optail, &[], 0)?.confirms(&["--http", &port.address()])?;
    let _daemon = optail.start(&[])?;
    check(&optail, &[], 0)?;
    check(&optail.on_another_host()?, &[], 1)?.fails("http-listen-failed", &[&port.address()])?;
    Ok(())
}
