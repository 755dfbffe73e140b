//! Runs the steps of a verification: scan the collections, wait for the stream, read the topics, and compare.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tracing::info;

use super::finding::{Finding, Tally};
use super::scan::Scans;
use super::spill::Spill;
use super::wait::{self, with_retries};
use super::{compare, inserts, target, topics};
use crate::code::Code;
use crate::config::{FullDocument, Settings};
use crate::event::Pattern;
use crate::failure::{Failure, Result};
use crate::kafka::{Brokers, TopicReader};
use crate::mongo::Deployment;
use crate::runtime::retrying;

/// Empty `patterns` stand for every watched collection. `timeout` is how long the stream, MongoDB or Kafka may make no
/// progress. `report` gets the namespace and the record key of each finding.
pub async fn verify(
    settings: &Settings,
    patterns: Vec<Pattern>,
    timeout: Duration,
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
    let mut targets = target::choose(settings, &topology, patterns).await?;

    let mut scans = Scans::new(settings, Arc::clone(&topology), timeout);
    for target in &mut targets {
        target.scanned = scans.scan(target, &mut spill).await?;
    }
    // A document that was looked up during the first wait may show a later change, and the topic must have that too.
    for _ in 0..if settings.images.full_document == FullDocument::Lookup { 2 } else { 1 } {
        let latest_visible_change =
            with_retries(timeout, async || scans.latest_visible_change().await).await?;
        let _noop_triggers = wait::trigger_noops(&topology, latest_visible_change);
        wait::until_delivered(&kafka, latest_visible_change, timeout).await?;
    }

    block_in_place(|| {
        let reader = TopicReader::new(kafka_settings.clone(), timeout)?;
        topics::read(&reader, &mut targets, &checkpoint, &mut spill)
    })?;
    with_retries(timeout, async || inserts::spill_inserts(&topology, &targets, &mut spill).await).await?;
    info!(code = %Code::VerifyProgress, "comparing");
    block_in_place(|| compare::compare(&targets, spill.sorted()?, report))
}
