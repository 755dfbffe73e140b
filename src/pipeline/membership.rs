//! Shards that come and go, and history that is lost. Each changes the checkpoint, and the pipeline is then built
//! again from there.

use tracing::{info, warn};

use super::outlet::Outlet;
use crate::admin::Progress;
use crate::checkpoint::{ShardAddress, Standing, Unit};
use crate::code::Code;
use crate::config::{OnHistoryLost, Settings, Start};
use crate::event::{Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::oplog::ShardChange;
use crate::snapshot::Snapshots;
use crate::source::{self, Deployment, LostHistory};

/// The stream stands just before `ts`, the time of the change in the config server's oplog.
pub fn apply(change: ShardChange, ts: Timestamp, standings: &mut Vec<Standing>) {
    match change {
        ShardChange::Added { name, hosts } => {
            let shard = ShardAddress { name, hosts };
            info!(
                code = %Code::ShardAdded,
                shard = shard.name,
                "{shard} was added at {ts}; following it from there"
            );
            standings.push(Standing::in_new_shard(shard, Position::Time { ts }));
        }
        ShardChange::Removed { name } => {
            info!(
                code = %Code::ShardRemoved,
                shard = name,
                "shard {name:?} was removed at {ts}, and has been read to its end"
            );
            standings.retain(|standing| !standing.is_in(&name));
        }
    }
    standings.iter_mut().filter(|standing| standing.is_anchor()).for_each(|config| config.position.pass(ts));
}

/// What the stream does when it cannot go on without a gap.
#[derive(Clone, Copy)]
pub struct GapPolicy<'a> {
    pub settings: &'a Settings,
    pub progress: &'a Progress,
}

impl GapPolicy<'_> {
    /// Fails with `loss`, unless the settings allow the gap.
    pub fn accept(self, loss: Failure, what: &str, snapshots: &mut Snapshots) -> Result<()> {
        let remedy = match self.settings.on_history_lost {
            OnHistoryLost::Stop => return Err(loss),
            OnHistoryLost::Skip => "",
            OnHistoryLost::Snapshot => {
                snapshots.start_over(&self.settings.decoder.filter);
                " and copying every watched collection again"
            }
        };
        let total = self.progress.totals.gaps.add(1);
        warn!(
            code = %Code::GapSkipped,
            total,
            "history is lost: skipping {what}{remedy}, as --on-history-lost allows (gaps so far: {total})"
        );
        Ok(())
    }

    /// Moves the stream past what the oplog of one shard no longer has.
    pub async fn skip(
        self,
        deployment: &Deployment,
        (shard, lost): (usize, LostHistory),
        outlet: &mut Outlet<'_>,
    ) -> Result<()> {
        let Outlet { standings, snapshots, unit, .. } = outlet;
        let (mut loss, address) = (Failure::from(lost), standings[shard].shard.clone());
        let place = address.as_ref().map(|shard| format!(" on {shard}")).unwrap_or_default();
        loss.cause += &place;
        let from = first_skipped(lost, &standings[shard..=shard]);
        // A unit must not jump past its hand-overs: at each, it bequeaths what it has yet to copy.
        if self.settings.on_history_lost == OnHistoryLost::Snapshot && unit.is_none() {
            let topology = deployment.topology().await?;
            let now = source::resolve_start(&topology, Start::Now).await?;
            self.accept(
                loss,
                &format!("all changes from {} to {}", first_skipped(lost, standings), now.position.ts()),
                snapshots,
            )?;
            *standings = topology.standings_at(now);
            return Ok(());
        }
        self.accept(loss, &format!("all changes{place} from {from} to {}", lost.oldest), snapshots)?;
        standings[shard].position = Position::Within { ts: lost.oldest, index: 0 };
        if standings[shard].is_anchor() && unit.as_ref().is_none_or(Unit::is_root) {
            // The gap may hide that a shard was added.
            let mut listed = deployment.listed_shards().await?;
            listed.retain(|shard| !standings.iter().any(|standing| standing.is_in(&shard.name)));
            let start = Position::Time { ts: from };
            standings.extend(listed.into_iter().map(|shard| Standing::in_new_shard(shard, start)));
        }
        Ok(())
    }

    /// For a shard that was removed, and cannot be read from where the stream stands in it.
    pub fn give_up(self, which: &str, position: Position, snapshots: &mut Snapshots) -> Result<()> {
        let loss = Failure::new(
            Code::HistoryLost,
            Severity::Gap,
            format!("history is lost: {which} has left the cluster, and its oplog cannot be read {position}"),
            "if the checkpoint names that shard and its servers still exist, start them until optail has read it \
             to its end. Otherwise copy the collections again with --on-history-lost snapshot, go on without its \
             changes with --on-history-lost skip, or move with `optail checkpoint set earliest` (or a later --from)",
        );
        self.accept(
            loss,
            &format!("the changes {position} and later on {which}, which has left the cluster"),
            snapshots,
        )
    }
}

/// A shard's oplog is fetched ahead of the merged stream. What was fetched and not yet published is skipped too.
fn first_skipped(lost: LostHistory, moved: &[Standing]) -> Timestamp {
    moved.iter().map(|standing| standing.position.ts()).fold(lost.needed, Timestamp::min)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_begins_where_the_stream_stands_and_not_where_the_fetching_had_come_to() {
        let [slowest, published, needed, oldest] = [1, 2, 3, 4].map(|seconds| Timestamp::new(seconds, 1));
        let standings = [("a", published), ("b", slowest)].map(|(name, ts)| {
            let shard = ShardAddress { name: name.to_owned(), hosts: format!("{name}/h:1") };
            Standing::in_new_shard(shard, Position::After { ts })
        });
        assert_eq!(first_skipped(LostHistory { needed, oldest }, &standings[..1]), published);
        assert_eq!(first_skipped(LostHistory { needed, oldest }, &standings), slowest);
    }
}
