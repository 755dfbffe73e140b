//! Makes idle shards log a noop. A `mongos` gives an event only once every shard and the config server have a later
//! entry, and by themselves they log one only every ten seconds.

use std::time::Duration;

use bson::doc;
use futures_util::StreamExt;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tracing::debug;

use super::request::{Request, StreamError};
use crate::event::Timestamp;
use crate::failure::Failure;

/// Limits the noops that a steady stream of writes causes. A stream that asks for quicker replies gets quicker noops.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
/// A write that falls among the noops cannot be told from them, and waits for the next ones.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);

pub struct NoopTrigger {
    request: Request,
    running: JoinSet<Timestamp>,
    began: Instant,
    /// The cluster time after the last noops. A later one shows that something else has been written.
    settled: Timestamp,
}

impl NoopTrigger {
    pub fn new(request: Request) -> Self {
        // Only a primary can write.
        let request = Request { read_preference: None, conditions: Vec::new(), ..request };
        Self { request, running: JoinSet::new(), began: Instant::now(), settled: Timestamp::ZERO }
    }

    /// Call it after each reply at the head of the stream. `goal` is a time that the stream has yet to pass, and waits
    /// for.
    pub fn poll(&mut self, goal: Option<Timestamp>) {
        self.settled = self.running.try_join_next().and_then(Result::ok).unwrap_or(self.settled);
        let now = self.request.server.clock().time();
        let is_urgent = now > self.settled || goal.is_some_and(|goal| goal <= now);
        let interval =
            if is_urgent { SHORTEST_INTERVAL.min(2 * self.request.idle_wait) } else { LONGEST_INTERVAL };
        if self.running.is_empty() && self.began.elapsed() >= interval {
            let request = self.request.clone();
            self.began = Instant::now();
            self.running.spawn(async move {
                if let Err(error) = bring_shards_to(&request, now).await {
                    debug!("the shards were not brought to {now}: {}", Failure::from(error).cause);
                }
                request.server.clock().time()
            });
        }
    }
}

/// A server that is asked to read after a time that it has not reached writes the noop itself. A change stream is the
/// one read that goes to all of them, and needs no further privilege.
async fn bring_shards_to(request: &Request, time: Timestamp) -> Result<(), StreamError> {
    let mut command = request.command(None);
    command.insert("readConcern", doc! { "level": "majority", "afterClusterTime": time });
    // The first reply has come with the command, so this does not wait.
    if let Some(Ok(reply)) = request.run(command, 1).await?.next().await {
        request.server.clock().advance_by_reply(reply.as_raw_document().as_bytes());
    }
    Ok(())
}
