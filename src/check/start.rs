//! Where the stream would start, and in which shards.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Report;
use super::members::MongoDb;
use super::oplog::OplogCheck;
use super::timeout::with_timeout;
use crate::code::Code;
use crate::config::{OnHistoryLost, Settings, Start};
use crate::event::{GlobalPosition, MONGOS, Pattern, Position};
use crate::failure::{Failure, Severity};
use crate::kafka::Brokers;
use crate::mongo::Shard;
use crate::pipeline::fresh_start;
use crate::runtime::blocking;
use crate::source::oplog::{check_history, last_removal};
use crate::state::{Checkpoint, Resumption, ShardPosition};

/// The checkpoint as `run` would use it. The checkpoint is empty if `run` would start from `--from` instead.
pub async fn in_scope(
    settings: &Settings,
    brokers: Option<Arc<Brokers>>,
    mut checkpoint: Checkpoint,
    is_from_kafka: bool,
    local: Option<&Checkpoint>,
    report: &mut Report,
) -> Checkpoint {
    if checkpoint.scope().is_none() || checkpoint.resumption() == Resumption::Unset {
        return checkpoint;
    }
    let cluster = blocking(move || brokers.map(|it| it.cluster().map(str::to_owned)).transpose()).await;
    let Some(cluster) = report.require(cluster) else { return checkpoint };
    if let Some(cluster) = cluster.as_ref().filter(|_| is_from_kafka) {
        checkpoint = checkpoint.found_in(cluster);
    }
    let Some(change) = checkpoint.enter_scope(settings.scope(cluster.as_deref()), local) else {
        return checkpoint;
    };
    if fresh_start(settings, &checkpoint, &change).is_some() {
        report.ok("the stream's checkpoint is of another output or other collections, and would not be used");
        return Checkpoint::default();
    }
    if let Some(returning) = change.returning {
        let shown = Vec::from_iter(returning.patterns.iter().map(Pattern::as_str));
        report.ok(&format!(
            "{shown:?} would get the events that it has missed since it was last watched, or a snapshot"
        ));
    }
    checkpoint
}

/// With no `checkpoint`, the start is unknown, and the oplogs are only tried.
pub async fn examine(
    settings: &Settings,
    mongodb: &MongoDb,
    checkpoint: Option<&Checkpoint>,
    report: &mut Report,
) {
    let mut shards = mongodb.topology.shards.clone();
    let resumption = checkpoint.map(Checkpoint::resumption);
    let (what, positions) = match (resumption, settings.from.unwrap_or(Start::Now)) {
        (None, _) => ("", Vec::new()),
        (Some(Resumption::From(positions)), _) if positions[0].is_through_mongos() => {
            let start_position = GlobalPosition::before(positions[0].position.ts());
            examine_manual_start(settings, mongodb, start_position, false, report).await;
            ("the checkpoint", mongodb.topology.positions_at(start_position))
        }
        (Some(Resumption::From(positions)), _) => {
            shards.extend(removed_shards(settings, mongodb, &positions, report).await);
            ("the checkpoint", positions)
        }
        (Some(Resumption::At(start_position)), _) => {
            examine_manual_start(settings, mongodb, start_position, false, report).await;
            ("the checkpoint", mongodb.topology.positions_at(start_position))
        }
        (Some(Resumption::Unset), Start::At(start_position)) => {
            examine_manual_start(settings, mongodb, start_position, true, report).await;
            // A mistyped event id would otherwise be reported again as the position of another deployment.
            let is_invalid = report.has_failed_with(Severity::Usage) && start_position.position.names_entry();
            ("--from", if is_invalid { Vec::new() } else { mongodb.topology.positions_at(start_position) })
        }
        (Some(Resumption::Unset), from) => {
            report_first_start(from, report);
            ("", Vec::new())
        }
    };

    let mut start_in = |shard: &Shard| {
        let stored = positions.iter().find(|stored| stored.shard_id == shard.id)?;
        Some(report.require(shard.resume(stored))?.position)
    };
    let starts = Vec::from_iter(shards.iter().map(&mut start_in));
    let checks = shards.iter().zip(&starts).map(|(shard, &start)| OplogCheck::run(settings, shard, start));
    for ((shard, &start), check) in shards.iter().zip(&starts).zip(join_all(checks).await) {
        check.judge(settings, shard, start.map(|start| (what, start)), report);
    }
}

pub fn report_first_start(from: Start, report: &mut Report) {
    let from = match from {
        Start::Earliest => "earliest",
        Start::Snapshot => "snapshot",
        _ => "now",
    };
    report.ok(&format!("no checkpoint was found, so the stream would start with --from {from}"));
}

/// Checks a start that `--from` or `optail checkpoint set` gave.
async fn examine_manual_start(
    settings: &Settings,
    mongodb: &MongoDb,
    start_position: GlobalPosition,
    is_flag: bool,
    report: &mut Report,
) {
    if mongodb.absent.as_ref().is_none_or(|absent| !absent.is_empty()) {
        return;
    }
    let (topology, stops) = (&mongodb.topology, settings.on_history_lost == OnHistoryLost::Stop);
    // The other failures of `check_history` are reported by the check of each shard's oplog.
    if is_flag
        && stops
        && start_position.position.names_entry()
        && start_position.shard != MONGOS
        && let Err(failure) = check_history(topology, start_position).await
        && failure.severity == Severity::Usage
    {
        report.fail(failure);
    }
    match with_timeout(
        "searching the config server's oplog",
        last_removal(topology, start_position.position.ts()),
    )
    .await
    {
        Ok(None) => {}
        Ok(Some(removal)) => report.fail_if(
            stops,
            shard_gone(&format!("a shard that was removed at {removal}"), start_position.position),
        ),
        Err(failure) => report.fail_if(!failure.is_transient(), failure),
    }
}

/// The removed shards whose oplog the stream has yet to read to its end, if they still answer.
async fn removed_shards(
    settings: &Settings,
    mongodb: &MongoDb,
    positions: &[ShardPosition],
    report: &mut Report,
) -> Vec<Shard> {
    let Some(absent) = &mongodb.absent else { return Vec::new() };
    let mut reached = Vec::new();
    for stored in positions {
        let is_removed = |name: &String| !mongodb.topology.has_shard(name) && !absent.contains(name);
        let Some(address) = stored.shard.as_ref().filter(|address| is_removed(&address.name)) else {
            continue;
        };
        match mongodb.deployment.shard(address.clone()).await {
            Ok(shard) if shard.replica_set.identity.is_same_as(&stored.set) => reached.push(shard),
            Err(failure) if failure.severity == Severity::Denied => report.fail(failure),
            _ => report.fail_if(
                settings.on_history_lost == OnHistoryLost::Stop,
                shard_gone(&address.to_string(), stored.position),
            ),
        }
    }
    reached
}

fn shard_gone(which: &str, position: Position) -> Failure {
    Failure::new(
        Code::HistoryLost,
        Severity::Gap,
        format!("history is lost: {which} has left the cluster, and its oplog cannot be read {position}"),
        "start its servers until optail has read it to its end, if the checkpoint names it; or accept the gap with \
         --on-history-lost snapshot or skip",
    )
}
