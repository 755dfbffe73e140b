//! How far back a change stream can start, and whether its history is still the one that was read.
//!
//! Without the oplog, the only way to find its oldest entry is to ask for a stream from one time after another.

use std::time::Duration;

use tokio::time::timeout;

use super::merge::MergedEvents;
use super::request::{Request, StreamError};
use super::streams::ChangeStreams;
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::{GlobalPosition, Namespace, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::Deployment;
use crate::source::lost::RolledBack;
use crate::state::LastEvent;

/// A server refuses a start at the first entry that it reads, but answers otherwise only at the first event, which may
/// lie far on. So silence counts as consent.
const REFUSAL_WAIT: Duration = Duration::from_millis(500);

pub async fn resolve_start(
    deployment: &Deployment,
    settings: &Settings,
    start: Start,
) -> Result<GlobalPosition> {
    Ok(GlobalPosition::before(match start {
        Start::At(start) => return Ok(start),
        Start::Now | Start::Snapshot => deployment.topology().await?.fresh_last_committed().await?.next(),
        Start::Earliest => ChangeStreams::connect(deployment, settings).await?.earliest().await?,
    }))
}

impl ChangeStreams {
    /// Whether a stream can start at this time. A wrong answer is always a yes, which the stream itself then corrects.
    pub async fn reaches_back_to(&self, time: Timestamp) -> Result<bool> {
        // Unwatched events end the wait sooner.
        let request = Request { conditions: Vec::new(), ..self.searching(None).swap_remove(0) };
        let mut events = MergedEvents::with_small_batches(vec![request], time.previous());
        let first_progress = async {
            while events.reached() < time {
                events.fetch(None).await?;
            }
            Ok(())
        };
        match timeout(REFUSAL_WAIT + 8 * self.round_trip().await?, first_progress).await {
            Ok(Err(StreamError::HistoryLost)) => Ok(false),
            Ok(Err(StreamError::Failed(failure))) if failure.is_transient() => Err(failure),
            _ => Ok(true),
        }
    }

    /// The earliest time that a stream can start at. That is next to zero while the oplog has all its entries.
    pub async fn earliest(&self) -> Result<Timestamp> {
        let (first, now) = (Timestamp::new(1, 0), self.server().heartbeat().await?.last_write);
        if self.reaches_back_to(first).await? {
            return Ok(first);
        }
        // Each search widens its steps first, as the answer lies far nearer to its start than to its end.
        let is_lost = async |time| Ok(!self.reaches_back_to(time).await?);
        let seconds_back = |back: u32| Timestamp::new(now.seconds.saturating_sub(back), 0);
        let second = seconds_back(first_where(async |back| is_lost(seconds_back(back)).await).await?).seconds;
        let is_kept = async |increment| self.reaches_back_to(Timestamp::new(second, increment)).await;
        // No second has this many entries, so the oplog begins in the next.
        const MANY: u32 = 1 << 24;
        Ok(match is_kept(MANY).await? {
            true => Timestamp::new(second, first_where(is_kept).await?),
            false => Timestamp::new(second + 1, 0),
        })
    }

    /// For how many seconds before `time` there is history, to within a tenth. `None` if no entry has expired yet.
    pub async fn seconds_kept_before(&self, time: Timestamp) -> Result<Option<u32>> {
        if self.reaches_back_to(Timestamp::new(1, 0)).await? {
            return Ok(None);
        }
        let (mut kept, mut lost) = (1, time.seconds.max(1));
        while lost - kept > 1 + kept / 10 {
            let middle = ((u64::from(kept) * u64::from(lost)).isqrt() as u32).max(kept + 1);
            match self.reaches_back_to(Timestamp::new(time.seconds - middle, 0)).await? {
                true => kept = middle,
                false => lost = middle,
            }
        }
        Ok(Some(kept))
    }

    /// Finds out whether an event that was read before is gone, though its time has not expired. Nothing is found out if
    /// its collection is no longer watched.
    pub async fn find_rollback(&self, LastEvent { ts, ns }: &LastEvent) -> Result<Option<RolledBack>> {
        let Some(request) = self.around(Namespace::parse(ns.as_bytes())) else { return Ok(None) };
        let mut events = MergedEvents::with_small_batches(vec![request], ts.previous());
        match events.next(*ts).await {
            Ok(None) => Ok(Some(RolledBack { missing: *ts, next: events.complete().next() })),
            Err(StreamError::Failed(failure)) if failure.is_transient() => Err(failure),
            // The stream itself reports any other error, if that concerns it.
            Ok(Some(_)) | Err(_) => Ok(None),
        }
    }

    /// Fails if `--from` names an event, and there is none at its time. The history must reach back to that.
    pub async fn check_event(&self, from: Position, last_write: Timestamp) -> Result<()> {
        let (ts, unfiltered) = (from.ts(), |request| Request { conditions: Vec::new(), ..request });
        if !from.names_entry() {
            return Ok(());
        }
        let requests = self.searching(None).into_iter().map(unfiltered).collect();
        if ts <= last_write
            && MergedEvents::with_small_batches(requests, ts.previous()).next(ts).await?.is_some()
        {
            return Ok(());
        }
        Err(Failure::usage(
            Code::StartNotFound,
            format!("--from names an event at {ts}, but there is none at that time in {}", self.targets()),
            "check the _id, and that it came from this deployment; or give a time",
        ))
    }

    async fn round_trip(&self) -> Result<Duration> {
        Ok(self.server().heartbeat().await?.round_trip)
    }
}

/// The least number that passes a test which all greater numbers pass too.
async fn first_where(test: impl AsyncFn(u32) -> Result<bool>) -> Result<u32> {
    let (mut least, mut greatest) = (0, 1_u32);
    while greatest < u32::MAX && !test(greatest).await? {
        (least, greatest) = (greatest + 1, greatest.saturating_mul(4));
    }
    while least < greatest {
        let middle = least.midpoint(greatest);
        if test(middle).await? { greatest = middle } else { least = middle + 1 }
    }
    Ok(least)
}
