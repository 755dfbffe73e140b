//! Finds the inserts in the oplog that a topic should have.

use std::collections::HashMap;

use tracing::info;

use super::spill::{Entry, Spill};
use super::target::Target;
use crate::code::Code;
use crate::config::Settings;
use crate::event::DocumentKey;
use crate::failure::Result;
use crate::mongo::{Deployment, Topology, logged_inserts};
use crate::source::change_stream::ChangeStreams;

/// If a topic is not expected to be complete, only the oplog tells which documents are new enough to be in it.
pub async fn spill_inserts(
    settings: &Settings,
    deployment: &Deployment,
    topology: &Topology,
    targets: &[Target],
    spill: &mut Spill,
) -> Result<()> {
    let partial = targets.iter().filter(|target| !target.history.is_complete);
    let partial = partial.filter_map(|it| Some((it.name.as_str(), (it, it.history.expects_inserts_from?))));
    let partial: HashMap<_, _> = partial.collect();
    let Some(since) = partial.values().map(|&(_, from)| from).min() else { return Ok(()) };
    info!(code = %Code::VerifyProgress, "looking in the oplog for the inserts that the topics ought to have");
    let note = |name: &[u8], key: DocumentKey<'_>, time| {
        let expected = partial.get(&*String::from_utf8_lossy(name)).filter(|&&(_, from)| from <= time);
        // A key that cannot be written names no document that was read.
        match expected.and_then(|(target, _)| Some((target.number, target.codec.key(key).ok()?))) {
            Some((target, key)) => spill.add(target, &key, &Entry::Insert(time)),
            None => Ok(()),
        }
    };
    if deployment.reads_oplog() {
        return logged_inserts(topology, &Vec::from_iter(partial.keys().copied()), since, note).await;
    }
    let streams = ChangeStreams::connect(deployment, settings).await?;
    streams.for_each_insert(since, topology.fresh_last_committed().await?, note).await
}
