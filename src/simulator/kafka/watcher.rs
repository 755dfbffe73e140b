use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::Notify;

use super::broker::{KafkaModel, TopicView};
use crate::failure::Result;
use crate::kafka::TableWatcher;
use crate::simulator::link::Link;
use crate::simulator::mongo::LATEST;
use crate::simulator::world::{PlantedBug, Service, WorldState};
use crate::state::CheckpointTable;

/// A daemon's view of the checkpoint topic, which lags by the network's delay.
#[derive(Clone)]
pub struct SimWatcher {
    link: Link,
    shared: Arc<(Mutex<TopicView>, Arc<Notify>)>,
}

impl SimWatcher {
    pub fn follow(link: Link, view: TopicView) -> Self {
        let watcher = Self { link, shared: Arc::new((Mutex::new(view), Arc::default())) };
        let Self { link, shared } = watcher.clone();
        tokio::task::spawn_local(async move {
            loop {
                let fetch = |world: &mut WorldState| {
                    world.kafka.read_on(&mut shared.0.lock().unwrap());
                    Arc::clone(&world.kafka.changed).notified_owned()
                };
                let changed = link.call_until_answered(Service::Kafka, KafkaModel::reachability, fetch).await;
                shared.1.notify_waiters();
                changed.await;
            }
        });
        watcher
    }

    async fn wait_for_view(&self, mut holds: impl FnMut(&TopicView) -> bool) {
        loop {
            let changed = self.shared.1.notified();
            if holds(&self.shared.0.lock().unwrap()) {
                return;
            }
            changed.await;
        }
    }
}

impl TableWatcher for SimWatcher {
    fn look<T>(&self, at: impl FnOnce(&CheckpointTable) -> T) -> Result<T> {
        Ok(at(&self.shared.0.lock().unwrap().table))
    }

    async fn wait_for(&self, mut holds: impl FnMut(&CheckpointTable) -> bool) -> Result<()> {
        let skips_barriers =
            self.link.world.with(|world| world.planted_bug == Some(PlantedBug::SkippedBarrier));
        self.wait_for_view(|view| {
            if skips_barriers { holds(&past_every_barrier(view.table.clone())) } else { holds(&view.table) }
        })
        .await;
        Ok(())
    }

    async fn catch_up(&self) -> Result<()> {
        let ask =
            self.link.call(Service::Kafka, Duration::from_secs(10), KafkaModel::reachability, |world| {
                world.kafka.end_offset()
            });
        let end = ask.await?;
        self.wait_for_view(|view| view.through >= end).await;
        Ok(())
    }
}

fn past_every_barrier(mut table: CheckpointTable) -> CheckpointTable {
    table
        .shards
        .values_mut()
        .flat_map(|checkpoint| &mut checkpoint.task)
        .for_each(|task| task.barrier = Some(LATEST));
    table
}
