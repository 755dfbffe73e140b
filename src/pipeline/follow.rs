//! Takes turns between the oplog and the chunks of a snapshot.
//!
//! A chunk is read as of the end of a span, and the stream goes no further until that chunk is published. So it
//! stands after every change that it shows, and before every change that it lacks. The time is reserved as soon as
//! the span is in hand, so the server reads the next chunks while the last ones, and the span, are formatted.

use super::copier::Copier;
use super::read::{Reader, Sources};
use super::stop::unreadable_next;
use crate::config::{OnHistoryLost, Start};
use crate::event::Position;
use crate::failure::Result;
use crate::source::{self, Roster, Tail, TailError};

/// Returns at `--until`, or with a failure after queueing all that came before it.
pub async fn follow(
    mut tail: Tail,
    mut reader: Reader<'_>,
    mut copier: Copier,
    roster: &Roster,
) -> Result<()> {
    while !reader.is_done() {
        let next = tokio::select! {
            biased;
            next = tail.next() => Some(next),
            () = copier.has_work(reader.outlet().snapshots.is_busy()) => None,
        };
        let position = reader.position();
        let free_time = match &next {
            None => position.settled_time(),
            Some(Ok(span)) => (!span.is_backlog()).then(|| span.through()),
            Some(Err(_)) => None,
        };
        let round = free_time.map(|time| copier.start_round(time, &reader.outlet().snapshots));
        copier.publish_and_tend(reader.outlet(), position).await?;

        match next {
            None => {}
            Some(Ok(span)) => {
                let entries = span.entries().map_err(|error| unreadable_next(position, &error))?;
                let panel = tail.panel();
                reader.read(entries, span.through(), &Sources { chain: &panel, panel: Some(&panel) }).await?;
            }
            Some(Err(TailError::Lost(lost))) => {
                let resumption = match reader.settings().on_history_lost {
                    OnHistoryLost::Snapshot => source::resolve_start(roster, Start::Now).await?,
                    _ => Position::Within { ts: lost.oldest, index: 0 },
                };
                reader.skip_history(lost, resumption).await?;
                tail.jump_to(resumption);
            }
            Some(Err(TailError::Failed(failure))) => return Err(failure),
        }
        if let Some(round) = round {
            copier.finish_round(round, reader.position()).await?;
        }
    }
    Ok(())
}
