//! `--http`: its routes, its limits, and what makes a daemon unready.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use bson::doc;
use serde_json::Value;
use xtask::daemon::Run;
use xtask::process::{run_tool, scratch_dir};
use xtask::servers::{Broker, Port, ReplicaSetPlan};
use xtask::{Wait, wait_for};

use crate::fixtures::*;

/// Where a daemon is told to listen.
pub struct Http(Port);

impl Http {
    pub fn new() -> Result<Self> {
        Port::reserve().map(Self)
    }

    pub fn flag(&self) -> String {
        format!("--http={}", self.0.address())
    }

    fn send(&self, request: &str) -> Result<(u16, String)> {
        let mut stream = wait_for("the HTTP port", || Ok(TcpStream::connect(self.0.address()).ok()))?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        stream.write_all(request.as_bytes())?;
        let mut reply = String::new();
        // A refusal resets the connection if part of the request is left unread.
        drop(stream.read_to_string(&mut reply));
        let (head, body) = reply.split_once("\r\n\r\n").context("there is no reply")?;
        Ok((head.split(' ').nth(1).context("there is no status code")?.parse()?, body.to_owned()))
    }

    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"))
    }

    pub fn wait_for(&self, run: &mut Run, path: &str, code: u16, text: &str) -> Result<()> {
        run.wait_until(&format!("{code} and {text:?} at {path}"), |_| {
            self.get(path).map(|reply| reply.0 == code && reply.1.contains(text))
        })
    }

    /// Waits until the status has a problem of this kind with this fact, and `/readyz` fails with the fact too.
    pub fn wait_for_problem(&self, run: &mut Run, kind: &str, fact: &str) -> Result<()> {
        run.wait_until(&format!("a problem of the kind {kind} with {fact:?}"), |_| {
            let (status, reasons) = self.get("/readyz")?;
            Ok(status == 503
                && reasons.contains(fact)
                && has_problem(&self.status()?["problems"], kind, fact))
        })
    }

    /// It is null until the daemon has taken its first sample.
    fn status(&self) -> Result<Value> {
        let (status, body) = self.get("/status")?;
        Ok(if status == 200 { serde_json::from_str(&body)? } else { Value::Null })
    }

    pub fn metric(&self, name: &str) -> Result<i64> {
        let (_, page) = self.get("/metrics")?;
        let line = page.lines().find(|line| line.starts_with(name)).context("there is no such metric")?;
        Ok(line.rsplit(' ').next().unwrap_or_default().parse()?)
    }
}

#[test]
fn the_routes_tell_of_the_stream_and_withstand_bad_clients() -> Result<()> {
    let (stream, http) = (Stream::new()?.with(&["--hash-key", "hush-hush"]), Http::new()?);
    stream.items.insert_one(doc! { "_id": "hush-key", "text": "hush-value" }).wait()?;
    let mut run = stream.optail.start(&[&http.flag()])?;
    let one_event = format!("optail_events_total{{stream=\"{}\"}} 1\n", stream.name);
    http.wait_for(&mut run, "/metrics", 200, &one_event)?;
    assert_eq!(http.get("/readyz")?, (200, "ready\n".to_owned()));
    assert_eq!(http.metric("optail_output_bytes_total")?, run.output()?.len() as i64);
    assert!(http.metric("optail_oplog_headroom_seconds")? > 0);

    let ((_, metrics), (_, shown)) = (http.get("/metrics")?, http.get("/status")?);
    assert_eq!(serde_json::from_str::<Value>(&shown)?["daemon"]["totals"]["events"], 1);
    assert!(!metrics.contains("hush") && !shown.contains("hush"));
    // .ci/run installs it.
    if let Some(promtool) = std::env::var_os("PROMTOOL") {
        let directory = scratch_dir()?;
        let page = directory.path().join("metrics");
        fs::write(&page, metrics)?;
        run_tool(Command::new(promtool).args(["check", "metrics"]).stdin(fs::File::open(page)?))?;
    }

    assert_eq!(http.get("/drain")?.0, 404);
    assert_eq!(http.send("POST /status HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n")?.0, 405);
    assert_eq!(http.send("HEAD /healthz HTTP/1.1\r\n\r\n")?, (200, String::new()));
    assert_eq!(http.send("nonsense\r\n\r\n")?.0, 400);
    assert_eq!(http.send(&format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(20_000)))?.0, 431);
    let silent: Vec<_> = (0..100).map(|_| TcpStream::connect(http.0.address())).collect::<Result<_, _>>()?;
    assert_eq!(http.get("/healthz")?.0, 200);
    silent[0].set_read_timeout(Some(Duration::from_secs(60)))?;
    assert_eq!((&silent[0]).read(&mut [0])?, 0);

    let other = stream.optail.on_another_host()?;
    other.spawn(&[&http.flag()])?.fails_with(1, "http-listen-failed", &[])?;
    other.spawn(&["--http", "9464"])?.fails_with(2, "arguments-invalid", &["HOST:PORT"]).map(drop)
}

