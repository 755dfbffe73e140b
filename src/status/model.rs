//! The status as it is published. Programs read the JSON, so no serialized field may ever be renamed or removed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;

use crate::event::Timestamp;
use crate::source::live::Choice;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Status {
    pub name: String,
    pub sampled_at: String,
    /// The daemon that answered, if one runs in the state directory.
    pub daemon: Option<Daemon>,
    pub ready: bool,
    /// Why that daemon is not ready.
    pub problems: Vec<Problem>,
    /// What else is wrong, or could not be found out.
    pub warnings: Vec<Problem>,
    /// The one that the daemon reads, or else the one that a daemon would choose. `None` until MongoDB has answered.
    pub source: Option<Source>,
    #[serde(flatten)]
    pub stream_position: StreamPosition,
    pub shards: Vec<Shard>,
    /// Only for a pool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub daemons: Option<Vec<PoolDaemon>>,
    /// `None` unless a snapshot is running or pending.
    pub snapshot: Option<Snapshot>,
    /// `None` unless a sweep or a repair is running or owed.
    pub sweep: Option<Sweep>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Source {
    pub name: String,
    /// One of a fixed few words.
    pub reason: String,
    pub why: String,
    pub other_needs: String,
}

impl From<Choice> for Source {
    fn from(Choice { kind, reason, why, other_needs }: Choice) -> Self {
        Self { name: kind.name().to_owned(), reason: reason.name().to_owned(), why, other_needs }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct StreamPosition {
    pub position: Option<String>,
    pub time: Option<String>,
    pub lag_seconds: Option<u32>,
    pub headroom_seconds: Option<i64>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Daemon {
    pub name: String,
    pub version: String,
    pub rates: Rates,
    pub totals: Totals,
    pub collections: Vec<CollectionTotals>,
    /// Why the last SIGHUP has left the settings as they were.
    pub reload_failure: Option<String>,
    /// Whether it waits for its pool to take its filters and rules.
    pub settings_pending: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CollectionTotals {
    pub name: String,
    /// By operation.
    pub events: BTreeMap<String, u64>,
    /// In seconds since 1970.
    pub last_event_time: Option<u32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Rates {
    pub events_per_second: f64,
    pub bytes_per_second: f64,
    #[serde(rename = "copiesPerSecond")]
    pub snapshot_events_per_second: f64,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Totals {
    pub events: u64,
    pub bytes: u64,
    #[serde(rename = "copies")]
    pub snapshot_events: u64,
    pub swept_keys: u64,
    pub retries: u64,
    pub dead_letters: u64,
    pub gaps: u64,
    pub missing_images: u64,
    pub repaired_events: u64,
    pub rest_values: u64,
    pub filtered_events: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Shard {
    pub name: String,
    pub owner: Option<String>,
    #[serde(flatten)]
    pub stream_position: StreamPosition,
    pub members: Vec<Member>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Member {
    pub address: String,
    pub role: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolDaemon {
    pub name: String,
    pub shards: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Snapshot {
    #[serde(rename = "copying")]
    pub running: Vec<RunningSnapshot>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct RunningSnapshot {
    pub namespace: String,
    #[serde(rename = "copied")]
    pub documents: u64,
    pub expected: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sweep {
    /// The collections, by name or by pattern.
    pub namespaces: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: Kind,
    pub message: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Starting,
    MongoDb,
    Majority,
    Kafka,
    Stalled,
    /// A problem with the checkpoint or the state directory.
    State,
    /// The daemon has been given settings that the stream does not run with.
    Settings,
}

impl Problem {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

impl Status {
    /// An empty status, sampled now.
    pub fn of(name: &str) -> Self {
        let now = u32::try_from(OffsetDateTime::now_utc().unix_timestamp()).unwrap_or(0);
        Self { name: name.to_owned(), sampled_at: Timestamp::new(now, 0).date(), ..Self::default() }
    }

    pub fn to_json(&self) -> Value {
        serde_json::to_value(self).expect("a status has only string keys")
    }
}
