//! `optail snapshot`. A request is checked, becomes a job, and is confirmed once a committed checkpoint holds the job.

use std::sync::Arc;

use tokio::sync::oneshot;
use tracing::info;

use super::collections::Collections;
use super::jobs::reason_to_skip;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Collection, Namespace, Pattern};
use crate::failure::{Failure, Result};
use crate::matcher::MatchExpression;
use crate::runtime::BackgroundWork;
use crate::state::{CollectionSelector, SnapshotPurpose, Snapshots};

pub struct SnapshotRequest {
    pub patterns: Vec<Pattern>,
    pub purpose: SnapshotPurpose,
    /// Takes the number of collections that will get a snapshot.
    pub reply: oneshot::Sender<Result<usize>>,
}

pub struct Requests {
    settings: Arc<Settings>,
    collections: Arc<dyn Collections>,
    checks: BackgroundWork<(SnapshotRequest, Result<usize>)>,
}

/// A request whose job is only in memory so far.
pub struct Accepted {
    patterns: Vec<Pattern>,
    reply: oneshot::Sender<Result<usize>>,
    collections: usize,
}

impl Requests {
    pub fn new(settings: Arc<Settings>, collections: Arc<dyn Collections>) -> Self {
        Self { settings, collections, checks: BackgroundWork::default() }
    }

    pub fn submit(&mut self, request: SnapshotRequest) {
        let (settings, collections) = (Arc::clone(&self.settings), Arc::clone(&self.collections));
        self.checks.spawn(async move {
            let matches = check_request(&settings, &*collections, &request.patterns, &request.purpose).await;
            (request, matches)
        });
    }

    pub async fn any_checked(&mut self) {
        self.checks.any_done().await;
    }

    /// Adds a job for each request that has passed its check, and answers those that have not.
    pub async fn accept(&mut self, snapshots: &mut Snapshots) -> Vec<Accepted> {
        let mut accepted = Vec::new();
        for (SnapshotRequest { patterns, purpose, reply }, matches) in self.checks.take_done().await {
            match matches {
                Ok(collections) if !reply.is_closed() => {
                    snapshots.add_for(purpose, CollectionSelector::Matching(patterns.clone()));
                    accepted.push(Accepted { patterns, reply, collections });
                }
                refusal => drop(reply.send(refusal)),
            }
        }
        accepted
    }
}

impl Accepted {
    /// The log line tells a client that has given up waiting that it need not ask again, so it must not come earlier.
    pub fn confirm(self) {
        log_request(&self.patterns);
        drop(self.reply.send(Ok(self.collections)));
    }
}

pub fn log_request(patterns: &[Pattern]) {
    let patterns = Vec::from_iter(patterns.iter().map(Pattern::as_str));
    info!(code = %Code::SnapshotRequested, "a snapshot of {patterns:?} was requested");
}

/// Returns how many collections match. A request that cannot be met must not reach the checkpoint, where it would stop
/// the stream.
pub async fn check_request(
    settings: &Settings,
    collections: &dyn Collections,
    patterns: &[Pattern],
    purpose: &SnapshotPurpose,
) -> Result<usize> {
    let found = collections.list_uncommitted(&CollectionSelector::Matching(patterns.to_vec())).await?;
    let is_taken = |collection: &&Collection| reason_to_skip(settings, collection).is_none();
    for pattern in patterns {
        let mut matching =
            found.iter().filter(|collection| pattern.matches(collection.namespace())).peekable();
        let reason = matching.peek().and_then(|first| reason_to_skip(settings, first));
        if !matching.any(|collection| is_taken(&collection)) {
            return Err(Failure::usage(
                Code::PatternUnmatched,
                format!(
                    "there is nothing to snapshot for {}: {}",
                    Namespace::parse(pattern.as_str().as_bytes()),
                    reason.unwrap_or("it matches no collection that exists and that the daemon watches")
                ),
                "check the name, with its letter case, and the daemon's --include and --exclude",
            )
            .with_pattern(pattern.as_str()));
        }
    }
    for collection in found.iter().filter(is_taken) {
        let compares_text = purpose.filter().is_some_and(MatchExpression::compares_text);
        settings.rules.plan(collection.namespace()).check_collation(collection, compares_text)?;
    }
    Ok(found.iter().filter(is_taken).count())
}
