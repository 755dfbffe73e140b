//! Errors that a fail point makes the server give.

use anyhow::Result;
use bson::{Bson, Document, doc};
use xtask::Wait;
use xtask::daemon::Run;
use xtask::servers::{MongoClient, ReplicaSetPlan};

use crate::fixtures::*;
use crate::http::Http;

/// Overload and changes of state, and at the end a code that no release has yet.
const TRANSIENT_CODES: [i32; 10] = [90, 234, 261, 402, 407, 433, 449, 453, 10045600, 99999999];
const BAD_VALUE: i32 = 2;

/// Only optail's commands fail.
pub fn fail_commands(replica_set: &MongoClient, mode: impl Into<Bson>, mut how: Document) -> Result<()> {
    how.insert("appName", "optail");
    replica_set
        .admin(doc! { "configureFailPoint": "failCommand", "mode": mode.into(), "data": how })
        .map(drop)
}

fn reads_of(namespace: &str, code: i32) -> Document {
    doc! { "failCommands": ["find", "getMore"], "namespace": namespace, "errorCode": code }
}

fn update(stream: &Stream) -> Result<()> {
    Ok(stream.items.update_one(doc! {}, doc! { "$inc": { "n": 1 } }).wait().map(drop)?)
}

/// The event after the one snapshot event and `n - 1` updates must show the document as it is now.
fn wait_for_lookup(run: &mut Run, n: usize) -> Result<()> {
    assert_eq!(run.wait_for_events(n + 1)?[n]["fullDocument"]["n"], n);
    Ok(())
}

fn wait_until_held_up(run: &mut Run, http: &Http, code: i32) -> Result<()> {
    let cause = format!("({code})");
    run.wait_for("mongodb-command-failed|snapshot-stalled", &[&cause])?;
    http.wait_for_problem(run, "stalled", &cause)
}

#[test]
fn an_error_is_retried_unless_it_is_known_to_be_permanent() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?.with_snapshot().with(&["--full-document", "lookup"]);
    stream.insert(0..1)?;
    fail_commands(&replica_set, doc! { "times": 1 }, reads_of(&stream.namespace(), 402))?;
    let mut run = stream.optail.spawn(&[])?;
    run.wait_for("snapshot-complete", &[])?;

    let mut labelled = reads_of(&stream.namespace(), BAD_VALUE);
    labelled.insert("errorLabels", ["RetryableError"].to_vec());
    let errors = TRANSIENT_CODES.map(|code| reads_of(&stream.namespace(), code));
    for (error, n) in errors.into_iter().chain([labelled]).zip(1..) {
        let code = error.get_i32("errorCode")?;
        fail_commands(&replica_set, doc! { "times": 1 }, error)?;
        update(&stream)?;
        wait_for_lookup(&mut run, n)?;
        run.wait_for("mongodb-command-failed", &[&format!("({code})")])?;
    }

    fail_commands(&replica_set, "alwaysOn", reads_of(&stream.namespace(), BAD_VALUE))?;
    update(&stream)?;
    run.fails_with(1, "mongodb-command-failed", &["BadValue (2)"]).map(drop)
}

#[test]
fn while_an_error_lasts_its_true_cause_is_in_the_log_and_fails_readiness() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let (stream, http) = (Stream::on(&replica_set)?.with_snapshot(), Http::new()?);
    stream.insert(0..1)?;
    fail_commands(&replica_set, "alwaysOn", reads_of(&stream.namespace(), 433))?;
    let mut run = stream.optail.spawn(&["--full-document", "lookup", &http.flag()])?;
    wait_until_held_up(&mut run, &http, 433)?;
    fail_commands(&replica_set, "off", doc! {})?;
    run.wait_for("snapshot-complete", &[])?;

    // InvalidOptions is also how a member refuses a time that it has not heard of.
    let errors = [(stream.namespace(), 72), ("local.oplog.rs".to_owned(), 402)];
    for ((namespace, code), n) in errors.into_iter().zip(1..) {
        fail_commands(&replica_set, "alwaysOn", reads_of(&namespace, code))?;
        update(&stream)?;
        wait_until_held_up(&mut run, &http, code)?;
        fail_commands(&replica_set, "off", doc! {})?;
        wait_for_lookup(&mut run, n)?;
        http.wait_for(&mut run, "/readyz", 200, "ready")?;
    }
    Ok(())
}
