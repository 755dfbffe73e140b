//! Builds the published status from the checkpoints and from what has been measured in each shard.

use std::collections::BTreeMap;

use super::model::{
    self, Kind, PoolDaemon, Problem, RunningSnapshot, Snapshot, Status, StreamPosition, Sweep,
};
use super::shards::{ShardSample, live_checkpoints};
use crate::kafka::GroupMember;
use crate::mongo::LagSample;
use crate::state::CheckpointTable;

/// `own` gives the owner of a shard that runs in this daemon, which `pool_members` may not show yet.
pub fn describe(
    name: &str,
    table: &CheckpointTable,
    samples: &[ShardSample],
    pool_members: Option<&[GroupMember]>,
    own: impl Fn(&ShardSample) -> Option<String>,
) -> Status {
    let shards = Vec::from_iter(samples.iter().map(|shard_sample| {
        let holder =
            pool_members.into_iter().flatten().find(|member| member.slots.contains(&shard_sample.slot));
        model::Shard {
            name: shard_sample.name.clone(),
            owner: own(shard_sample).or_else(|| Some(holder?.daemon.clone())),
            stream_position: shard_sample.stream_position(),
            members: shard_sample.members.clone(),
        }
    }));
    let expired = samples
        .iter()
        .filter(|shard_sample| shard_sample.reading.headroom_seconds.is_some_and(i64::is_negative));
    let warnings = expired.map(|shard_sample| {
        Problem::new(
            Kind::State,
            format!("{:?}: the checkpoint has expired from the oplog", shard_sample.name),
        )
    });
    let merged = table.merged().unwrap_or_default();
    let global = merged.global_position();
    Status {
        stream_position: StreamPosition {
            position: global.map(|global| global.argument()),
            time: global.map(|global| global.position.ts().date()),
            // The worst figure is known only if the figure of every shard is.
            lag_seconds: of_all(samples, |it| it.lag_seconds).and_then(|all| all.into_iter().max()),
            headroom_seconds: of_all(samples, |it| it.headroom_seconds).and_then(|all| all.into_iter().min()),
        },
        warnings: warnings.collect(),
        daemons: pool_members.map(|pool_members| daemons(pool_members, &shards)),
        shards,
        snapshot: snapshot(table),
        sweep: merged.sweeps.is_busy().then(|| Sweep { namespaces: merged.sweeps.namespaces() }),
        ..Status::of(name)
    }
}

fn of_all<T>(samples: &[ShardSample], figure: fn(&LagSample) -> Option<T>) -> Option<Vec<T>> {
    samples.iter().map(|shard_sample| figure(&shard_sample.reading)).collect()
}

fn daemons(pool_members: &[GroupMember], shards: &[model::Shard]) -> Vec<PoolDaemon> {
    let mut owned = BTreeMap::from_iter(pool_members.iter().map(|member| (&member.daemon, Vec::new())));
    for shard in shards {
        shard.owner.iter().for_each(|owner| owned.entry(owner).or_default().push(shard.name.clone()));
    }
    owned.into_iter().map(|(name, shards)| PoolDaemon { name: name.clone(), shards }).collect()
}

fn snapshot(table: &CheckpointTable) -> Option<Snapshot> {
    let checkpoints = live_checkpoints(table);
    let mut counts = BTreeMap::<_, (u64, u64)>::new();
    for snapshot_progress in checkpoints.iter().flat_map(|checkpoint| checkpoint.snapshots.running()) {
        let (documents, expected) = counts.entry(snapshot_progress.name.clone()).or_default();
        *documents += snapshot_progress.documents;
        *expected += snapshot_progress.expected.max(snapshot_progress.documents);
    }
    let running = counts.into_iter().map(|(namespace, (documents, expected))| RunningSnapshot {
        namespace,
        documents,
        expected,
    });
    checkpoints.iter().any(|it| it.snapshots.is_busy()).then(|| Snapshot { running: running.collect() })
}