/// One test, so that the three wait out the time of a stall together.
#[test]
fn a_stuck_output_makes_a_daemon_unready_only_while_events_wait() -> Result<()> {
    let mut broker = Broker::start()?;
    // Another test's large transaction would count as lag.
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let (busy, quiet, piped) = (
        Stream::on(&replica_set)?.to(&broker),
        Stream::on(&replica_set)?.to(&broker),
        Stream::on(&replica_set)?,
    );
    let (busy_http, quiet_http, piped_http) = (Http::new()?, Http::new()?, Http::new()?);
    let mut busy_run = busy.optail.start(&[&busy_http.flag()])?;
    let mut quiet_run = quiet.optail.start(&[&quiet_http.flag()])?;
    let (mut piped_run, mut output) = spawn_blocked(&piped.optail, &[&piped_http.flag()])?;

    broker.freeze()?;
    busy.insert(0..1)?;
    piped.insert_padded(0..2000, 10_000)?;
    let without_kafka = status(&busy.optail.on_another_host()?)?;
    assert_eq!(without_kafka["warnings"][0]["kind"], "kafka");
    assert_eq!(without_kafka["shards"][0]["members"][0]["role"], "primary");

    busy_http.wait_for_problem(&mut busy_run, "stalled", "Kafka")?;
    piped_http.wait_for_problem(&mut piped_run, "stalled", "output")?;
    assert_eq!(busy_http.get("/healthz")?.0, 200);
    assert!(busy_http.metric("optail_lag_seconds")? >= 10);
    quiet_run.wait_until("a warning about Kafka", |_| {
        Ok(has_problem(&quiet_http.status()?["warnings"], "stalled", "Kafka"))
    })?;
    assert_eq!((quiet_http.get("/readyz")?.0, quiet_http.metric("optail_lag_seconds")?), (200, 0));

    broker.thaw()?;
    piped_run.wait_until("readiness while the output is read slowly", |_| {
        read_events(&mut output, 2)?;
        Ok(piped_http.get("/readyz")?.0 == 200)
    })?;
    assert!(piped_http.metric("optail_lag_seconds")? >= 10, "it is behind, but moving");
    busy_http.wait_for(&mut busy_run, "/readyz", 200, "ready")
}

#[test]
fn a_daemon_is_unready_but_alive_without_a_majority_or_without_mongodb() -> Result<()> {
    let mut replica_set =
        ReplicaSetPlan { members: vec![doc! {}, doc! { "priority": 0 }], ..ReplicaSetPlan::of(0) }.start()?;
    let (stream, http) = (Stream::on(&replica_set)?, Http::new()?);
    let mut run = stream.optail.start(&[&http.flag()])?;
    http.wait_for(&mut run, "/readyz", 200, "ready")?;

    replica_set.members[1].set_replicating(false)?;
    let insert = doc! { "insert": "items", "documents": [{}], "writeConcern": { "w": 1 } };
    replica_set.members[0].client().database(&stream.name).run_command(insert).wait()?;
    http.wait_for_problem(&mut run, "majority", "majority")?;

    replica_set.members.iter_mut().for_each(|member| member.kill());
    http.wait_for_problem(&mut run, "mongodb", "MongoDB")?;
    assert_eq!(http.get("/healthz")?.0, 200);

    run.stop()?;
    let stopped = status(&stream.optail)?;
    assert_eq!(stopped["warnings"][0]["kind"], "mongodb");
    assert!(stopped["position"].is_string() && stopped["lagSeconds"].is_null(), "{stopped}");
    let mut run = stream.optail.spawn(&[&http.flag()])?;
    http.wait_for_problem(&mut run, "starting", "MongoDB")?;
    assert_eq!(http.get("/healthz")?.0, 200);
    Ok(())
}
