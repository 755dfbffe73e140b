//! Which shards and members answer, and in what state and version.

use std::sync::Arc;

use futures_util::future::join_all;

use super::Report;
use super::timeout::with_timeout;
use crate::code::Code;
use crate::config::Settings;
use crate::failure::Failure;
use crate::kafka::Brokers;
use crate::mongo::{Deployment, HelloResponse, ServerDescription, Shard, Topology, untested};
use crate::order::{Follow, Role};
use crate::runtime::{blocking, retrying};
use crate::source::live::{Choice, reach};
use crate::state::Checkpoint;

pub struct MongoDb {
    pub deployment: Arc<Deployment>,
    pub choice: Choice,
    /// The shards that answer.
    pub topology: Topology,
    /// The names of the shards that do not answer, or `None` if the shards could not be listed.
    pub absent: Option<Vec<String>>,
}

/// `local` is the state directory's checkpoint.
pub async fn examine(
    settings: &Settings,
    local: Option<&Checkpoint>,
    report: &mut Report,
) -> Option<MongoDb> {
    settings
        .connection
        .ignored_options
        .iter()
        .for_each(|warning| report.warn(Code::UriOptionIgnored, warning, "none is needed"));
    let has_read_shards = async || {
        let kafka = settings.kafka.clone();
        let read = |kafka| Brokers::connect(kafka, Arc::default())?.read_checkpoint();
        let in_kafka = blocking(move || kafka.map(read)).await.and_then(Result::ok).flatten();
        Ok(Checkpoint::choose(local.cloned(), in_kafka).is_some_and(|it| it.is_in_shards()))
    };
    let (deployment, choice) = report.require(retrying(false, || reach(settings, has_read_shards)).await)?;
    match deployment.router() {
        Some(router) => report.ok(&format!("the mongos at {} leads to a sharded cluster", router.address())),
        None => report.ok(&format!("--uri leads to {}", deployment.identity())),
    }
    report.ok(&choice.to_string());
    let listed = report.require(with_timeout("listing the shards", deployment.listed_shards()).await);
    let (mut shards, mut absent) = (Vec::new(), Vec::new());
    let reach = listed.iter().flatten().map(async |it| (&it.name, deployment.shard(it.clone()).await));
    for (name, outcome) in join_all(reach).await {
        match report.require(outcome) {
            Some(shard) => shards.push(shard),
            None => absent.push(name.clone()),
        }
    }
    let topology = report.require(deployment.with_shards(shards))?;
    for shard in &topology.shards {
        examine_replica_set(shard, settings.follow, report).await;
        match deployment.reads_oplog() {
            true => examine_config_privilege(shard, report),
            false => examine_unnamed_members(shard, report).await,
        }
    }
    Some(MongoDb { deployment: Arc::new(deployment), choice, topology, absent: listed.map(|_| absent) })
}

/// The start of a line about this shard. It is empty outside a sharded cluster.
pub fn shard_prefix(shard: &Shard) -> String {
    shard.address.as_ref().map(|address| format!("{address}: ")).unwrap_or_default()
}

async fn examine_replica_set(shard: &Shard, follow: Follow, report: &mut Report) {
    let (members, shard_prefix) = (shard.replica_set.discovered_members().await, shard_prefix(shard));
    let mut knows_a_primary = false;
    for (server, answer) in members.iter().zip(join_all(members.iter().map(ask)).await) {
        let address = server.member.address();
        let (version, has_primary) = match answer {
            Ok(answer) => answer,
            // The stream reads the other members meanwhile.
            Err(Failure { code, cause, fix, .. }) => {
                report.warn(code, &format!("{shard_prefix}{cause}"), &fix);
                continue;
            }
        };
        knows_a_primary |= has_primary;
        let role = match server.role {
            Some(Role::Primary) => "the primary",
            Some(Role::Secondary) => "a secondary",
            Some(Role::Delayed) => "a delayed secondary",
            Some(Role::Unavailable) | None => {
                let cause = format!(
                    "{shard_prefix}MongoDB at {address} answers, but is neither primary nor secondary"
                );
                report.warn(
                    Code::MemberNotReady,
                    &cause,
                    "let it finish starting or syncing; rs.status() shows its state",
                );
                continue;
            }
        };
        report.ok(&format!("{shard_prefix}{address} is {role}, version {version}"));
        if let Some(warning) = untested(&version) {
            report.warn(
                Code::MongodbVersionUntested,
                &format!("{shard_prefix}MongoDB at {address} {warning}"),
                "try the stream on a test deployment first",
            );
        }
    }

    if !knows_a_primary {
        let cause = format!(
            "{shard_prefix}the replica set has no primary, and only majority-committed writes are published"
        );
        report.warn(Code::NoMajority, &cause, "bring the missing members back");
    }
    let lacks = |role| members.iter().all(|server| server.role != Some(role));
    let missing = match follow {
        Follow::Primary if lacks(Role::Primary) => Some("primary"),
        Follow::Secondary if lacks(Role::Secondary) => Some("secondary"),
        _ => None,
    };
    if let Some(role) = missing {
        report.fail(Failure::transient(
            Code::NoEligibleMember,
            format!("{shard_prefix}no {role} answers, so --follow {role} would wait and publish nothing"),
            "bring one up, or use --follow all",
        ));
    }
}

/// A change stream is read only from the hosts in the URI.
async fn examine_unnamed_members(shard: &Shard, report: &mut Report) {
    let (named, Ok(member)) =
        (shard.replica_set.members().len(), shard.replica_set.primary_preferred().await)
    else {
        return;
    };
    if let Ok(HelloResponse { data_members, .. }) = member.describe(None).await
        && data_members.len() > named
    {
        report.warn(
            Code::NoEligibleMember,
            &format!("--uri names only {named} of the members {data_members:?}, and the stream waits while those are down"),
            "name every member in --uri",
        );
    }
}

fn examine_config_privilege(shard: &Shard, report: &mut Report) {
    let shard_prefix = shard_prefix(shard);
    if shard.replica_set.identity.id.is_none() {
        report.warn(
            Code::MongodbUnauthorized,
            &format!(
                "{shard_prefix}this account may not read the replica set's configuration, so optail cannot find hidden members, and \
                 tells a rebuilt replica set only by its oplog"
            ),
            "grant it `replSetGetConfig`, as the role `clusterMonitor` does",
        );
    }
}

/// Returns the member's version, and whether the member knows of a primary.
async fn ask(server: &ServerDescription) -> Result<(String, bool), Failure> {
    match &server.failure {
        Some(failure) => Err(Failure::clone(failure)),
        None => Ok((server.member.version().await?, server.member.describe(None).await?.knows_a_primary)),
    }
}
