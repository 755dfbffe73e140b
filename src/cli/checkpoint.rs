//! `optail checkpoint show`, `set` and `reset`.

use std::io::Write;
use std::sync::Arc;

use serde_json::{Value, json};
use tracing::{info, warn};

use crate::code::Code;
use crate::config::{Settings, Start};
use crate::control;
use crate::event::GlobalPosition;
use crate::failure::{Failure, Result, Severity};
use crate::kafka::Brokers;
use crate::mongo::Deployment;
use crate::pipeline::unless_corrupt;
use crate::runtime::{blocking, retrying, unix_millis};
use crate::source::oplog::resolve_start;
use crate::state::{Checkpoint, Resumption, SetIdentity, ShardPosition, Snapshots};
use crate::store::{CheckpointStore, OpenError, StateDirectory};

pub async fn show(settings: &Settings) -> Result<()> {
    let local = local_checkpoint(settings).await;
    let copy = match with_kafka(settings, Brokers::read_checkpoint).await {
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
    let local = unless_corrupt(local, copy.as_ref())?;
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
    if let Some(cut) = checkpoint.global_position() {
        shown["position"] = cut.argument().into();
    }
    if checkpoint.snapshots.is_busy() {
        let copies = checkpoint.snapshots.running().iter();
        let copies = copies.map(
            |copy| json!({ "namespace": copy.name, "copied": copy.documents, "expected": copy.expected }),
        );
        shown["snapshot"] = json!({ "copying": Vec::from_iter(copies) });
    }
    // A reader that has gone is no failure.
    drop(writeln!(std::io::stdout(), "{shown:#}"));
    Ok(())
}

/// A position that was set by hand has no set until a run has met one.
fn describe_sets(checkpoint: &Checkpoint) -> Vec<Value> {
    let describe = |set: Option<&SetIdentity>, cut: GlobalPosition| {
        json!({
            "replicaSet": set.map(|set| &set.name),
            "replicaSetId": set.and_then(|set| set.id.as_ref()),
            "position": cut.argument(),
            "clusterTime": cut.position.ts(),
            "time": cut.position.ts().date(),
        })
    };
    let describe_standing = |standing: &ShardPosition| {
        let mut shown = describe(Some(&standing.set), standing.global_position());
        standing.shard.iter().for_each(|shard| shown["shard"] = shard.name.clone().into());
        shown
    };
    match checkpoint.resumption() {
        Resumption::Unset => Vec::new(),
        Resumption::At(cut) => vec![describe(None, cut)],
        Resumption::From(positions) => positions.iter().map(describe_standing).collect(),
    }
}

/// With no `start`, forgets the position.
pub async fn move_to(settings: &Settings, start: Option<Start>) -> Result<()> {
    let store = StateDirectory::open(&settings.state_dir)?;
    let cut = match start {
        Some(start) => Some(resolve(settings, start).await?),
        None => None,
    };
    // This is the way out of a damaged checkpoint, so one that cannot be read does not stop it.
    let local = replaceable(store.load(&settings.name))?;
    let copy = replaceable(with_kafka(settings, Brokers::read_checkpoint).await)?.flatten();
    let before = Checkpoint::choose(local, copy).unwrap_or_default();
    let mut moved = before.moved_by_hand(cut, unix_millis());
    if start == Some(Start::Snapshot) {
        moved.snapshots = Snapshots::of_everything();
    }

    let copy = moved.clone();
    with_kafka(settings, move |kafka| kafka.write_checkpoint(&copy)).await?;
    store.save(&settings.name, &moved)?;
    store.sync()?;
    if let Some(cut) = before.global_position() {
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
async fn resolve(settings: &Settings, start: Start) -> Result<GlobalPosition> {
    match start {
        Start::At(cut) => Ok(cut),
        _ => resolve_start(&Deployment::discover(&settings.connection).await?.topology().await?, start).await,
    }
}

async fn local_checkpoint(settings: &Settings) -> Result<Option<Checkpoint>> {
    let Settings { name, state_dir, .. } = settings;
    if !state_dir.exists() {
        return Ok(None);
    }
    match StateDirectory::open(state_dir) {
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
    work: impl FnOnce(&Brokers) -> Result<T> + Clone + Send + 'static,
) -> Result<Option<T>> {
    let attempt = || {
        let (kafka, work) = (settings.kafka.clone(), work.clone());
        blocking(move || kafka.map(|kafka| work(&*Brokers::connect(kafka, Arc::default())?)).transpose())
    };
    retrying(false, attempt).await
}
