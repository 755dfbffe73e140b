//! Compares collections with their topics, while both go on changing.
//!
//! Each document is read as of some cluster time, and each record says when its change was made. Both are sorted by key
//! on disk, so that one key at a time can be replayed to the time at which its document was read.

mod codec;
mod compare;
mod content;
mod finding;
mod history;
mod replay;
mod scan;
mod spill;
mod subject;
#[cfg(test)]
mod tests;
mod topics;
mod wait;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tracing::info;

pub use self::finding::{Finding, Tally};
use self::scan::Scans;
use self::spill::Spill;
use self::wait::patiently;
use crate::code::Code;
use crate::config::{FullDocument, Settings};
use crate::event::Pattern;
use crate::failure::{Failure, Result};
use crate::kafka::{Brokers, TopicReader};
use crate::mongo::Deployment;
use crate::runtime::retrying;

/// No `patterns` stand for all that is watched. `patience` is how long anything may stand still. `report` gets the
/// collection and the record key of each finding.
pub async fn verify(
    settings: &Settings,
    patterns: Vec<Pattern>,
    patience: Duration,
    report: impl FnMut(&str, &[u8], Finding) -> Result<()>,
) -> Result<Tally> {
    let Some(kafka_settings) = &settings.kafka else {
        return Err(Failure::usage(
            Code::KafkaRequired,
            "there is no --kafka, and so no topic to compare with",
            "give the settings of a stream that publishes to Kafka, such as its --config",
        ));
    };
    let kafka =
        retrying(false, async || block_in_place(|| Brokers::connect(kafka_settings.clone(), Arc::default())))
            .await?;
    let mut spill = Spill::new()?;
    let deployment = retrying(false, || Deployment::discover(&settings.connection)).await?;
    let checkpoint = wait::checkpoint_of(&kafka, settings, &deployment).await?;
    let topology = Arc::new(retrying(false, || deployment.topology()).await?);
    let mut subjects = subject::choose(settings, &topology, patterns).await?;

    let mut scans = Scans::new(settings, Arc::clone(&topology), patience);
    for subject in &mut subjects {
        subject.scanned = scans.scan(subject, &mut spill).await?;
    }
    // A document that was looked up during the first wait may show a later change, and the topic must have that too.
    for _ in 0..if settings.images.full_document == FullDocument::Lookup { 2 } else { 1 } {
        let horizon = patiently(patience, async || scans.horizon().await).await?;
        let _nudgers = wait::nudge_shards(&topology, horizon);
        wait::until_delivered(&kafka, horizon, patience).await?;
    }

    block_in_place(|| {
        let reader = TopicReader::new(kafka_settings.clone(), patience)?;
        topics::read(&reader, &mut subjects, &checkpoint, &mut spill)
    })?;
    patiently(patience, async || history::spill_inserts(&topology, &subjects, &mut spill).await).await?;
    info!(code = %Code::VerifyProgress, "comparing");
    block_in_place(|| compare::compare(&subjects, spill.sorted()?, report))
}
