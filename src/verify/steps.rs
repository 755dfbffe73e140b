//! Runs the steps of a verification: wait for the stream, scan the collections, wait again, read the topics, and compare.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;
use tracing::info;

use super::finding::{Mismatch, Tally};
use super::scan::Scans;
use super::schemas::Schemas;
use super::spill::Spill;
use super::topics::TopicsRead;
use super::wait::{self, with_retries};
use super::{compare, inserts, target};
use crate::code::Code;
use crate::config::{OnDrop, Settings};
use crate::event::Pattern;
use crate::failure::{Failure, Result};
use crate::kafka::{Brokers, KafkaTopics};
use crate::mongo::{Deployment, Topology};
use crate::runtime::retrying;
use crate::source::live::reach_any;
use crate::state::Checkpoint;
use crate::sweep::topics_of;

pub struct Verifier<'a> {
    pub(super) settings: &'a Settings,
    /// Empty for every watched collection.
    patterns: Vec<Pattern>,
    /// How long the stream, MongoDB or Kafka may make no progress.
    pub(super) timeout: Duration,
    pub(super) kafka: Arc<Brokers>,
    topics: KafkaTopics,
    schemas: Schemas,
    deployment: Deployment,
    topology: Arc<Topology>,
}

impl<'a> Verifier<'a> {
    pub async fn connect(settings: &'a Settings, patterns: Vec<Pattern>, timeout: Duration) -> Result<Self> {
        let Some(kafka_settings) = &settings.kafka else {
            return Err(Failure::usage(
                Code::KafkaRequired,
                "there is no --kafka, and so no topic to compare with",
                "give the settings of a stream that publishes to Kafka, such as its --config",
            ));
        };
        let connect = async || block_in_place(|| Brokers::connect(kafka_settings.clone(), Arc::default()));
        let kafka = retrying(false, connect).await?;
        let deployment = retrying(false, || reach_any(settings)).await?;
        wait::check_stream_exists(&kafka, settings, &deployment).await?;
        let topology = Arc::new(retrying(false, || deployment.topology()).await?);
        let topics = KafkaTopics::new(kafka_settings.clone(), timeout)?;
        let schemas = Schemas::new(settings, kafka_settings, timeout);
        Ok(Self { settings, patterns, timeout, kafka, topics, schemas, deployment, topology })
    }

    pub async fn verify(&self, report: impl FnMut(Mismatch<'_>) -> Result<()>) -> Result<Tally> {
        let Self { settings, patterns, timeout, topics, schemas, deployment, topology, .. } = self;
        let mut spill = Spill::new()?;
        let (mut targets, listed_at) = target::choose(settings, topology, patterns).await?;
        let has_topics = |patterns: &[Pattern]| {
            Ok(settings.on_drop == OnDrop::Mirror
                && !topics_of(settings, &target::selector_of(patterns), topics)?.is_empty())
        };
        target::check_matched(&targets, patterns, has_topics)?;

        // A document that is read before its snapshot or its sweep would not match the records up to that time.
        let mut scans = Scans::new(settings, deployment, Arc::clone(topology), *timeout);
        let checkpoint = self.wait_for_stream(&scans).await?;
        for target in &mut targets {
            block_in_place(|| schemas.update(target))?;
            target.scanned = scans.scan(target, &mut spill).await?;
        }
        // A document that was looked up during the first wait may show a later change, and the topic must have that too.
        for _ in 0..if settings.looks_up_updates() { 2 } else { 1 } {
            self.wait_for_stream(&scans).await?;
        }

        let (selector, is_in_cluster) = (target::selector_of(patterns), topology.is_cluster());
        let read = TopicsRead {
            settings,
            topics,
            schemas,
            selector,
            checkpoint: &checkpoint,
            listed_at,
            is_in_cluster,
        };
        block_in_place(|| read.run(&mut targets, &mut spill))?;
        target::check_matched(&targets, patterns, |_| Ok(false))?;
        with_retries(*timeout, async || {
            inserts::spill_inserts(settings, deployment, topology, &targets, &mut spill).await
        })
        .await?;
        info!(code = %Code::VerifyProgress, "comparing");
        block_in_place(|| compare::compare(&targets, spill.sorted()?, report))
    }

    /// Returns once the topics have all that any read so far can show, and no sweep of theirs is owed.
    async fn wait_for_stream(&self, scans: &Scans<'_>) -> Result<Checkpoint> {
        let time = with_retries(self.timeout, async || scans.latest_visible_change().await).await?;
        let _noop_triggers = wait::trigger_noops(&self.topology, time);
        wait::until_delivered(&self.kafka, time, self.timeout, || {
            wait::owed_work(self.settings, &self.topics, &self.patterns, time)
        })
        .await
    }
}
