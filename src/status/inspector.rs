//! Finds the status when no daemon runs in the state folder.

use std::sync::Arc;

use super::model::{Kind, Problem, Status};
use super::survey::{self, Surveyor};
use crate::checkpoint::{Checkpoint, Register, Store};
use crate::code::Code;
use crate::config::{KafkaSettings, PoolMode, Settings};
use crate::failure::{Failure, Result};
use crate::pipeline::blocking;
use crate::sink::{Output, PoolMember};
use crate::source::Deployment;

pub struct Inspector<'a> {
    settings: &'a Settings,
    deployment: Option<Deployment>,
    surveyor: Surveyor,
}

#[derive(Default)]
struct InKafka {
    register: Register,
    /// Only for a pool.
    roll: Option<Result<Vec<PoolMember>>>,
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
            let discovered = Deployment::discover(&settings.login).await;
            self.deployment = discovered.map_err(|failure| warn(Kind::MongoDb, failure)).ok();
        }
        let local = read_state_folder(settings).map_err(|failure| warn(Kind::State, failure)).ok().flatten();
        let InKafka { mut register, roll } =
            in_kafka.await.map_err(|failure| warn(Kind::Kafka, failure)).unwrap_or_default();
        let roll = roll.and_then(|roll| roll.map_err(|failure| warn(Kind::Kafka, failure)).ok());
        if register.division().is_none() {
            register.root = Checkpoint::choose(local, register.root);
        }

        // Another deployment's oplog says nothing of this checkpoint.
        let deployment = self.deployment.as_ref().filter(|live| {
            let vetted = register.root.iter().try_for_each(|root| live.vet(root));
            vetted.map_err(|failure| warn(Kind::State, failure)).is_ok()
        });
        let parts = self.surveyor.survey(&register, deployment, &[]).await;
        let roll = roll.or_else(|| is_pooled.then(Vec::new));
        let mut status = survey::describe(&settings.name, &register, &parts, roll.as_deref(), |_| None);
        status.warnings.extend(warnings.into_iter().chain(parts.into_iter().filter_map(|part| part.trouble)));
        status
    }
}

fn read_kafka(settings: Option<KafkaSettings>, is_pooled: bool) -> Result<InKafka> {
    let Output::Kafka(kafka) = Output::reach(settings, Arc::default())? else {
        return Ok(InKafka::default());
    };
    let register = kafka.read_register()?;
    let roll = (is_pooled || register.division().is_some()).then(|| kafka.pool_members());
    Ok(InKafka { register, roll })
}

fn read_state_folder(Settings { name, state_dir, .. }: &Settings) -> Result<Option<Checkpoint>> {
    match Store::peek(state_dir, name)? {
        (None, names) if !names.is_empty() => Err(Failure::usage(
            Code::StreamNameMismatch,
            format!("the state folder has checkpoints only for {names:?}"),
            "choose one with --name",
        )),
        (checkpoint, _) => Ok(checkpoint),
    }
}
