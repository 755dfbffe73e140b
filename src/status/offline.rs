//! Finds the status when no daemon runs in the state directory.

use std::sync::Arc;

use super::describe::describe;
use super::model::{Kind, Problem, Status};
use super::shards::ShardSampler;
use crate::code::Code;
use crate::config::{KafkaSettings, PoolMode, Settings};
use crate::failure::{Failure, Result};
use crate::kafka::{Brokers, GroupMember};
use crate::mongo::Deployment;
use crate::runtime::blocking;
use crate::source::live::{Choice, reach};
use crate::state::{Checkpoint, CheckpointTable};
use crate::store::StateDirectory;

pub struct OfflineStatus<'a> {
    settings: &'a Settings,
    deployment: Option<(Deployment, Choice)>,
    shard_sampler: ShardSampler,
}

#[derive(Default)]
struct InKafka {
    table: CheckpointTable,
    /// Only for a pool.
    pool_members: Option<Result<Vec<GroupMember>>>,
}

impl<'a> OfflineStatus<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, deployment: None, shard_sampler: ShardSampler::new(settings) }
    }

    /// What cannot be reached is named in a warning.
    pub async fn sample(&mut self) -> Status {
        let (settings, mut warnings) = (self.settings, Vec::new());
        let mut warn = |kind, Failure { cause, fix, .. }| {
            warnings.push(Problem::new(kind, format!("{cause}; fix: {fix}")))
        };
        let (kafka, is_pooled) = (settings.kafka.clone(), settings.pool_mode() != PoolMode::Off);
        let in_kafka = blocking(move || read_kafka(kafka, is_pooled));
        let local = read_state_directory(settings);
        if self.deployment.is_none() {
            let has_read_shards = async || {
                let kafka = settings.kafka.clone();
                let in_kafka =
                    blocking(move || read_kafka(kafka, false)).await.ok().and_then(|it| it.table.root);
                Ok(Checkpoint::choose(local.clone().ok().flatten(), in_kafka)
                    .is_some_and(|it| it.is_in_shards()))
            };
            let reached = reach(settings, has_read_shards).await;
            self.deployment = reached.map_err(|failure| warn(Kind::MongoDb, failure)).ok();
        }
        let local = local.map_err(|failure| warn(Kind::State, failure)).ok().flatten();
        let InKafka { mut table, pool_members } =
            in_kafka.await.map_err(|failure| warn(Kind::Kafka, failure)).unwrap_or_default();
        let pool_members = pool_members
            .and_then(|pool_members| pool_members.map_err(|failure| warn(Kind::Kafka, failure)).ok());
        if table.root_task().is_none() {
            table.root = Checkpoint::choose(local, table.root);
        }

        // Another deployment's oplog says nothing of this checkpoint.
        let deployment = self.deployment.as_ref().map(|(deployment, _)| deployment).filter(|live| {
            let identity_check = table.root.iter().try_for_each(|root| live.check_identity(root));
            identity_check.map_err(|failure| warn(Kind::State, failure)).is_ok()
        });
        let samples = self.shard_sampler.sample(&table, deployment, Some(settings), &[]).await;
        let pool_members = pool_members.or_else(|| is_pooled.then(Vec::new));
        let mut status = describe(&settings.name, &table, &samples, pool_members.as_deref(), |_| None);
        status.source = self.deployment.as_ref().map(|(_, choice)| choice.clone().into());
        status.warnings.extend(
            warnings.into_iter().chain(samples.into_iter().filter_map(|shard_sample| shard_sample.problem)),
        );
        status
    }
}

fn read_kafka(settings: Option<KafkaSettings>, is_pooled: bool) -> Result<InKafka> {
    let Some(settings) = settings else { return Ok(InKafka::default()) };
    let kafka = Brokers::connect(settings, Arc::default())?;
    let table = kafka.read_table()?;
    let pool_members = (is_pooled || table.root_task().is_some()).then(|| kafka.pool_members());
    Ok(InKafka { table, pool_members })
}

fn read_state_directory(Settings { name, state_dir, .. }: &Settings) -> Result<Option<Checkpoint>> {
    match StateDirectory::peek(state_dir, name)? {
        (None, names) if !names.is_empty() => Err(Failure::usage(
            Code::StreamNameMismatch,
            format!("the state directory has checkpoints only for {names:?}"),
            "choose one with --name",
        )),
        (checkpoint, _) => Ok(checkpoint),
    }
}
