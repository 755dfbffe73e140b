use tracing::warn;

use crate::code::Code;
use crate::config::{OnHistoryLost, Settings};
use crate::event::Position;
use crate::failure::{Failure, Result, Severity};
use crate::state::Snapshots;
use crate::telemetry::Totals;

/// What the stream does when it cannot go on without a gap, as `--on-history-lost` says.
#[derive(Clone, Copy)]
pub struct GapPolicy<'a> {
    settings: &'a Settings,
    totals: &'a Totals,
}

impl<'a> GapPolicy<'a> {
    pub fn new(settings: &'a Settings, totals: &'a Totals) -> Self {
        Self { settings, totals }
    }

    /// Fails with `loss`, unless the settings allow the gap.
    pub fn accept(self, loss: Failure, skipped: &str, snapshots: &mut Snapshots) -> Result<()> {
        let remedy = match self.settings.on_history_lost {
            OnHistoryLost::Stop => return Err(loss),
            OnHistoryLost::Skip => "",
            OnHistoryLost::Snapshot => {
                snapshots.start_over_after_gap(&self.settings.decoder.filter);
                " and taking a new snapshot of every watched collection"
            }
        };
        let total = self.totals.gaps.add(1);
        warn!(
            code = %Code::GapSkipped,
            total,
            "history is lost: skipping {skipped}{remedy}, as --on-history-lost allows (gaps so far: {total})"
        );
        Ok(())
    }

    /// For a shard that was removed, and whose oplog cannot be read from where the stream stands in it.
    pub fn accept_removed_shard(
        self,
        shard: &str,
        position: Position,
        snapshots: &mut Snapshots,
    ) -> Result<()> {
        let loss = Failure::new(
            Code::HistoryLost,
            Severity::Gap,
            format!("history is lost: {shard} has left the cluster, and its oplog cannot be read {position}"),
            "if the checkpoint names that shard and its servers still exist, start them until optail has read it \
             to its end. Otherwise take a new snapshot with --on-history-lost snapshot, go on without its changes \
             with --on-history-lost skip, or move with `optail checkpoint set earliest` (or a later --from)",
        );
        self.accept(
            loss,
            &format!("the changes {position} and later on {shard}, which has left the cluster"),
            snapshots,
        )
    }
}
