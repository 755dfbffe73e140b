//! `optail checkpoint show`, `set` and `reset`.

use std::io::Write;
use std::sync::Arc;

use serde_json::{Value, json};
use tracing::{info, warn};

use crate::checkpoint::{Checkpoint, OpenError, Resumption, SetIdentity, Standing, Store};
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::control;
use crate::event::Cut;
use crate::failure::{Failure, Result, Severity};
use crate::pipeline::blocking;
use crate::retry::retrying;
use crate::sink::{KafkaOutput, Output};
use crate::snapshot::Snapshots;
use crate::source::{self, Deployment};

pub async fn show(settings: &Settings) -> Result<()> {
    let local = local_checkpoint(settings).await;
    let copy = match with_kafka(settings, KafkaOutput::read_copy).await {
        // An outage is just when an operator asks.
        Err(failure) if failure.is_transient() && matches!(local, Ok(Some(_))) => {
            warn!(
                code = %failure.code,
                "{}; showing the state folder's checkpoint, though Kafka may hold a later one",
                failure.cause
            );
            None
        }
        copy => copy?.flatten(),
    };
    let local = Checkpoint::unless_damaged(local, copy.as_ref())?;
    let checkpoint = Checkpoint::choose(local, copy).unwrap_or_default();
    let sets = describe_sets(&checkpoint);
    if sets.is_empty() {
        info!(
            code = %Code::CheckpointMissing,
            stream = settings.name,
            "the stream {:?} has no checkpoint in {}",
            settings.name,
            settings.state_dir.display()
        );
    }
    let mut shown = json!({ "name": settings.name, "sets": sets });
    if let Some(cut) = checkpoint.cut() {
        shown["position"] = cut.argument().into();
    }
    if checkpoint.snapshots.is_busy() {
        let copies = checkpoint.snapshots.copies().iter();
        let copies = copies
            .map(|copy| json!({ "namespace": copy.name, "copied": copy.copied, "expected": copy.expected }));
        shown["snapshot"] = json!({ "copying": Vec::from_iter(copies) });
    }
    // A reader that has gone is no failure.
    drop(writeln!(std::io::stdout(), "{shown:#}"));
    Ok(())
}

/// A position that was set by hand has no set until a run has met one.
fn describe_sets(checkpoint: &Checkpoint) -> Vec<Value> {
    let describe = |set: Option<&SetIdentity>, cut: Cut| {
        json!({
            "replicaSet": set.map(|set| &set.name),
            "replicaSetId": set.and_then(|set| set.id.as_ref()),
            "position": cut.argument(),
            "clusterTime": cut.position.ts(),
            "time": cut.position.ts().date(),
        })
    };
    let describe_standing = |standing: &Standing| {
        let mut shown = describe(Some(&standing.set), standing.cut());
        standing.shard.iter().for_each(|shard| shown["shard"] = shard.name.clone().into());
        shown
    };
    match checkpoint.resumption() {
        Resumption::Nowhere => Vec::new(),
        Resumption::At(cut) => vec![describe(None, cut)],
        Resumption::From(standings) => standings.iter().map(describe_standing).collect(),
    }
}

/// With no `start`, forgets the position.
pub async fn move_to(settings: &Settings, start: Option<Start>) -> Result<()> {
    let store = Store::open(&settings.state_dir)?;
    let cut = match start {
        Some(start) => Some(resolve(settings, start).await?),
        None => None,
    };
    // This is the way out of a damaged checkpoint, so one that cannot be read does not stop it.
    let local = replaceable(store.load(&settings.name))?;
    let copy = replaceable(with_kafka(settings, KafkaOutput::read_copy).await)?.flatten();
    let before = Checkpoint::choose(local, copy).unwrap_or_default();
    let mut moved = before.moved_by_hand(cut);
    if start == Some(Start::Snapshot) {
        moved.snapshots = Snapshots::of_everything();
    }

    let copy = moved.clone();
    with_kafka(settings, move |kafka| kafka.write_copy(&copy)).await?;
    store.save(&settings.name, &moved)?;
    store.sync()?;
    if let Some(cut) = before.cut() {
        info!(
            code = %Code::CheckpointPrevious,
            "the checkpoint was {}; `optail checkpoint set {}` goes back there",
            cut.position,
            cut.argument()
        );
    }
    match cut {
        Some(cut) => {
            info!(
                code = %Code::CheckpointSet,
                stream = settings.name,
                "the stream {:?} will resume {}",
                settings.name,
                cut.position
            )
        }
        None => {
            info!(
                code = %Code::CheckpointReset,
                stream = settings.name,
                "the stream {:?} will start from --from",
                settings.name
            )
        }
    }
    Ok(())
}

fn replaceable<T>(loaded: Result<Option<T>>) -> Result<Option<T>> {
    loaded.or_else(|failure| {
        if failure.severity != Severity::Corrupt {
            return Err(failure);
        }
        warn!(code = %failure.code, "{}; replacing it", failure.cause);
        Ok(None)
    })
}

/// Only `now` and `earliest` need the server.
async fn resolve(settings: &Settings, start: Start) -> Result<Cut> {
    match start {
        Start::At(cut) => Ok(cut),
        _ => {
            source::resolve_start(&Deployment::discover(&settings.login).await?.topology().await?, start)
                .await
        }
    }
}

async fn local_checkpoint(settings: &Settings) -> Result<Option<Checkpoint>> {
    let Settings { name, state_dir, .. } = settings;
    if !state_dir.exists() {
        return Ok(None);
    }
    match Store::open(state_dir) {
        Ok(store) => {
            let (checkpoint, names) = (store.load(name)?, store.names());
            if checkpoint.is_none() && !names.is_empty() {
                info!(
                    code = %Code::StateDirectoryShared,
                    "the folder has checkpoints for {names:?}; choose one with --name"
                );
            }
            Ok(checkpoint)
        }
        Err(in_use @ OpenError::InUse(_)) => match control::ask_for_checkpoint(state_dir).await {
            Ok(reply) if reply.name == *name => Ok(reply.checkpoint),
            Ok(reply) => Err(Failure::usage(
                Code::StreamNameMismatch,
                format!("the daemon in {} runs the stream {:?}", state_dir.display(), reply.name),
                format!("add --name {}", reply.name),
            )),
            Err(_) => Err(in_use.into()),
        },
        Err(unusable) => Err(unusable.into()),
    }
}

/// `None` without `--kafka`.
async fn with_kafka<T: Send + 'static>(
    settings: &Settings,
    work: impl FnOnce(&KafkaOutput) -> Result<T> + Clone + Send + 'static,
) -> Result<Option<T>> {
    let attempt = || {
        let (kafka, work) = (settings.kafka.clone(), work.clone());
        blocking(move || match Output::reach(kafka, Arc::default())? {
            Output::Kafka(kafka) => work(&kafka).map(Some),
            Output::Stdout => Ok(None),
        })
    };
    retrying(false, attempt).await
}
