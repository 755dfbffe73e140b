//! `optail snapshot` and `optail verify --repair` in a pool.

use tokio::sync::mpsc;

use super::daemon::PoolDaemon;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::kafka::{KafkaCluster, TableWatcher};
use crate::pipeline::{RepairRequest, Request};
use crate::snapshot::{SnapshotRequest, check_request, log_request};
use crate::source::Connector;
use crate::state::{PoolSnapshotRequest, Task};

/// While the stream is whole, only the daemon that runs its `root` task can take a request. Once it is split, any daemon
/// appends the request to the checkpoint topic, where every task finds it.
pub async fn answer<C: Connector, K: KafkaCluster>(
    request: Request,
    daemon: &PoolDaemon<C, K>,
    watcher: &K::Watcher,
    root: Option<mpsc::Sender<Request>>,
) {
    let outcome = match (watcher.look(|table| table.root_task().cloned()), root) {
        (Err(failure), _) => Err(failure),
        // The merge may have read the topic for the last time, and would then never see the request.
        (Ok(Some(task)), _) if task.closed || !daemon.splits_by_shard() => Err(Failure::transient(
            Code::DaemonBusy,
            "the pool is merging the tasks of its shards into one stream",
            "try again",
        )),
        (Ok(Some(Task { epoch, .. })), _) => append(epoch, &request, daemon).await,
        (Ok(None), Some(root)) => return drop(root.send(request).await),
        (Ok(None), None) => Err(Failure::fatal(
            Code::PoolStandby,
            "this daemon stands by, and another of its pool runs the stream",
            "ask that one; `optail status` names it",
        )),
    };
    request.answer(outcome);
}

async fn append<C: Connector, K: KafkaCluster>(
    epoch: String,
    request: &Request,
    daemon: &PoolDaemon<C, K>,
) -> Result<usize> {
    let of_epoch = PoolSnapshotRequest { epoch, ..PoolSnapshotRequest::default() };
    match request {
        Request::Snapshot(SnapshotRequest { patterns, purpose, .. }) => {
            let collections = daemon.connector.collections().await?;
            let count = check_request(&daemon.settings, &*collections, patterns, purpose).await?;
            daemon
                .kafka
                .append_request(PoolSnapshotRequest {
                    patterns: patterns.clone(),
                    purpose: purpose.clone(),
                    ..of_epoch
                })
                .await?;
            log_request(patterns);
            Ok(count)
        }
        Request::Repair(RepairRequest { repair, .. }) => {
            daemon
                .kafka
                .append_request(PoolSnapshotRequest { repair: Some(repair.clone()), ..of_epoch })
                .await?;
            Ok(repair.keys.len())
        }
    }
}
