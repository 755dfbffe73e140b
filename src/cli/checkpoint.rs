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
use crate::pipeline::unless_corrupt;
use crate::runtime::{blocking, retrying, unix_millis};
use crate::source::live::{reach_any, resolve_start};
use crate::state::{Checkpoint, Resumption, SetIdentity, ShardPosition, Snapshots};
use crate::store::{CheckpointStore, OpenError, StateDirectory};

pub async fn show(settings: &Settings) -> Result<()> {
    let local = local_checkpoint(settings).await;
    let in_kafka = match with_kafka(settings, Brokers::read_checkpoint).await {
        // An operator is likeliest to ask during an outage, so the local checkpoint is shown then.
        Err(failure) if failure.is_transient() && matches!(local, Ok(Some(_))) => {
            warn!(
                code = %failure.code,
                "{}; showing the state directory's checkpoint, though Kafka may hold a later one",
                failure.cause
            );
            None
        }
        in_kafka => in_kafka?.flatten(),
    };
    let local = unless_corrupt(local, in_kafka.as_ref())?;
    let checkpoint = Checkpoint::choose(local, in_kafka).unwrap_or_default();
    let sets = describe_replica_sets(&checkpoint);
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
    if let Some(global) = checkpoint.global_position() {
        shown["position"] = global.argument().into();
    }
    if checkpoint.snapshots.is_busy() {
        let running = checkpoint.snapshots.running().iter();
        let running = running
            .map(|it| json!({ "namespace": it.name, "copied": it.documents, "expected": it.expected }));
        shown["snapshot"] = json!({ "copying": Vec::from_iter(running) });
    }
    if checkpoint.sweeps.is_busy() {
        shown["sweep"] = json!({ "namespaces": checkpoint.sweeps.namespaces() });
    }
    // A reader that has gone is no failure.
    drop(writeln!(std::io::stdout(), "{shown:#}"));
    Ok(())
}

/// A position that was set by hand names no replica set until a run has connected to one.
fn describe_replica_sets(checkpoint: &Checkpoint) -> Vec<Value> {
    let describe = |set: Option<&SetIdentity>, global: GlobalPosition| {
        json!({
            "replicaSet": set.map(|set| &set.name),
            "replicaSetId": set.and_then(|set| set.id.as_ref()),
            "position": global.argument(),
            "clusterTime": global.position.ts(),
            "time": global.position.ts().date(),
        })
    };
    let describe_position = |position: &ShardPosition| {
        if position.is_through_mongos() {
            return describe(None, position.global_position());
        }
        let mut shown = describe(Some(&position.set), position.global_position());
        position.shard.iter().for_each(|shard| shown["shard"] = shard.name.clone().into());
        shown
    };
    match checkpoint.resumption() {
        Resumption::Unset => Vec::new(),
        Resumption::At(global) => vec![describe(None, global)],
        Resumption::From(positions) => positions.iter().map(describe_position).collect(),
    }
}

/// With no `start`, forgets the position.
pub async fn move_to(settings: &Settings, start: Option<Start>) -> Result<()> {
    let store = StateDirectory::open(&settings.state_dir)?;
    let global = match start {
        Some(start) => Some(resolve(settings, start).await?),
        None => None,
    };
    // This command is the fix for a corrupt checkpoint, so a checkpoint that cannot be read does not stop it.
    let local = replaceable(store.load(&settings.name))?;
    let in_kafka = replaceable(with_kafka(settings, Brokers::read_checkpoint).await)?.flatten();
    let before = Checkpoint::choose(local, in_kafka).unwrap_or_default();
    let mut moved = before.moved_by_hand(global, unix_millis());
    if start == Some(Start::Snapshot) {
        moved.snapshots = Snapshots::of_everything();
        moved.snapshots.follows_new_gap = before.global_position().is_some();
    }

    let in_kafka = moved.clone();
    with_kafka(settings, move |kafka| kafka.write_checkpoint(&in_kafka)).await?;
    store.save(&settings.name, &moved)?;
    store.sync()?;
    if let Some(global) = before.global_position() {
        info!(
            code = %Code::CheckpointPrevious,
            "the checkpoint was {}; `optail checkpoint set {}` goes back there",
            global.position,
            global.argument()
        );
    }
    match global {
        Some(global) => {
            info!(
                code = %Code::CheckpointSet,
                stream = settings.name,
                "the stream {:?} will resume {}",
                settings.name,
                global.position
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
        Start::At(global) => Ok(global),
        _ => resolve_start(&reach_any(settings).await?, settings, start).await,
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
                    "the directory has checkpoints for {names:?}; choose one with --name"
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
