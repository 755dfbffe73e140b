//! Kafka as the output of a daemon outside a pool.
//!
//! Invariant: only the daemon with the latest claim starts a producer. Kafka fences a transactional producer in favour
//! of whichever started last, and after an outage a producer must start anew. So a daemon that woke from a freeze would
//! fence its successor, if it did not look for a later claim first.
//!
//! Invariant: the daemon never runs beside a pool. It claims the stream and then looks for the pool's members, and a pool
//! gets a member and then claims the stream. So one of the two always finds the other.

use std::sync::Arc;

use tokio::time::Instant;

use super::claim::{ClaimedSink, MAX_TIME_UNCHECKED, taken_over};
use super::cluster::{Claim, ClaimStatus, KafkaCluster, LatestCheckpoint, View};
use super::fencing::{fence_tasks, merge_tasks};
use crate::code::Code;
use crate::config::{Delivery, KafkaSettings};
use crate::failure::Result;
use crate::sink::{OpenedOutput, Output};
use crate::state::Checkpoint;

pub struct KafkaOutput<K> {
    kafka: K,
    settings: Arc<KafkaSettings>,
    /// It is written by the first session. Later ones only check it, unless it has been deleted with its topic.
    claim: Option<Claim>,
    overlap_ends: Option<Instant>,
}

impl<K: KafkaCluster> KafkaOutput<K> {
    pub fn new(kafka: K, settings: Arc<KafkaSettings>) -> Self {
        Self { kafka, settings, claim: None, overlap_ends: None }
    }

    async fn hold_claim(&mut self, latest: &LatestCheckpoint) -> Result<Claim> {
        if let Some(claim) = self.claim.clone() {
            match self.kafka.check_claim(claim).await? {
                ClaimStatus::Newest(claim) => {
                    self.check_no_pool_has_come(latest).await?;
                    return Ok(self.claim.insert(claim).clone());
                }
                ClaimStatus::Superseded => return Err(taken_over(self.settings.stream_name())),
                ClaimStatus::Deleted => {}
            }
        }
        // A daemon that is going to be refused must not displace an older one with its claim.
        self.kafka.check_no_pool_runs().await?;
        let claim = self.kafka.write_claim().await?;
        self.kafka.check_no_pool_runs().await?;
        // Even an empty topic may have an older daemon, whose records were deleted with the topic before it.
        self.overlap_ends = Some(Instant::now() + MAX_TIME_UNCHECKED);
        Ok(self.claim.insert(claim).clone())
    }

    /// A pool may have yet to write its claim, and one of the first release writes none.
    async fn check_no_pool_has_come(&self, latest: &LatestCheckpoint) -> Result<()> {
        if !latest.pooled {
            return Ok(());
        }
        self.kafka.check_no_pool_runs().await.map_err(|failure| match failure.code {
            Code::PoolRunning => taken_over(self.settings.stream_name()),
            _ => failure,
        })
    }
}

impl<K: KafkaCluster> Output for KafkaOutput<K> {
    type Sink = ClaimedSink<K::Sink>;

    async fn open(
        &mut self,
        check: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<OpenedOutput<Self::Sink>> {
        let (kafka, is_exactly_once) = (self.kafka.clone(), self.settings.delivery == Delivery::ExactlyOnce);
        kafka.create_checkpoint_topic().await?;
        let latest = kafka.latest_checkpoint(View::Visible).await?;
        // After a change to at-least-once delivery, the last transactional daemon must be shut out too.
        let producer = match is_exactly_once || latest.transactional {
            true => Some(kafka.producer(None).await?),
            false => None,
        };
        check(latest.checkpoint.clone())?;
        let claim = self.hold_claim(&latest).await?;

        let mut fenced = None;
        if let Some(producer) = producer {
            let producer = kafka.fence(producer).await?;
            if latest.is_split() {
                fence_tasks(&kafka, &kafka.checkpoint_table(View::Visible).await?).await?;
            }
            fenced = Some(kafka.sink(Some(producer)).await?);
        }
        let settled = kafka.latest_checkpoint(View::Settled).await?;
        let (fenced, checkpoint) = match fenced {
            Some(root) if settled.is_split() => {
                let (root, merged) =
                    merge_tasks(&kafka, root, kafka.checkpoint_table(View::Settled).await?).await?;
                (Some(root), merged)
            }
            fenced => (fenced, settled.checkpoint),
        };
        let sink = match fenced.filter(|_| is_exactly_once) {
            Some(sink) => ClaimedSink::fenced(sink),
            None => ClaimedSink::watching(
                kafka.sink(None).await?,
                kafka.clone(),
                claim,
                Arc::clone(&self.settings),
            ),
        };
        let (cluster, read_back) = (Some(kafka.cluster_id().await?), Some(kafka.read_back()));
        Ok(OpenedOutput { sink, checkpoint, cluster, overlap_ends: self.overlap_ends, read_back })
    }
}
