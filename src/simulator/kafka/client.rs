//! Kafka as one daemon reaches it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::broker::{KafkaModel, ProducerId, TopicRecord, TopicView};
use super::group::{GroupModel, SimLease, take_part};
use super::published::SimTopics;
use super::sink::SimKafkaSink;
use super::watcher::SimWatcher;
use crate::code::Code;
use crate::config::{PoolMode, PoolSettings};
use crate::failure::{Failure, Result};
use crate::kafka::{
    Claim, ClaimStatus, GroupEvents, KafkaCluster, LatestCheckpoint, TableWatcher, View,
    transaction_still_open,
};
use crate::simulator::link::Link;
use crate::simulator::world::{PlantedBug, Service};
use crate::sink::ReadBack;
use crate::state::{Checkpoint, CheckpointTable, PoolSnapshotRequest};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct SimKafka {
    pub link: Link,
    pub mode: PoolMode,
}

impl SimKafka {
    async fn ask<T>(&self, serve: impl FnOnce(&mut KafkaModel) -> T) -> Result<T> {
        self.link
            .call(Service::Kafka, REQUEST_TIMEOUT, KafkaModel::reachability, |world| serve(&mut world.kafka))
            .await
    }

    async fn append(&self, record: TopicRecord) -> Result<()> {
        self.ask(|kafka| kafka.produce(None, Vec::new(), vec![record])).await?
    }

    async fn read(&self, view: View) -> Result<TopicView> {
        if view == View::Settled {
            let (end, deadline) =
                (self.ask(|kafka| kafka.end_offset()).await?, Instant::now() + REQUEST_TIMEOUT);
            while self.ask(|kafka| kafka.stable_offset()).await? < end {
                if Instant::now() > deadline {
                    return Err(transaction_still_open("checkpoints"));
                }
                sleep(Duration::from_millis(100)).await;
            }
        }
        self.ask(|kafka| kafka.read()).await
    }
}

impl KafkaCluster for SimKafka {
    type Sink = SimKafkaSink;
    type Producer = ProducerId;
    type Watcher = SimWatcher;
    /// The id of the daemon's one member.
    type Group = Arc<Mutex<Option<u32>>>;
    type Lease = SimLease;

    async fn cluster_id(&self) -> Result<String> {
        Ok("model".to_owned())
    }

    async fn create_checkpoint_topic(&self) -> Result<()> {
        self.ask(|_| ()).await
    }

    async fn check_checkpoint_topic(&self) -> Result<()> {
        self.ask(|_| ()).await
    }

    async fn latest_checkpoint(&self, view: View) -> Result<LatestCheckpoint> {
        let TopicView { table, transactional, pooled, .. } = self.read(view).await?;
        Ok(LatestCheckpoint { checkpoint: table.root, transactional, pooled })
    }

    async fn checkpoint_table(&self, view: View) -> Result<CheckpointTable> {
        Ok(self.read(view).await?.table)
    }

    async fn merged_checkpoint(&self) -> Result<Option<Checkpoint>> {
        Ok(self.read(View::Visible).await?.table.merged())
    }

    async fn overwrite_checkpoint(&self, _: Checkpoint) -> Result<()> {
        unreachable!("nobody moves a checkpoint by hand in the model")
    }

    async fn write_claim(&self) -> Result<Claim> {
        let checked_at = Instant::now();
        let write = self.ask(|kafka| {
            let offset = kafka.end_offset() as i64;
            let claim =
                Claim { token: offset.to_string(), checked_to: offset + 1, last_record: None, checked_at };
            kafka.produce(None, Vec::new(), vec![TopicRecord::Claim(claim.token.clone())]).map(|()| claim)
        });
        write.await?
    }

    async fn check_claim(&self, claim: Claim) -> Result<ClaimStatus> {
        let claim = Claim { checked_at: Instant::now(), ..claim };
        let is_newest = self.ask(|kafka| kafka.latest_claim() == Some(&claim.token)).await?;
        Ok(if is_newest { ClaimStatus::Newest(claim) } else { ClaimStatus::Superseded })
    }

    async fn producer(&self, shard: Option<&str>) -> Result<ProducerId> {
        self.ask(|_| ProducerId { transactional_id: shard.map(str::to_owned), epoch: 0 }).await
    }

    async fn fence(&self, producer: ProducerId) -> Result<ProducerId> {
        let fences = self.link.world.with(|world| world.planted_bug != Some(PlantedBug::MissedFence));
        self.ask(|kafka| kafka.init_transactions(producer.transactional_id, fences)).await
    }

    async fn fence_task(&self, shard: &str) -> Result<()> {
        self.fence(self.producer(Some(shard)).await?).await.map(drop)
    }

    async fn sink(&self, producer: Option<ProducerId>) -> Result<SimKafkaSink> {
        Ok(SimKafkaSink::new(self.link.clone(), producer, self.mode != PoolMode::Off))
    }

    fn read_back(&self) -> Arc<dyn ReadBack> {
        Arc::new(SimTopics(self.link.clone()))
    }

    async fn check_no_pool_runs(&self) -> Result<()> {
        self.ask(|kafka| require_no_other_pool(&mut kafka.group, PoolMode::Off)).await?
    }

    async fn enter_pool(&self, _: PoolSettings, slots: i32) -> Result<SimWatcher> {
        let enter = self.ask(|kafka| {
            require_no_other_pool(&mut kafka.group, self.mode)?;
            kafka.group.mode = Some(self.mode);
            kafka.group.ensure_slots(slots);
            Ok(kafka.read())
        });
        enter.await?.map(|view| SimWatcher::follow(self.link.clone(), view))
    }

    async fn ensure_slots(&self, slots: i32) -> Result<()> {
        self.ask(|kafka| kafka.group.ensure_slots(slots)).await
    }

    fn join_group(&self, _: &str, _: u8) -> Result<(Self::Group, GroupEvents<SimLease>)> {
        let ((sender, events), member) = (mpsc::unbounded_channel(), Arc::default());
        tokio::task::spawn_local(take_part(self.link.clone(), sender, Arc::clone(&member)));
        Ok((member, events))
    }

    async fn leave_group(&self, member: Self::Group) {
        let member = *member.lock().unwrap();
        drop(self.ask(|kafka| kafka.group.members.retain(|&id, _| Some(id) != member)).await);
    }

    async fn confirm_lease(&self, lease: &SimLease) -> Result<()> {
        let is_member = self.ask(|kafka| {
            kafka.group.expire_members();
            kafka.group.members.contains_key(&lease.member)
        });
        if is_member.await? && !lease.is_over.load(Ordering::Relaxed) {
            return Ok(());
        }
        Err(Failure::transient(Code::TaskUnconfirmed, "the group does not confirm the lease", "wait"))
    }

    async fn append_request(&self, request: PoolSnapshotRequest) -> Result<()> {
        self.append(TopicRecord::Request(request)).await
    }

    async fn remove_served_requests(&self, watcher: &SimWatcher) -> Result<()> {
        let served = |table: &CheckpointTable| {
            Vec::from_iter(table.requests.keys().copied().filter(|&it| table.has_served(it)))
        };
        for offset in watcher.look(served)? {
            self.append(TopicRecord::RequestRemoved(offset)).await?;
        }
        Ok(())
    }
}

fn require_no_other_pool(group: &mut GroupModel, mode: PoolMode) -> Result<()> {
    group.expire_members();
    if group.members.is_empty() || group.mode == Some(mode) {
        return Ok(());
    }
    Err(Failure::fatal(
        Code::PoolRunning,
        "a pool of another mode still has members",
        "wait for their timeout",
    ))
}
