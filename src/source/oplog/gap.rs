//! Where a stream can go on when the oplog of one shard no longer has its position.

use tracing::warn;

use super::member::OplogMember;
use super::start::resolve_start;
use crate::config::{OnHistoryLost, Start};
use crate::event::{Position, ShardIndex, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::Deployment;
use crate::source::item::Gap;
use crate::source::lost::{LostHistory, RolledBack};
use crate::state::{CONFIG_SHARD, ResumePoint, ShardPosition};

pub enum Loss {
    Expired(LostHistory),
    RolledBack(RolledBack),
}

/// The stream stands `at` this point. If the `policy` is to stop, no server is asked where to go on.
pub async fn gap_after<M: OplogMember>(
    deployment: &Deployment<M>,
    policy: OnHistoryLost,
    task_shard: Option<&str>,
    at: &ResumePoint,
    shard: ShardIndex,
    loss: Loss,
) -> Result<Gap> {
    let place = at.shards[shard].shard.as_ref().map(|shard| format!(" on {shard}")).unwrap_or_default();
    let (mut failure, lost) = match loss {
        Loss::Expired(lost) => (Failure::from(lost), lost),
        Loss::RolledBack(it) => (Failure::from(it), LostHistory { needed: it.missing, oldest: it.next }),
    };
    failure.cause += &place;
    if policy == OnHistoryLost::Stop {
        return Err(failure);
    }
    if matches!(loss, Loss::RolledBack(_)) {
        warn!(code = %failure.code, "{}", failure.cause);
    }
    let gap = |skipped, shards| Gap { failure, skipped, resume_at: Some(ResumePoint::new(shards, None)) };

    // A new snapshot makes all earlier changes needless. But a pool's task must not jump past its migration barriers,
    // since at each it hands off the snapshots that it has not finished.
    if policy == OnHistoryLost::Snapshot && task_shard.is_none() {
        let topology = deployment.topology().await?;
        let now = resolve_start(&topology, Start::Now).await?;
        let skipped =
            format!("all changes from {} to {}", first_skipped(lost, &at.shards), now.position.ts());
        return Ok(gap(skipped, topology.positions_at(now)));
    }
    let (from, mut shards) = (first_skipped(lost, &at.shards[shard..=shard]), at.shards.clone());
    shards[shard].position = Position::Within { ts: lost.oldest, index: 0 };
    if shards[shard].identifies_deployment() && task_shard.is_none_or(|it| it == CONFIG_SHARD) {
        // The gap may hide that a shard was added.
        let mut listed = deployment.listed_shards().await?;
        listed.retain(|listed| !shards.iter().any(|known| known.is_in(&listed.name)));
        shards.extend(
            listed.into_iter().map(|new| ShardPosition::in_new_shard(new, Position::Time { ts: from })),
        );
    }
    Ok(gap(format!("all changes{place} from {from} to {}", lost.oldest), shards))
}

/// A shard's oplog is fetched ahead of the merged stream. What was fetched and not yet published is skipped too.
fn first_skipped(lost: LostHistory, moved: &[ShardPosition]) -> Timestamp {
    moved.iter().map(|shard| shard.position.ts()).fold(lost.needed, Timestamp::min)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::ShardAddress;

    #[test]
    fn a_gap_begins_where_the_stream_stands_and_not_where_the_fetching_had_come_to() {
        let [slowest, published, needed, oldest] = [1, 2, 3, 4].map(|seconds| Timestamp::new(seconds, 1));
        let positions = [("a", published), ("b", slowest)].map(|(name, ts)| {
            let shard = ShardAddress { name: name.to_owned(), hosts: format!("{name}/h:1") };
            ShardPosition::in_new_shard(shard, Position::After { ts })
        });
        assert_eq!(first_skipped(LostHistory { needed, oldest }, &positions[..1]), published);
        assert_eq!(first_skipped(LostHistory { needed, oldest }, &positions), slowest);
    }
}
