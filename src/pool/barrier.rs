//! Keeps each document's changes in order when a migration moves it between shards that different tasks read.
//!
//! Every task reads the config server's oplog beside its own, and so meets each migration at the same time. There it
//! first commits all that came before, and only then waits until the donor's checkpoint shows that the donor has done so
//! too. A task therefore waits only for commits that depend on earlier migrations, and migrations that cross cannot
//! block each other. A crash changes nothing: the task resumes before the barrier, and reads the same checkpoints.
//!
//! If a chunk migrates during a snapshot, the donor records the unfinished collection in the checkpoint with which it
//! arrives, and the recipient takes a snapshot of the chunks that it has received.

use std::time::Duration;

use tokio::time::timeout;
use tracing::{info, warn};

use super::record_key::check_record_key;
use crate::code::Code;
use crate::config::Settings;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::kafka::TableWatcher;
use crate::oplog::{ChunkMigration, Migration};
use crate::runtime::LogThrottle;
use crate::source::Connector;
use crate::state::{
    CheckpointTable, CollectionSelector, Key, MigratedChunks, SnapshotHandoff, SnapshotPurpose, Snapshots,
    Sweeps, Task,
};

const WAIT_WORTH_A_WARNING: Duration = Duration::from_secs(5);

/// They are all in the checkpoint, which must not grow for as long as a recipient is stuck.
const MAX_OPEN_HANDOFFS: usize = 128;

pub struct Barrier<'a, C, W> {
    /// Of the entry in the config server's oplog. The task stands just before it.
    pub time: Timestamp,
    pub settings: &'a Settings,
    pub connector: &'a C,
    pub watcher: &'a W,
}

impl<C: Connector, W: TableWatcher> Barrier<'_, C, W> {
    pub async fn arrive(
        &self,
        migrations: &[Migration],
        task: &mut Task,
        snapshots: &mut Snapshots,
        sweeps: &mut Sweeps,
    ) -> Result<()> {
        self.await_room_for_handoffs(task).await?;
        // Every request that has been made so far must be known before the handoffs are worked out. A later one is
        // carried out only beyond this time, by whichever task has the documents then.
        let mut throttle = LogThrottle::default();
        while timeout(WAIT_WORTH_A_WARNING, self.watcher.catch_up()).await.ok().transpose()?.is_none() {
            if throttle.is_due() {
                warn!(
                    code = %Code::TaskWaitsForKafka,
                    "waiting at a migration for Kafka, or for the open transaction of a daemon that has died"
                );
            }
        }
        self.watcher.look(|table| table.update_task(task, snapshots, sweeps))?;
        if !migrations.iter().all(|migration| matches!(migration, Migration::Chunk(_))) {
            check_record_key(self.settings, self.connector.deployment().collections_sharded_beyond_id())
                .await?;
        }
        for migration in migrations {
            let handoff = self.handoff(migration, &task.shard, snapshots).await?;
            // After a restart the task may have been here before.
            task.handoffs.extend(handoff.filter(|handoff| !task.handoffs.contains(handoff)));
        }
        task.barrier = Some(self.time);
        Ok(())
    }

    pub async fn pass(&self, migrations: &[Migration], task: &Task, snapshots: &mut Snapshots) -> Result<()> {
        let time = self.time;
        for migration in migrations.iter().filter(|migration| migration.may_go_to(&task.shard)) {
            let purpose = format!("to reach the migration at {time}");
            wait_for_shards(self.watcher, &purpose, |table| table.awaited(migration.donor(), time)).await?;
        }
        self.watcher.look(|table| {
            for handoff in table.handoffs().filter(|it| it.at == time && it.is_for(&task.shard)) {
                snapshots.add_once_for(
                    handoff.purpose.clone(),
                    handoff.selector.clone(),
                    handoff.only.clone(),
                );
            }
        })
    }

    /// Only earlier barriers are waited for, and a recipient can pass those without any more help from this task.
    async fn await_room_for_handoffs(&self, Task { handoffs, .. }: &Task) -> Result<()> {
        let Some(oldest) =
            handoffs.first().filter(|it| handoffs.len() >= MAX_OPEN_HANDOFFS && it.at < self.time)
        else {
            return Ok(());
        };
        let purpose = format!("to take on the snapshots that were handed off at {}", oldest.at);
        // A recipient that has yet to acknowledge it has not arrived here either, which gives its name for the log.
        wait_for_shards(self.watcher, &purpose, |table| {
            table.awaited(oldest.recipient.as_deref(), self.time).filter(|_| !table.is_acknowledged(oldest))
        })
        .await
    }

    /// What the recipient must snapshot, because this task's shard no longer has it.
    async fn handoff(
        &self,
        migration: &Migration,
        shard: &str,
        snapshots: &mut Snapshots,
    ) -> Result<Option<SnapshotHandoff>> {
        let to_all = |selector, only, purpose| SnapshotHandoff {
            at: self.time,
            recipient: None,
            selector,
            only,
            purpose,
        };
        Ok(match migration {
            _ if !snapshots.is_busy() => None,
            Migration::Chunk(chunk) if chunk.recipient != shard && migration.concerns(shard) => {
                self.chunk_handoff(chunk, snapshots).await?
            }
            Migration::Collection(name) if snapshots.is_pending(name) => {
                let purpose = snapshots.purpose_for(name);
                snapshots.note_drop(name);
                Some(to_all(CollectionSelector::Named(name.clone()), None, purpose))
            }
            // The database's sharded collections stay where they are, and so have no chunk from this time.
            Migration::Database(name) => name.parse().ok().map(|all| {
                to_all(
                    CollectionSelector::Matching(vec![all]),
                    Some(MigratedChunks::new(self.time, None)),
                    SnapshotPurpose::Whole,
                )
            }),
            _ => None,
        })
    }

    async fn chunk_handoff(
        &self,
        chunk: &ChunkMigration,
        snapshots: &mut Snapshots,
    ) -> Result<Option<SnapshotHandoff>> {
        snapshots.note_chunk_departure(&Key(chunk.collection.clone()), &Key(chunk.max.clone()));
        let name = self.connector.deployment().collection_name(&chunk.collection, self.time).await?;
        Ok(name.filter(|name| snapshots.is_pending(name)).map(|name| SnapshotHandoff {
            at: self.time,
            recipient: Some(chunk.recipient.clone()),
            purpose: snapshots.purpose_for(&name),
            selector: CollectionSelector::Named(name),
            only: Some(MigratedChunks::new(chunk.since, Some(Key(chunk.max.clone())))),
        }))
    }
}

/// Returns once `awaited` names no shard.
pub async fn wait_for_shards(
    watcher: &impl TableWatcher,
    purpose: &str,
    awaited: impl Fn(&CheckpointTable) -> Option<&str>,
) -> Result<()> {
    let mut throttle = LogThrottle::default();
    loop {
        match timeout(WAIT_WORTH_A_WARNING, watcher.wait_for(|table| awaited(table).is_none())).await {
            Ok(waited) => {
                if throttle.clear() {
                    info!(code = %Code::ShardRecovered, "no other shard holds this one up any more");
                }
                return waited;
            }
            Err(_) if throttle.is_due() => watcher.look(|table| {
                warn!(
                    code = %Code::TaskWaitsForShard,
                    "waiting for shard {:?} {purpose}; `optail status` shows its owner",
                    awaited(table).unwrap_or_default()
                );
            })?,
            Err(_) => {}
        }
    }
}
