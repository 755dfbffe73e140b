//! `optail snapshot` in a pool.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tracing::{debug, info};

use crate::checkpoint::CopyRequest;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::pipeline::{SnapshotRequest, Stream, blocking, vet_request};
use crate::sink::{Board, KafkaOutput};

const REMOVAL_INTERVAL: Duration = Duration::from_secs(2);

/// While the stream is whole, only the daemon that runs its `root` can take a request.
pub async fn answer(
    request: SnapshotRequest,
    daemon: Arc<Stream>,
    kafka: Arc<KafkaOutput>,
    board: Board,
    root: Option<mpsc::Sender<SnapshotRequest>>,
) {
    let division = board.look(|register| register.division().map(|root| root.division.clone()));
    let outcome = match (division, root) {
        (Err(failure), _) => Err(failure),
        (Ok(Some(division)), _) => {
            post(CopyRequest { division, patterns: request.patterns }, &daemon, kafka).await
        }
        (Ok(None), Some(root)) => return drop(root.send(request).await),
        (Ok(None), None) => Err(Failure::fatal(
            Code::PoolStandby,
            "this daemon stands by, and another of its pool runs the stream",
            "ask that one; `optail status` names it",
        )),
    };
    drop(request.reply.send(outcome));
}

/// Any daemon may do it, and two at once do no harm.
pub async fn keep_removing_served(kafka: &Arc<KafkaOutput>, board: &Board) -> Infallible {
    loop {
        tokio::time::sleep(REMOVAL_INTERVAL).await;
        let (kafka, served) = (Arc::clone(kafka), board.served_requests());
        if let Err(failure) = blocking(move || kafka.remove_requests(&served)).await {
            debug!("snapshot requests that have been served are kept for now: {}", failure.cause);
        }
    }
}

/// Every unit finds it in the checkpoint topic.
async fn post(request: CopyRequest, daemon: &Stream, kafka: Arc<KafkaOutput>) -> Result<usize> {
    let (config_server, _) = daemon.deployment.topology_of(&[]).await?;
    let collections = vet_request(daemon, &config_server, &request.patterns).await?;
    let patterns = Vec::from_iter(request.patterns.iter().map(|pattern| pattern.as_str().to_owned()));
    blocking(move || kafka.post_request(&request)).await?;
    info!(code = %Code::SnapshotRequested, "asked to copy {patterns:?}");
    Ok(collections)
}
