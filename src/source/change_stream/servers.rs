//! Which of the hosts in the URI a change stream is read from, and when it must leave that host.

use std::cmp::Reverse;
use std::time::Duration;

use bson::doc;
use mongodb::Client;
use tokio::time::{sleep, timeout};

use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::mongo::{Deployment, ReplicaSet, Server, ServerDescription, no_readable_member, reinitiated};
use crate::order::{Follow, MAX_LAG_SECONDS, Role};

const MONGOS_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long the members that answer wait for those that may be frozen.
const DISCOVERY_WAIT: Duration = Duration::from_secs(2);

/// The servers that can be read now, the best first. There is at least one.
pub async fn candidates(deployment: &Deployment, follow: Follow) -> Result<Vec<Server>> {
    let Some(replica_set) = deployment.identity_shard().map(|shard| &shard.replica_set) else {
        return Ok(vec![deployment.default_server().await?]);
    };
    match follow {
        Follow::Secondary => drop(timeout(DISCOVERY_WAIT, replica_set.discovered_members()).await),
        _ => drop(replica_set.primary_preferred().await),
    }
    let mut members = replica_set.members().to_vec();
    let why = String::from_iter(members.iter().flat_map(|it| &it.failure).flat_map(|it| ["; ", &it.cause]));
    let mut failures = members.iter().filter_map(|it| it.failure.as_deref());
    let without_credentials = failures
        .find(|it| [Code::TokenUnavailable, Code::AwsCredentialsUnavailable].contains(&it.code))
        .cloned();
    let refusal = || replica_set.denial().or(without_credentials);
    members.retain(|member| is_eligible(member, replica_set, follow));
    members.sort_by_key(|member| Reverse((member.role == Some(Role::Primary), member.last_write())));
    match (members.is_empty(), follow) {
        (false, _) => Ok(members.into_iter().map(|description| description.member).collect()),
        (true, Follow::All) => Err(refusal().unwrap_or_else(|| {
            let failure = no_readable_member();
            let fix =
                format!("name every member that holds data in --uri, as no other is read; {}", failure.fix);
            Failure { cause: failure.cause + &why, fix, ..failure }
        })),
        (true, _) => Err(refusal().unwrap_or_else(|| {
            Failure::transient(
                Code::NoEligibleMember,
                format!("no member that --uri names is in the role {follow:?}, as --follow asks{why}"),
                "name every member in --uri; --follow all reads any of them",
            )
        })),
    }
}

/// A member that has stopped replicating would look like an idle one.
fn is_eligible(member: &ServerDescription, replica_set: &ReplicaSet, follow: Follow) -> bool {
    let has_role = |member: &ServerDescription| match follow {
        Follow::All => member.is_readable(),
        Follow::Primary => member.role == Some(Role::Primary),
        Follow::Secondary => member.role == Some(Role::Secondary),
    };
    let committed = |member: &ServerDescription| member.heartbeat.map_or(0, |it| it.last_committed.seconds);
    let furthest = replica_set.members().iter().filter(|it| has_role(it)).map(committed).max().unwrap_or(0);
    has_role(member) && committed(member).saturating_add(MAX_LAG_SECONDS) >= furthest
}

/// Returns once the server is no longer fit to be read. A cursor would wait for a frozen server without end.
pub async fn unfit(replica_set: Option<ReplicaSet>, server: Server, follow: Follow) -> Failure {
    let Some(replica_set) = replica_set else {
        loop {
            sleep(MONGOS_CHECK_INTERVAL).await;
            if let Err(failure) = server.heartbeat().await {
                return failure;
            }
        }
    };
    loop {
        let (changed, members) = (replica_set.changed(), replica_set.members());
        if replica_set.is_replaced() {
            return reinitiated(&replica_set.latest_identity());
        }
        let own = members.iter().find(|it| it.member.address() == server.address());
        if !own.is_some_and(|own| is_eligible(own, &replica_set, follow)) {
            let why = own.and_then(|own| own.failure.as_ref());
            let why = why.map_or("it has another role now, or has fallen behind", |failure| &failure.cause);
            let cause = format!("the change stream leaves {}: {why}", server.address());
            return Failure::transient(Code::NoEligibleMember, cause, "check that member")
                .with_member(server.address());
        }
        changed.await;
    }
}

/// For MongoDB 5.0. Outside a cluster, the writes that are marked `fromMigrate` are those of a clone, and none is of a
/// chunk's migration.
pub async fn is_unsharded(server: &Server) -> Result<bool> {
    let hello = async |client: Client| client.database("admin").run_command(doc! { "hello": 1 }).await;
    Ok(!server.is_router() && !server.call(server.timeout(), hello).await?.contains_key("$configServerState"))
}
