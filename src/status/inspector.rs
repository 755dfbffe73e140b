//! Finds the status when no daemon runs in the state folder.

use std::sync::Arc;

use super::model::{Kind, Problem, Status};
use super::survey::{self, Surveyor};
use crate::code::Code;
use crate::config::{KafkaSettings, PoolMode, Settings};
use crate::failure::{Failure, Result};
use crate::kafka::{Brokers, GroupMember};
use crate::mongo::Deployment;
use crate::runtime::blocking;
use crate::state::{Checkpoint, CheckpointTable};
use crate::store::StateDirectory;

pub struct Inspector<'a> {
    settings: &'a Settings,
    deployment: Option<Deployment>,
    surveyor: Surveyor,
}

#[derive(Default)]
struct InKafka {
    table: CheckpointTable,
    /// Only for a pool.
    roll: Option<Result<Vec<GroupMember>>>,
}

impl<'a> Inspector<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, deployment: None, surveyor: Surveyor::new(settings) }
    }

    /// What cannot be reached is named in a warning.
    pub async fn inspect(&mut self) -> Status {
        let (settings, mut warnings) = (self.settings, Vec::new());
        let mut warn = |kind, Failure { cause, fix, .. }| {
            warnings.push(Problem::new(kind, format!("{cause}; fix: {fix}")))
        };
        let (kafka, is_pooled) = (settings.kafka.clone(), settings.pool_mode() != PoolMode::Off);
        let in_kafka = blocking(move || read_kafka(kafka, is_pooled));
        if self.deployment.is_none() {
            let discovered = Deployment::discover(&settings.connection).await;
            self.deployment = discovered.map_err(|failure| warn(Kind::MongoDb, failure)).ok();
        }
        let local = read_state_folder(settings).map_err(|failure| warn(Kind::State, failure)).ok().flatten();
        let InKafka { mut table, roll } =
            in_kafka.await.map_err(|failure| warn(Kind::Kafka, failure)).unwrap_or_default();
        let roll = roll.and_then(|roll| roll.map_err(|failure| warn(Kind::Kafka, failure)).ok());
        if table.root_task().is_none() {
            table.root = Checkpoint::choose(local, table.root);
        }

        // Another deployment's oplog says nothing of this checkpoint.
        let deployment = self.deployment.as_ref().filter(|live| {
            let vetted = table.root.iter().try_for_each(|root| live.check_identity(root));
            vetted.map_err(|failure| warn(Kind::State, failure)).is_ok()
        });
        let parts = self.surveyor.survey(&table, deployment, &[]).await;
        let roll = roll.or_else(|| is_pooled.then(Vec::new));
        let mut status = survey::describe(&settings.name, &table, &parts, roll.as_deref(), |_| None);
        status.warnings.extend(warnings.into_iter().chain(parts.into_iter().filter_map(|part| part.trouble)));
        status
    }
}

fn read_kafka(settings: Option<KafkaSettings>, is_pooled: bool) -> Result<InKafka> {
    let Some(settings) = settings else { return Ok(InKafka::default()) };
    let kafka = Brokers::connect(settings, Arc::default())?;
    let table = kafka.read_table()?;
    let roll = (is_pooled || table.root_task().is_some()).then(|| kafka.pool_members());
    Ok(InKafka { table, roll })
}

fn read_state_folder(Settings { name, state_dir, .. }: &Settings) -> Result<Option<Checkpoint>> {
    match StateDirectory::peek(state_dir, name)? {
        (None, names) if !names.is_empty() => Err(Failure::usage(
            Code::StreamNameMismatch,
            format!("the state folder has checkpoints only for {names:?}"),
            "choose one with --name",
        )),
        (checkpoint, _) => Ok(checkpoint),
    }
}
