//! Ends the tasks of a stream that is split by shard, so that one daemon or one task can run all of it.

use futures_util::future::try_join_all;

use super::cluster::{KafkaCluster, View};
use crate::failure::Result;
use crate::runtime::{on_own_thread, outcome_of};
use crate::sink::Sink;
use crate::state::{Checkpoint, CheckpointTable};

/// Makes one checkpoint of all. `root` must have fenced the root task, and `table` must have been read after that.
///
/// The split is marked closed first. A task that starts after that commit sees the mark and stops, and one that started
/// before it is fenced here. So no task commits after the final read. A crash on the way leaves the mark, and whoever
/// opens the stream next merges again.
pub async fn merge_tasks<K: KafkaCluster>(
    kafka: &K,
    mut root: K::Sink,
    table: CheckpointTable,
) -> Result<(K::Sink, Option<Checkpoint>)> {
    let mut closed = table.root.clone();
    if let Some(Checkpoint { task: Some(task), .. }) = &mut closed {
        task.closed = true;
    }
    let closing = on_own_thread(move || async move { root.commit(closed.as_slice()).await.map(|()| root) });
    let root = outcome_of(closing.await).await?;
    fence_tasks(kafka, &table).await?;
    Ok((root, kafka.checkpoint_table(View::Settled).await?.merged()))
}

/// It also ends their open transactions, which would hide all later checkpoints until they timed out.
pub async fn fence_tasks(kafka: &impl KafkaCluster, table: &CheckpointTable) -> Result<()> {
    let shards = table.tasks().filter(|(task, _)| !task.is_root());
    try_join_all(shards.map(|(task, _)| kafka.fence_task(&task.shard))).await.map(drop)
}
