//! Takes turns between the oplog and the chunks of a snapshot.
//!
//! A chunk is read as of the end of a stretch, and the stream goes no further until that chunk is published. So it
//! stands after every change that it shows, and before every change that it lacks. The time is reserved as soon as
//! the stretch is in hand, so the server reads the next chunks while the last ones, and the stretch, are formatted.

use super::attempt::Stream;
use super::copier::Copier;
use super::membership;
use super::read::{Reader, Sources};
use crate::failure::{Failure, Result, Severity};
use crate::source::{Feeds, Turn};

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
    while !reader.is_done() {
        let is_copying = reader.outlet().snapshots.is_busy();
        let next = tokio::select! {
            biased;
            next = feeds.next(if is_copying { copier.horizon() } else { stream.until }) => Some(next),
            () = copier.has_work(is_copying) => None,
        };
        let free_time = match &next {
            None => Some(reader.reached()),
            Some(Ok(Turn::Stretch(stretch))) if !stretch.is_backlog => Some(stretch.through),
            Some(_) => None,
        };
        let round = free_time.map(|time| copier.start_round(time, &reader.outlet().snapshots));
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
            Some(Turn::ShardChange(ts, change)) => {
                membership::apply(change, ts, &mut outlet.standings);
                break;
            }
            Some(Turn::Lost { shard, lost }) => {
                let (standings, snapshots) = (&mut outlet.standings, &mut outlet.snapshots);
                stream.gap_policy().skip(&stream.deployment, (shard, lost), standings, snapshots).await?;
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
        Err(Failure::new(Severity::Routine, "the checkpoint has jumped", "go on"))
    }
}
