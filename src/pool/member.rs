//! A daemon's time in the pool: it enters, follows the group's assignments, and leaves.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tracing::{debug, info};

use super::daemon::PoolDaemon;
use super::requests::answer;
use super::supervisor::TaskSupervisor;
use crate::code::Code;
use crate::config::PoolSettings;
use crate::failure::{Failure, Result};
use crate::kafka::{GroupEvent, GroupEvents, KafkaCluster, TableWatcher};
use crate::pipeline::Request;
use crate::runtime::{Shutdown, retrying};
use crate::source::Connector;
use crate::state::{Checkpoint, CheckpointTable};

/// How soon a new shard's task starts, and a finished one is stopped.
const RECONCILE_INTERVAL: Duration = Duration::from_millis(100);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const REQUEST_REMOVAL_INTERVAL: Duration = Duration::from_secs(2);

pub struct PoolMember<C, K: KafkaCluster> {
    daemon: Arc<PoolDaemon<C, K>>,
    watcher: K::Watcher,
    /// The whole stream's checkpoint, as it was last saved in the state directory.
    saved: Option<Checkpoint>,
}

impl<C: Connector, K: KafkaCluster> PoolMember<C, K> {
    /// Waits out any outage, but not a pool that has other settings.
    pub async fn enter(daemon: PoolDaemon<C, K>) -> Result<Self> {
        let saved = daemon.local.load().ok().flatten();
        let attempt = async || match enter(&daemon, saved.clone()).await {
            Err(failure) if failure.code != Code::PoolSettingsPending => Err(failure),
            settled => Ok(settled),
        };
        let watcher = retrying(true, attempt).await??;
        Ok(Self { daemon: Arc::new(daemon), watcher, saved })
    }

    pub fn watcher(&self) -> &K::Watcher {
        &self.watcher
    }

    /// Returns on request, or with a failure that is not transient.
    pub async fn run(
        mut self,
        weight: u8,
        requests: &mut mpsc::Receiver<Request>,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let (kafka, name) = (self.daemon.kafka.clone(), &self.daemon.name);
        let (group, mut events) = kafka.join_group(name, weight)?;
        info!(code = %Code::PoolJoined, "joined the pool as {name:?}, and waiting for work");

        let mut supervisor = TaskSupervisor::new(Arc::clone(&self.daemon), self.watcher.clone());
        let worked = shutdown.unless_requested(self.work(&mut supervisor, &mut events, requests)).await;
        // The tasks commit before the others hear that this daemon has left, so their new owners repeat no work.
        let stopped = supervisor.stop_all(shutdown).await;
        drop(events);
        tokio::select! {
            biased;
            () = kafka.leave_group(group) => info!(code = %Code::PoolLeft, "left the pool"),
            () = shutdown.aborted() => {}
        }
        worked.unwrap_or(Ok(())).and(stopped).and_then(|()| self.save_merged())
    }

    /// Returns only with a failure.
    async fn work(
        &mut self,
        supervisor: &mut TaskSupervisor<C, K>,
        events: &mut GroupEvents<K::Lease>,
        requests: &mut mpsc::Receiver<Request>,
    ) -> Result<()> {
        let (daemon, watcher) = (Arc::clone(&self.daemon), self.watcher.clone());
        let [mut reconciling, mut saving] = [RECONCILE_INTERVAL, SAVE_INTERVAL].map(|period| {
            let mut interval = tokio::time::interval(period);
            interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            interval
        });
        let (mut removing, mut answering) =
            (pin!(keep_removing_requests(&daemon.kafka, &watcher)), FuturesUnordered::new());
        loop {
            tokio::select! {
                biased;
                Some(event) = events.recv() => match event {
                    GroupEvent::Assigned { slot, lease } => supervisor.assign(slot, lease),
                    GroupEvent::Revoked { slots, are_lost, released } => {
                        supervisor.revoke(&slots, are_lost).await?;
                        drop(released);
                    }
                    GroupEvent::TopicMissing => {
                        let slots = watcher.look(CheckpointTable::slots)?;
                        retrying(true, || daemon.kafka.ensure_slots(slots)).await?;
                    }
                    GroupEvent::Failed(failure) => return Err(failure),
                },
                Some(request) = requests.recv() => answering.push(answer(request, &daemon, &watcher, supervisor.root_requests())),
                Some(()) = answering.next() => {}
                _ = saving.tick() => self.save_merged()?,
                _ = reconciling.tick() => {}
                never = &mut removing => match never {},
            }
            supervisor.reconcile().await?;
        }
    }

    /// The pool does not need it. It serves `checkpoint show`, and limits the damage if the checkpoint topic is deleted.
    fn save_merged(&mut self) -> Result<()> {
        let merged = self.watcher.look(CheckpointTable::merged)?;
        if let Some(checkpoint) = merged.as_ref().filter(|_| merged != self.saved) {
            self.daemon.local.save(checkpoint)?;
            self.daemon.progress.set_checkpoint(merged.clone());
            self.saved = merged;
        }
        Ok(())
    }
}

async fn enter<C: Connector, K: KafkaCluster>(
    daemon: &PoolDaemon<C, K>,
    local: Option<Checkpoint>,
) -> Result<K::Watcher> {
    let PoolDaemon { settings, connector, kafka, .. } = daemon;
    let shards =
        if daemon.splits_by_shard() { connector.deployment().listed_shards().await?.len() } else { 0 };
    // A daemon of another deployment must not get as far as storing the pool's settings.
    let in_kafka = kafka.merged_checkpoint().await?;
    let chosen = Checkpoint::choose(local, in_kafka.clone());
    connector
        .deployment()
        .check_identity_or_restore(&chosen.clone().unwrap_or_default(), settings.on_history_lost)?;
    if let Some(moved_here) = chosen.filter(|chosen| in_kafka.is_some_and(|in_kafka| in_kafka != *chosen)) {
        kafka.overwrite_checkpoint(moved_here).await.map_err(too_late_to_move)?;
    }
    kafka.enter_pool(PoolSettings::of(settings), shards.max(1) as i32).await
}

fn too_late_to_move(failure: Failure) -> Failure {
    if failure.is_transient() {
        return failure;
    }
    Failure::fatal(
        Code::CheckpointMoveConflict,
        format!(
            "the checkpoint was moved by hand in this state directory alone, and cannot be passed on: {}",
            failure.cause
        ),
        "to keep the move, drain the pool and start this daemon first; to give it up, delete this state directory",
    )
}

/// Any daemon may do it, and two at once do no harm.
async fn keep_removing_requests<K: KafkaCluster>(kafka: &K, watcher: &K::Watcher) -> Infallible {
    loop {
        sleep(REQUEST_REMOVAL_INTERVAL).await;
        if let Err(failure) = kafka.remove_served_requests(watcher).await {
            debug!("snapshot requests that have been served are kept for now: {}", failure.cause);
        }
    }
}
