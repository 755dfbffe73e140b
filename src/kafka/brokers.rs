//! One stream's connection to a real Kafka cluster. The methods block, unless they are `async`.

use std::sync::{Arc, Mutex, OnceLock};

use tokio::runtime::Handle;

use super::checkpoint::{CheckpointTopic, POOL_SETTINGS_KEY, TopicConsumer};
use super::client::{Clients, check_connectivity};
use super::cluster::View;
use super::group::{GroupMember, list_members};
use super::sink::SharedSinkState;
use super::topics::TopicAdmin;
use crate::code::Code;
use crate::config::{KafkaSettings, PoolMode, PoolSettings};
use crate::failure::{Failure, Result, Severity};
use crate::state::{Checkpoint, CheckpointTable};
use crate::telemetry::Totals;

pub struct Brokers {
    pub(super) clients: Clients,
    runtime: Handle,
    pub(super) sink_state: Arc<SharedSinkState>,
    /// The consumer is kept from one check of the claim to the next.
    pub(super) claim_reader: Mutex<Option<TopicConsumer>>,
    cluster: OnceLock<String>,
}

impl Brokers {
    /// Fails within seconds if no broker can be reached.
    pub fn connect(settings: KafkaSettings, totals: Arc<Totals>) -> Result<Arc<Self>> {
        let mut clients = Clients::new(settings);
        let round_trip = check_connectivity(&clients)?;
        // The tasks of shards share their daemon's memory, and each has a producer that sends side by side with the others.
        if clients.settings.pool.as_ref().is_none_or(|pool| pool.mode != PoolMode::Shards) {
            clients.round_trip = round_trip;
        }
        let (sink_state, runtime) = (Arc::new(SharedSinkState::new(&clients, totals)), Handle::current());
        Ok(Arc::new(Self {
            clients,
            runtime,
            sink_state,
            claim_reader: Mutex::default(),
            cluster: OnceLock::new(),
        }))
    }

    pub fn settings(&self) -> &Arc<KafkaSettings> {
        &self.clients.settings
    }

    pub fn pool_members(&self) -> Result<Vec<GroupMember>> {
        list_members(&self.clients)
    }

    pub(super) fn topic(&self) -> CheckpointTopic<'_> {
        CheckpointTopic::new(&self.clients)
    }

    /// The cluster's id with the brokers' addresses. The id alone does not identify a cluster, as some container images
    /// give every cluster the same id.
    pub fn cluster(&self) -> Result<&str> {
        if let Some(known) = self.cluster.get() {
            return Ok(known);
        }
        let id = self.topic().cluster_id()?;
        Ok(self.cluster.get_or_init(|| format!("{id}@{}", self.clients.settings.brokers)))
    }

    /// Checks that these topics, which are partitioned by a field, have the same number of partitions. A topic that
    /// does not exist yet is checked when the sink creates it.
    pub fn check_partitioned_alike(&self, topics: impl IntoIterator<Item = String>) -> Result<()> {
        if let Some(first) = self.admin()?.check_partitioned_alike(topics)? {
            self.sink_state.first_by_field.get_or_init(|| first);
        }
        Ok(())
    }

    /// Reads the checkpoints of all tasks, without changing anything or waiting for an open transaction.
    pub fn read_table(&self) -> Result<CheckpointTable> {
        if self.admin()?.partitions(&self.clients.settings.checkpoint_topic)?.is_none() {
            return Ok(CheckpointTable::default());
        }
        match self.topic().latest_checkpoint(View::Visible)? {
            split if split.is_split() => self.topic().table(View::Visible),
            unsplit => Ok(CheckpointTable { root: unsplit.checkpoint, ..CheckpointTable::default() }),
        }
    }

    /// The checkpoint of the whole stream. If the stream is split, the checkpoints of its tasks are merged.
    pub fn read_checkpoint(&self) -> Result<Option<Checkpoint>> {
        Ok(self.read_table()?.merged())
    }

    /// For `checkpoint set` and `reset`.
    pub fn write_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.admin()?.ensure_checkpoint_topic()?;
        self.check_no_pool_runs()?;
        self.topic().overwrite(checkpoint)
    }

    pub(super) fn admin(&self) -> Result<TopicAdmin> {
        TopicAdmin::new(&self.clients, self.runtime.clone())
    }

    /// The offset of the stored pool settings, if they match these. Fails if they differ and the pool still has
    /// members.
    pub fn matching_pool_settings(&self, pool_settings: &PoolSettings) -> Result<Option<i64>> {
        let Some((offset, stored)) = self.topic().last_value(POOL_SETTINGS_KEY)? else {
            return Ok(None);
        };
        match pool_settings.check_against(&stored) {
            Ok(()) => Ok(Some(offset)),
            Err(_) if list_members(&self.clients)?.is_empty() => Ok(None),
            Err(rejection) => Err(rejection),
        }
    }

    /// Guards a daemon or command that would take over the stream, or move its checkpoint, from outside a pool.
    pub fn check_no_pool_runs(&self) -> Result<()> {
        let members = match self.topic().latest_checkpoint(View::Visible) {
            Ok(latest) if latest.pooled => list_members(&self.clients)?,
            Ok(_) => self.members_before_first_checkpoint()?,
            // A corrupt checkpoint stops a pool too, and the caller reports or replaces it.
            Err(failure) if failure.severity == Severity::Corrupt => Vec::new(),
            Err(failure) => return Err(failure),
        };
        let mut daemons = Vec::from_iter(members.into_iter().map(|member| member.daemon));
        daemons.sort_unstable();
        daemons.dedup();
        if daemons.is_empty() {
            return Ok(());
        }
        Err(Failure::fatal(
            Code::PoolRunning,
            format!("a pool is running the stream {:?}: {daemons:?}", self.clients.settings.stream_name()),
            "drain its daemons first (one that was killed counts until the group's timeout), or join it with --pool",
        ))
    }

    /// A stream outside a pool needs no ACL for the group. So the group is asked only if the pool's topic shows that there
    /// has been a pool, and a refusal means that the stream is no longer meant to have one.
    fn members_before_first_checkpoint(&self) -> Result<Vec<GroupMember>> {
        if !self.admin()?.partition_counts(None)?.contains_key(&self.settings().pool_name()) {
            return Ok(Vec::new());
        }
        match list_members(&self.clients) {
            Err(failure) if failure.code == Code::KafkaUnauthorized => Ok(Vec::new()),
            listed => listed,
        }
    }
}
