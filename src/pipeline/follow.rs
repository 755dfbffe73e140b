//! Takes turns between the oplog and the chunks of a snapshot.
//!
//! A chunk is read as of the end of a stretch, and the stream goes no further until that chunk is published. So it
//! stands after every change that it shows, and before every change that it lacks. The time is reserved as soon as
//! the stretch is in hand, so the server reads the next chunks while the last ones, and the stretch, are formatted.

use futures_util::future::OptionFuture;
use tracing::warn;

use super::attempt::Stream;
use super::copier::Copier;
use super::handover::Peers;
use super::membership;
use super::read::{Reader, Sources};
use crate::code::Code;
use crate::config::OnHistoryLost;
use crate::failure::{Failure, Result, Severity};
use crate::oplog::ShardChange;
use crate::source::{Feeds, LostHistory, News, Turn};

/// Returns at `--until`, or with a failure after queueing all that came before it.
pub async fn follow(
    stream: &Stream,
    mut feeds: Feeds<'_>,
    mut reader: Reader<'_>,
    mut copier: Copier,
) -> Result<()> {
    if let Some(router) = stream.deployment.router() {
        reader.doubts_drops = router.logs_moves_as_drops;
        reader.recall_prepared(&feeds.archive()).await?;
    }
    let unit = stream.post.as_ref().zip(reader.outlet().unit.as_ref());
    let peers = unit.map(|(post, unit)| Peers { stream, board: &post.board, shard: unit.shard.clone() });
    let is_to_be_divided = peers.is_none() && stream.is_shared_by_shard();

    while !reader.is_done() {
        if is_to_be_divided && reader.divide_if_possible() {
            break;
        }
        let is_copying = reader.outlet().snapshots.is_busy();
        let goal = if is_copying { copier.horizon() } else { stream.until };
        let goal = goal.max(is_to_be_divided.then(|| reader.began_through()));
        let next = tokio::select! {
            biased;
            next = feeds.next(goal, &stream.progress.activity.faults) => Some(next),
            () = copier.has_work(is_copying) => None,
            Some(()) = OptionFuture::from(peers.as_ref().map(|peers| peers.has_request(reader.outlet()))) => None,
        };
        let free_time = match &next {
            None => Some(reader.reached()),
            Some(Ok(Turn::Stretch(stretch))) if !stretch.is_backlog => Some(stretch.through),
            Some(_) => None,
        };
        let round = free_time.map(|time| copier.start_round(time, &reader.outlet().snapshots));
        peers.iter().try_for_each(|peers| peers.tend(reader.outlet()))?;
        copier.publish_and_tend(&mut reader).await?;

        let outlet = reader.outlet();
        match next.transpose()? {
            None => {}
            Some(Turn::Stretch(stretch)) => {
                let archive = feeds.archive();
                let sources = Sources { chains: &archive.panels, archive: Some(&archive) };
                reader
                    .read(feeds.entries(stretch), stretch.through, feeds.scanned(stretch), &sources)
                    .await?;
                feeds.release(stretch);
            }
            Some(Turn::News(ts, News::Handovers(handovers))) => {
                if let Some(peers) = &peers {
                    peers.pass(ts, &handovers, outlet).await?;
                }
            }
            Some(Turn::News(ts, News::Shard(change))) => {
                if let (ShardChange::Removed { name }, Some(root)) = (&change, &peers)
                    && root.shard != *name
                {
                    root.await_retirement(name, outlet).await?;
                }
                membership::apply(change, ts, &mut outlet.standings);
                break;
            }
            Some(Turn::Lost { shard, lost }) => {
                stream.gap_policy().skip(&stream.deployment, (shard, lost), outlet).await?;
                outlet.prepared_since = None;
                break;
            }
            Some(Turn::RolledBack { shard, rolled_back }) => {
                let mut loss = Failure::from(rolled_back);
                loss.cause.extend(outlet.standings[shard].shard.iter().map(|shard| format!(" on {shard}")));
                if stream.settings.on_history_lost == OnHistoryLost::Stop {
                    return Err(loss);
                }
                warn!(
                    code = %loss.code,
                    shard = outlet.standings[shard].shard.as_ref().map(|shard| &shard.name),
                    "{}",
                    loss.cause
                );
                let lost = LostHistory { needed: rolled_back.missing, oldest: rolled_back.next };
                stream.gap_policy().skip(&stream.deployment, (shard, lost), outlet).await?;
                outlet.prepared_since = None;
                break;
            }
        }
        if let Some(round) = round {
            copier.finish_round(round, &mut reader, &feeds).await?;
        }
    }
    reader.outlet().flush().await;
    if reader.is_done() {
        Ok(())
    } else {
        Err(Failure::new(Code::Restart, Severity::Routine, "the checkpoint has jumped", "go on"))
    }
}
