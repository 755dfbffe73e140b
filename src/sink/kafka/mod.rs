//! The Kafka sink.
//!
//! Records go out through one idempotent producer that never gives up on a record and stops at the first one
//! refused, so each partition holds a prefix of the stream. The checkpoint follows its records into a compacted
//! topic: after they are confirmed, or for exactly-once delivery in the same transaction.

mod broker_reason;
mod claim;
mod client;
mod closing;
mod contact;
mod contents;
mod creation;
mod error;
mod ledger;
mod pool;
mod produce_retries;
mod publisher;
pub mod reader;
mod refusal;
mod rehearsal;
mod sink;
mod topic_cache;
mod topic_owners;
mod topics;
mod wire;

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use tokio::runtime::Handle;

use self::claim::{Claim, ClaimedSink};
use self::client::Clients;
use self::ledger::Ledger;
pub use self::pool::{Board, GroupEvent, PoolMember, Post, Tenure};
use self::publisher::Publisher;
use self::refusal::Refusals;
pub use self::rehearsal::{Rehearsal, TopicFacts};
use self::sink::KafkaSink;
use self::topics::TopicAdmin;
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, Register};
use crate::config::{Delivery, KafkaSettings};
use crate::failure::Result;
use crate::sink::Sink;

pub struct KafkaOutput {
    clients: Clients,
    progress: Arc<Progress>,
    runtime: Handle,
    refusals: Mutex<Refusals>,
    claim: Mutex<Option<Claim>>,
    cluster: OnceLock<String>,
    /// The first topic known to be partitioned by a field. The others must have as many partitions.
    first_by_field: OnceLock<String>,
}

impl KafkaOutput {
    pub(super) fn reach(settings: KafkaSettings, progress: Arc<Progress>) -> Result<Self> {
        let clients = Clients::new(settings);
        contact::first_contact(&clients)?;
        let refusals = Mutex::new(Refusals::new(clients.batch_bytes()));
        Ok(Self {
            clients,
            progress,
            runtime: Handle::current(),
            refusals,
            claim: Mutex::default(),
            cluster: OnceLock::new(),
            first_by_field: OnceLock::new(),
        })
    }

    pub(super) fn open(
        self: &Arc<Self>,
        vet: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<(Box<dyn Sink>, Option<Checkpoint>)> {
        let (admin, ledger) = (self.admin()?, Ledger::new(&self.clients));
        admin.ensure_checkpoint_topic()?;
        let transactional = self.clients.settings.delivery == Delivery::ExactlyOnce;
        let latest = ledger.visible_checkpoint()?;
        // After a switch of modes, the last transactional daemon must be shut out too.
        let publisher = (transactional || latest.transactional).then(|| self.transactional_publisher(None));
        let publisher = publisher.transpose()?;
        vet(latest.checkpoint.clone())?;
        if latest.pooled {
            self.check_pool_has_left()?;
        }
        let claim = self.hold_claim(&ledger)?;
        let at_least_once = |admin| -> Result<Box<dyn Sink>> {
            let sink = ClaimedSink::new(self.plain_sink(admin)?, claim, &self.clients, self.runtime.clone());
            Ok(Box::new(sink))
        };
        let Some(publisher) = publisher else {
            let copy = ledger.settled_checkpoint()?.checkpoint;
            return Ok((at_least_once(admin)?, copy));
        };
        publisher.fence_others()?;
        if latest.is_divided() {
            self.fence_units(&ledger.visible_register()?)?;
        }
        let mut sink = KafkaSink::new(Arc::clone(self), publisher, admin);
        let copy = match ledger.settled_checkpoint()? {
            divided if divided.is_divided() => self.reunite(&mut sink, ledger.settled_register()?)?,
            whole => whole.checkpoint,
        };
        Ok((if transactional { Box::new(sink) } else { at_least_once(self.admin()?)? }, copy))
    }

    /// What tells this cluster from others. The id alone does not, as some container images give all the same one.
    pub fn cluster(&self) -> Result<&str> {
        if let Some(known) = self.cluster.get() {
            return Ok(known);
        }
        let id = Ledger::new(&self.clients).cluster_id()?;
        Ok(self.cluster.get_or_init(|| format!("{id}@{}", self.clients.settings.brokers)))
    }

    pub(super) fn open_without_checkpoint(self: &Arc<Self>) -> Result<KafkaSink> {
        self.plain_sink(self.admin()?)
    }

    /// For the topics that are partitioned by a field. Those that do not exist yet are checked when they are made.
    pub fn check_partitioned_alike(&self, topics: impl IntoIterator<Item = String>) -> Result<()> {
        if let Some(first) = self.admin()?.check_partitioned_alike(topics)? {
            self.first_by_field.get_or_init(|| first);
        }
        Ok(())
    }

    /// It changes nothing, and waits for no transaction.
    pub fn read_register(&self) -> Result<Register> {
        if self.admin()?.partitions(&self.clients.settings.checkpoint_topic)?.is_none() {
            return Ok(Register::default());
        }
        match Ledger::new(&self.clients).visible_checkpoint()? {
            divided if divided.is_divided() => Ledger::new(&self.clients).visible_register(),
            whole => Ok(Register { root: whole.checkpoint, ..Register::default() }),
        }
    }

    /// Of the whole stream, also while that is divided.
    pub fn read_copy(&self) -> Result<Option<Checkpoint>> {
        Ok(self.read_register()?.whole())
    }

    /// For `checkpoint set` and `reset`.
    pub fn write_copy(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.admin()?.ensure_checkpoint_topic()?;
        self.check_pool_has_left()?;
        Ledger::new(&self.clients).overwrite(checkpoint)
    }

    fn plain_sink(self: &Arc<Self>, admin: TopicAdmin) -> Result<KafkaSink> {
        let publisher = Publisher::new(&self.clients, None, self.refusals().batch_bytes())?;
        Ok(KafkaSink::new(Arc::clone(self), publisher, admin))
    }

    /// Of one shard's unit, or else of the stream.
    fn transactional_publisher(&self, shard: Option<&str>) -> Result<Publisher> {
        let (id, batch_bytes) =
            (self.clients.settings.transactional_id(shard), self.refusals().batch_bytes());
        Publisher::new(&self.clients, Some(&id), batch_bytes)
    }

    fn hold_claim(&self, ledger: &Ledger<'_>) -> Result<Claim> {
        let mut held = self.claim.lock().unwrap_or_else(PoisonError::into_inner);
        match &mut *held {
            Some(claim) => claim.check_still_held(&self.clients).map(|()| claim.clone()),
            None => Ok(held.insert(Claim::write(ledger)?).clone()),
        }
    }

    fn admin(&self) -> Result<TopicAdmin> {
        TopicAdmin::new(&self.clients, self.runtime.clone())
    }

    fn refusals(&self) -> MutexGuard<'_, Refusals> {
        self.refusals.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
