//! Finds the cross-shard transactions that are open where a session starts.
//!
//! A part that is overlooked would put a moved document's insert before its delete. So, like a cursor, the search proves
//! that the member has the whole span: it has committed up to the stream's position, and has expired nothing before.

use bytes::Bytes;

use super::member::OplogMember;
use super::noop::bring_to;
use crate::code::Code;
use crate::event::{Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{ReplicaSet, Topology, member_behind};
use crate::source::lost::LostHistory;
use crate::source::reader::PreparedTransactions;
use crate::state::ResumePoint;

/// A stream with no record of them knows of the transactions that were prepared this long before its start.
const FIRST_LOOK_BACK_SECONDS: u32 = 15;

/// One shard's prepare, commit and abort entries.
#[derive(Default)]
struct TransactionSteps {
    entries: Vec<Bytes>,
    /// Set if the earliest may have expired.
    lost: Option<LostHistory>,
}

pub async fn recall_prepared<M: OplogMember>(
    topology: &Topology<M>,
    start: &ResumePoint,
    split_through: Option<Timestamp>,
) -> Result<PreparedTransactions> {
    let steps = topology.ask_each(async |shard| {
        let stored = start.shards.iter().find(|it| it.shard_id == shard.id);
        match (stored.filter(|_| topology.publishes(shard)), start.prepared_since) {
            (None, _) => Ok(TransactionSteps::default()),
            (Some(stored), Some(since)) => proved_steps(&shard.replica_set, since, stored.position).await,
            (Some(stored), None) => recent_steps(&shard.replica_set, start.reached(), stored.position).await,
        }
    });
    let (entries, lost): (Vec<_>, Vec<_>) = steps.await?.into_iter().map(|it| (it.entries, it.lost)).unzip();
    // A pool's task reorders nothing, and so needs no part but the one that it is about to publish.
    let lost = lost.into_iter().flatten().next().filter(|_| topology.task_shard.is_none());
    Ok(PreparedTransactions::recall(&entries, lost, split_through))
}

/// For a start that the user has chosen. It may lie in the future, or at the oldest entry, so it cannot be proved.
async fn recent_steps(
    replica_set: &ReplicaSet<impl OplogMember>,
    start: Timestamp,
    position: Position,
) -> Result<TransactionSteps> {
    let member = replica_set.primary_preferred().await?;
    if position.names_entry() {
        require_committed(&member, position).await?;
    }
    let since = Timestamp::new(start.seconds.saturating_sub(FIRST_LOOK_BACK_SECONDS), 0);
    Ok(TransactionSteps { entries: member.transaction_steps(since, position.reached()).await?, lost: None })
}

/// From the primary, or if its oplog is too short, from the member whose oplog reaches back furthest.
async fn proved_steps<M: OplogMember>(
    replica_set: &ReplicaSet<M>,
    since: Timestamp,
    position: Position,
) -> Result<TransactionSteps> {
    let steps_on = async |member: &M| {
        require_committed(member, position).await?;
        let entries = member.transaction_steps(since, position.reached()).await?;
        let oldest = member.oldest_entry().await?;
        let has_expired = !oldest.starts_the_set && oldest.ts > since;
        Ok::<_, Failure>(TransactionSteps {
            entries,
            lost: has_expired.then_some(LostHistory { needed: since, oldest: oldest.ts }),
        })
    };
    let primary = replica_set.primary_preferred().await?;
    let (mut best, mut unanswered) = (steps_on(&primary).await?, None);
    for other in replica_set.members().iter().filter(|it| it.member.address() != primary.address()) {
        let Some(lost) = best.lost else { break };
        match steps_on(&other.member).await {
            Ok(steps) if steps.lost.is_none_or(|it| it.oldest < lost.oldest) => best = steps,
            Ok(_) => {}
            Err(failure) => unanswered = Some(failure),
        }
    }
    if let Some(failure) = unanswered.filter(|_| best.lost.is_some()) {
        let cause = format!("waiting for a member that has the oplog from {since}; {}", failure.cause);
        return Err(Failure::transient(
            Code::OplogUnavailable,
            cause,
            "bring it back, or remove it from the replica set",
        ));
    }
    // If the position itself has expired, the cursor reports that.
    best.lost.take_if(|lost| lost.oldest > position.reached());
    Ok(best)
}

/// A primary that has been cut off still answers, from an oplog that ends early.
async fn require_committed(member: &impl OplogMember, position: Position) -> Result<()> {
    let through = position.reached();
    if member.newest_committed().await? >= through {
        return Ok(());
    }
    if position.names_entry() {
        return Err(member_behind(member.address(), through));
    }
    // An idle shard may have no entry that late, and shows by a noop that it has nothing before.
    bring_to(member, through).await
}
