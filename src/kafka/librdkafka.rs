//! [`KafkaCluster`] on real brokers. librdkafka blocks, so each call goes to a thread of its own.

use std::sync::{Arc, PoisonError};

use rdkafka::consumer::Consumer;

use super::brokers::Brokers;
use super::checkpoint::{CheckpointWatcher, Isolation, POOL_SETTINGS_KEY, topic_deleted};
use super::cluster::{Claim, ClaimStatus, GroupEvents, KafkaCluster, LatestCheckpoint, View};
use super::group::{Group, Lease};
use super::sink::{KafkaSink, RecordProducer};
use super::topics::KafkaReadBack;
use crate::config::PoolSettings;
use crate::failure::Result;
use crate::runtime::blocking;
use crate::sink::ReadBack;
use crate::state::{Checkpoint, CheckpointTable, PoolSnapshotRequest};

impl KafkaCluster for Arc<Brokers> {
    type Sink = KafkaSink;
    type Producer = RecordProducer;
    type Watcher = CheckpointWatcher;
    type Group = Group;
    type Lease = Arc<Lease>;

    async fn cluster_id(&self) -> Result<String> {
        on(self, |brokers| brokers.cluster().map(str::to_owned)).await
    }

    async fn create_checkpoint_topic(&self) -> Result<()> {
        on(self, |brokers| brokers.admin()?.ensure_checkpoint_topic()).await
    }

    async fn check_checkpoint_topic(&self) -> Result<()> {
        on(self, |brokers| {
            let topic = &brokers.settings().checkpoint_topic;
            brokers.admin()?.partitions(topic)?.map(drop).ok_or_else(|| topic_deleted(topic))
        })
        .await
    }

    async fn latest_checkpoint(&self, view: View) -> Result<LatestCheckpoint> {
        on(self, move |brokers| brokers.topic().latest_checkpoint(view)).await
    }

    async fn checkpoint_table(&self, view: View) -> Result<CheckpointTable> {
        on(self, move |brokers| brokers.topic().table(view)).await
    }

    async fn merged_checkpoint(&self) -> Result<Option<Checkpoint>> {
        on(self, Brokers::read_checkpoint).await
    }

    async fn overwrite_checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        on(self, move |brokers| brokers.write_checkpoint(&checkpoint)).await
    }

    async fn write_claim(&self) -> Result<Claim> {
        on(self, |brokers| brokers.topic().write_claim()).await
    }

    async fn check_claim(&self, claim: Claim) -> Result<ClaimStatus> {
        on(self, |brokers| {
            let (topic, mut kept) =
                (brokers.topic(), brokers.claim_reader.lock().unwrap_or_else(PoisonError::into_inner));
            // A reader that has failed is not kept, as it may have a long queue of old errors.
            let reader = kept.take().map_or_else(|| topic.reader(Isolation::Uncommitted), Ok)?;
            let checked = topic.check_claim(&reader, claim)?;
            // A consumer that stayed assigned would go on fetching a hundred times a second.
            *kept = reader.unassign().ok().map(|()| reader);
            Ok(checked)
        })
        .await
    }

    async fn producer(&self, shard: Option<&str>) -> Result<RecordProducer> {
        let id = self.settings().transactional_id(shard);
        on(self, move |brokers| producer(brokers, Some(&id))).await
    }

    async fn fence(&self, producer: RecordProducer) -> Result<RecordProducer> {
        blocking(move || producer.fence_others().map(|()| producer)).await
    }

    async fn fence_task(&self, shard: &str) -> Result<()> {
        let id = self.settings().transactional_id(Some(shard));
        on(self, move |brokers| producer(brokers, Some(&id))?.fence_others()).await
    }

    async fn sink(&self, transactional: Option<RecordProducer>) -> Result<KafkaSink> {
        on(self, |brokers| {
            let producer = transactional.map_or_else(|| producer(brokers, None), Ok)?;
            Ok(KafkaSink::new(
                brokers.clients.clone(),
                Arc::clone(&brokers.sink_state),
                producer,
                brokers.admin()?,
            ))
        })
        .await
    }

    fn read_back(&self) -> Arc<dyn ReadBack> {
        Arc::new(KafkaReadBack(Arc::clone(self.settings())))
    }

    async fn check_no_pool_runs(&self) -> Result<()> {
        on(self, Brokers::check_no_pool_runs).await
    }

    /// The first daemon of a pool stores the settings.
    async fn enter_pool(&self, settings: PoolSettings, slots: i32) -> Result<CheckpointWatcher> {
        on(self, move |brokers| {
            let admin = brokers.admin()?;
            admin.ensure_checkpoint_topic()?;
            admin.ensure_pool_topic(slots)?;
            let offset = match brokers.matching_pool_settings(&settings)? {
                Some(offset) => offset,
                None => brokers.topic().append(POOL_SETTINGS_KEY, &settings.encode())?,
            };
            CheckpointWatcher::start(&brokers.clients, settings, offset)
        })
        .await
    }

    async fn ensure_slots(&self, slots: i32) -> Result<()> {
        on(self, move |brokers| brokers.admin()?.ensure_pool_topic(slots)).await
    }

    fn join_group(&self, daemon: &str, weight: u8) -> Result<(Group, GroupEvents<Arc<Lease>>)> {
        Group::join(&self.clients, daemon, weight)
    }

    async fn leave_group(&self, group: Group) {
        blocking(move || group.leave()).await;
    }

    async fn confirm_lease(&self, lease: &Arc<Lease>) -> Result<()> {
        let lease = Arc::clone(lease);
        blocking(move || lease.confirm()).await
    }

    async fn append_request(&self, request: PoolSnapshotRequest) -> Result<()> {
        on(self, move |brokers| brokers.topic().append_request(&request)).await
    }

    async fn remove_served_requests(&self, watcher: &CheckpointWatcher) -> Result<()> {
        let served = watcher.served_requests();
        on(self, move |brokers| brokers.topic().remove(&served)).await
    }
}

fn on<T: Send + 'static>(
    brokers: &Arc<Brokers>,
    call: impl FnOnce(&Brokers) -> T + Send + 'static,
) -> impl Future<Output = T> {
    let brokers = Arc::clone(brokers);
    blocking(move || call(&brokers))
}

fn producer(brokers: &Brokers, transactional_id: Option<&str>) -> Result<RecordProducer> {
    let batching = brokers.sink_state.rejections().batching();
    RecordProducer::new(&brokers.clients, transactional_id, batching)
}
