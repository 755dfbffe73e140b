//! Servers that tests share, and shorthands.

use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::process::{ChildStdout, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::Collection;
use mongodb::error::{Error, RETRYABLE_WRITE_ERROR};
use rand::SeedableRng;
use rand::rngs::StdRng;
use serde_json::Value;
use xtask::daemon::{Optail, Run, parse_event, time_flag};
use xtask::records::{Record, read_topic};
use xtask::servers::{Broker, Cluster, ClusterPlan, MongoClient, Registry, ReplicaSet, ReplicaSetPlan};
use xtask::workload::sharded;
use xtask::{Wait, wait_until};

const WRITE_INTERVAL: Duration = Duration::from_millis(10);

/// Padding would otherwise shrink to nothing on the wire.
pub const UNCOMPRESSED: [&str; 2] = ["--kafka-option", "compression.type=none"];

/// Shared by all tests that neither stop nor reconfigure it.
pub static REPLICA_SET: LazyLock<ReplicaSet> =
    LazyLock::new(|| ReplicaSetPlan::of(1).start().expect("the shared replica set starts"));
/// Shared by all tests that neither stop nor reconfigure it.
pub static CLUSTER: LazyLock<Cluster> =
    LazyLock::new(|| ClusterPlan::of(2).start().expect("the shared cluster starts"));
/// Shared by all tests that neither stop nor reconfigure it.
pub static BROKER: LazyLock<Broker> = LazyLock::new(|| Broker::start().expect("the shared broker starts"));

/// It holds every subject to `FULL_TRANSITIVE`.
pub static REGISTRY: LazyLock<Registry> =
    LazyLock::new(|| Registry::start().expect("the shared registry starts"));

pub fn seed() -> Result<u64> {
    std::env::var("XTASK_SEED").map_or(Ok(1), |seed| Ok(seed.parse()?))
}

pub fn keep_pre_images(replica_set: &MongoClient, database: &str, collection: &str) -> Result<()> {
    replica_set
        .command(database, doc! { "create": collection, "changeStreamPreAndPostImages": { "enabled": true } })
        .map(drop)
}

/// The `--source` with which the full tier repeats a part of the tests.
fn source() -> Option<String> {
    std::env::var("XTASK_SOURCE").ok()
}

pub fn reads_change_stream() -> bool {
    source().is_some_and(|source| source == "change-stream")
}

pub fn optail() -> Result<Optail> {
    let optail = Optail::new(env!("CARGO_BIN_EXE_optail"))?;
    Ok(source().iter().fold(optail, |optail, source| optail.with_variable("OPTAIL_SOURCE", source)))
}

pub fn status(optail: &Optail) -> Result<Value> {
    Ok(serde_json::from_str(&optail.status(&["--json"])?.exits_with(0)?.output()?)?)
}

/// Whether the `problems` or `warnings` of a status have one of this kind, with this fact in its message.
pub fn has_problem(list: &Value, kind: &str, fact: &str) -> bool {
    let has_fact = |problem: &Value| problem["message"].as_str().is_some_and(|it| it.contains(fact));
    list.as_array().into_iter().flatten().any(|problem| problem["kind"] == kind && has_fact(problem))
}

pub fn shown_checkpoint(optail: &Optail) -> Result<Value> {
    Ok(serde_json::from_str(&optail.checkpoint(&["show"])?.exits_with(0)?.output()?)?)
}

/// A database of one test's own, and an optail of the same name that watches it from now on.
pub struct Stream {
    pub name: String,
    pub items: Collection<Document>,
    pub optail: Optail,
}

impl Stream {
    pub fn new() -> Result<Self> {
        Self::on(&REPLICA_SET)
    }

    pub fn on(replica_set: &ReplicaSet) -> Result<Self> {
        Self::through(replica_set, &replica_set.uri())
    }

    pub fn through(replica_set: &MongoClient, uri: &str) -> Result<Self> {
        static STREAMS: AtomicU32 = AtomicU32::new(0);
        // All names have the same length, as an ACL for a name also covers each name that begins with it.
        let name = format!("test{:04}", STREAMS.fetch_add(1, Ordering::Relaxed));
        let optail = optail()?
            .with_variable("OPTAIL_URI", uri)
            .with_variable("OPTAIL_NAME", &name)
            .with_variable("OPTAIL_INCLUDE", &name)
            .with_variable("OPTAIL_FROM", &time_flag(replica_set.mark()?));
        Ok(Self { items: replica_set.collection(&name, "items"), name, optail })
    }

    /// A stream that starts now, on a sharded collection that already has this many accounts.
    pub fn of_accounts(cluster: &Cluster, key: Document, count: usize) -> Result<Self> {
        let stream = Self::through(cluster, &cluster.uri())?;
        sharded::open_accounts(cluster, &stream.items, key, count, &mut StdRng::seed_from_u64(seed()?))?;
        Ok(Self { optail: stream.optail.with_variable("OPTAIL_FROM", &time_flag(cluster.mark()?)), ..stream })
    }

    /// The namespace of [`items`](Self::items).
    pub fn namespace(&self) -> String {
        self.items.namespace().to_string()
    }

    pub fn with(self, flags: &[&str]) -> Self {
        Self { optail: self.optail.with(flags), ..self }
    }

    /// Adds a settings file, in which `DB` stands for the stream's database.
    pub fn with_settings(self, toml: &str) -> Result<Self> {
        let file = self.optail.home().join("optail.toml");
        std::fs::write(&file, toml.replace("DB", &self.name))?;
        Ok(self.with(&["--config", &file.display().to_string()]))
    }

    pub fn with_snapshot(self) -> Self {
        Self { optail: self.optail.with_variable("OPTAIL_FROM", "snapshot"), ..self }
    }

    pub fn to(self, broker: &Broker) -> Self {
        self.with(&["--kafka", &broker.address()])
    }

    /// To the shared broker and registry.
    pub fn in_avro(self) -> Self {
        self.to(&BROKER).with(&["--encoding", "avro", "--schema-registry", &REGISTRY.url()])
    }

    /// The topic of [`items`](Self::items).
    pub fn topic(&self) -> String {
        format!("{0}.{0}.items", self.name)
    }

    pub fn checkpoint_topic(&self) -> String {
        format!("{}-checkpoints", self.name)
    }

    pub fn insert(&self, ids: Range<i64>) -> Result<()> {
        Ok(self.items.insert_many(ids.map(|id| doc! { "_id": id })).wait().map(drop)?)
    }

    pub fn insert_padded(&self, ids: Range<i64>, bytes: usize) -> Result<()> {
        let documents = ids.map(|id| doc! { "_id": id, "padding": "x".repeat(bytes) });
        Ok(self.items.insert_many(documents).wait().map(drop)?)
    }
}

/// The committed events in a topic of the shared broker.
pub fn topic_events(topic: &str) -> Result<Vec<Value>> {
    read_topic(&BROKER, topic)?.iter().map(Record::event).collect()
}

/// The numeric document ids of these events.
pub fn ids(events: &[Value]) -> Vec<i64> {
    events.iter().map(|event| event["documentKey"]["_id"].as_i64().expect("a numeric id")).collect()
}

/// The numeric document ids in these records' keys.
pub fn record_ids(records: &[Record]) -> Vec<i64> {
    records.iter().map(|record| key_id(&record.key)).collect()
}

pub fn key_id(key: &str) -> i64 {
    serde_json::from_str::<Value>(key).expect("a key is JSON")["_id"].as_i64().expect("a numeric id")
}

pub fn numbers(range: Range<i64>) -> Vec<i64> {
    range.collect()
}

/// Sorted, and without the repeats that at-least-once delivery allows.
pub fn distinct(mut ids: Vec<i64>) -> Vec<i64> {
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// The inserts that come from a snapshot.
pub fn snapshot_events(events: &[Value]) -> Vec<Value> {
    events
        .iter()
        .filter(|event| event["snapshot"] == true && event["operationType"] == "insert")
        .cloned()
        .collect()
}

pub fn snapshot_events_so_far(run: &Run) -> Result<usize> {
    Ok(run.output()?.matches(r#""snapshot":true"#).count())
}

/// How many reads for a snapshot of [`Stream::items`] have failed with this cause. Each is a debug line, which has no
/// code.
pub fn failed_reads(run: &Run, stream: &Stream, cause: &str) -> Result<usize> {
    Ok(run
        .messages()?
        .at_level("DEBUG")
        .iter()
        .filter(|line| line.has(&[&stream.namespace(), cause]))
        .count())
}

pub fn operations(events: &[Value]) -> Vec<&str> {
    events.iter().filter_map(|event| event["operationType"].as_str()).collect()
}

/// Starts a run whose output nobody reads yet, so that it blocks once the pipe is full.
pub fn spawn_blocked(optail: &Optail, flags: &[&str]) -> Result<(Run, BufReader<ChildStdout>)> {
    let mut run = optail.spawn_into(Stdio::piped(), flags)?;
    let output = run.process.take_stdout().expect("stdout is piped");
    run.wait_until_streaming()?;
    Ok((run, BufReader::new(output)))
}

/// The next whole lines in a pipe, as events. Fewer if it is closed first.
pub fn read_events(output: &mut impl BufRead, most: usize) -> Result<Vec<Value>> {
    let mut events = Vec::new();
    let mut line = String::new();
    while events.len() < most && output.read_line(&mut line)? > 0 && line.ends_with('\n') {
        events.push(parse_event(&std::mem::take(&mut line))?);
    }
    Ok(events)
}

/// Inserts the next document, and waits until the run has published it and each one before it once.
pub fn publishes_next(stream: &Stream, run: &mut Run) -> Result<()> {
    let next = run.events()?.len();
    let id = i64::try_from(next)?;
    stream.insert(id..id + 1)?;
    assert_eq!(ids(&run.wait_for_events(next + 1)?), numbers(0..id + 1));
    Ok(())
}

/// Inserts numbered documents while `meanwhile` runs. Returns how many, with its result.
pub fn under_writes<T>(stream: &Stream, meanwhile: impl FnOnce() -> Result<T>) -> Result<(i64, T)> {
    let mut written = 0;
    let write = || {
        written += 5;
        insert_through_elections(stream, written - 5..written)
    };
    let outcome = while_repeating(write, meanwhile)?;
    Ok((written, outcome))
}

/// The driver retries a write only once, and in an election both tries can reach a member that is no longer primary.
fn insert_through_elections(stream: &Stream, ids: Range<i64>) -> Result<()> {
    let is_retryable = |error: &anyhow::Error| {
        error.downcast_ref::<Error>().is_some_and(|error| error.contains_label(RETRYABLE_WRITE_ERROR))
    };
    // A try that failed may still have inserted some, and an upsert leaves those as they are.
    let upsert = |id| {
        let update = stream.items.update_one(doc! { "_id": id }, doc! { "$setOnInsert": { "_id": id } });
        anyhow::Ok(update.upsert(true).wait().map(drop)?)
    };
    match stream.insert(ids.clone()) {
        Err(error) if is_retryable(&error) => {
            wait_until("a primary to take the writes", || match ids.clone().try_for_each(upsert) {
                Err(error) if is_retryable(&error) => Ok(false),
                outcome => outcome.map(|()| true),
            })
        }
        outcome => outcome,
    }
}

pub fn while_repeating<T>(
    mut write: impl FnMut() -> Result<()> + Send,
    meanwhile: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // Dropping the sender ends the writer, also on a panic.
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let writer = scope.spawn(move || {
            while ended.recv_timeout(WRITE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                write()?;
            }
            anyhow::Ok(())
        });
        let outcome = meanwhile();
        drop(running);
        writer.join().expect("the writer does not panic").and(outcome)
    })
}

/// Equal for documents with the same fields, values and types, NaN included.
pub fn in_any_order(document: Document) -> Value {
    let mut json = bson::Bson::from(document).into_canonical_extjson();
    json.sort_all_objects();
    json
}
