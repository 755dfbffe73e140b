//! Whether one replica set's oplog can be read, how far back it goes, and whether that is far enough.

use futures_util::future::join_all;

use super::Report;
use super::members::shard_prefix;
use super::report::counted;
use crate::code::Code;
use crate::config::{OnHistoryLost, Settings};
use crate::event::{Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::mongo::{Oldest, Shard};
use crate::order::Role;
use crate::source::oplog::{CursorError, try_cursor};
use crate::source::{LostHistory, RolledBack};
use crate::state::WAYS_OUT_OF_ANOTHER_DEPLOYMENT;

const HOUR: u32 = 3600;

/// An outage that begins at night lasts this long before anyone looks.
const SHORT_WINDOW: u32 = 8 * HOUR;

/// The start may lie this far after the last write of an idle replica set without counting as in the future.
const IDLE_SECONDS: u32 = 60;

/// What the members of one replica set answered when a cursor was opened at the stream's start.
#[derive(Default)]
pub struct OplogCheck {
    has_start: bool,
    /// The oldest entry that any member has.
    oldest: Option<Oldest>,
    foreign: Option<String>,
    rolled_back: Option<RolledBack>,
    /// Each failure, and whether it would stop the stream although other members can be read.
    failures: Vec<(Failure, bool)>,
    unanswered: Vec<String>,
}

impl OplogCheck {
    pub async fn run(settings: &Settings, shard: &Shard, start: Option<Position>) -> Self {
        let members = shard.replica_set.discovered_members().await;
        let (up, down): (Vec<_>, Vec<_>) = members.iter().partition(|server| server.failure.is_none());
        let tries = up.iter().map(async |server| -> Result<(Oldest, Result<(), CursorError>)> {
            let oldest = server.member.oldest().await?;
            let start = start.unwrap_or(Position::Time { ts: server.last_write().max(oldest.ts) });
            Ok((
                oldest,
                try_cursor(&server.member, &shard.replica_set.identity, &settings.decoder, start).await,
            ))
        });
        let unanswered = down.iter().map(|server| server.member.address().to_owned()).collect();
        let mut check = Self { unanswered, ..Self::default() };
        for (server, outcome) in up.iter().zip(join_all(tries).await) {
            let (oldest, opened) = outcome.map_or_else(
                |failure| (None, Err(CursorError::Failed(failure))),
                |(oldest, opened)| (Some(oldest), opened),
            );
            check.oldest = check.oldest.into_iter().chain(oldest).min_by_key(|oldest| oldest.ts);
            match opened {
                Ok(()) => check.has_start = true,
                Err(CursorError::Expired { .. }) => {}
                Err(CursorError::RolledBack(rolled_back)) => check.rolled_back = Some(rolled_back),
                Err(CursorError::Foreign(reason)) => {
                    check.foreign = Some(format!("{} {reason}", server.member.address()))
                }
                Err(CursorError::Failed(failure)) if failure.is_transient() => {
                    check.unanswered.push(server.member.address().to_owned());
                    check.failures.push((failure, false));
                }
                Err(CursorError::Failed(failure)) => {
                    check.failures.push((failure, server.role == Some(Role::Primary)))
                }
            }
        }
        check
    }

    /// `start` holds the origin of the position, such as `--from`, and the position.
    pub fn judge(
        mut self,
        settings: &Settings,
        shard: &Shard,
        start: Option<(&str, Position)>,
        report: &mut Report,
    ) {
        let newest = shard.replica_set.last_write();
        // Members tend to fail alike, so only the most severe failure is reported.
        self.failures.sort_by_key(|(failure, is_decisive)| (!is_decisive, failure.is_transient()));
        let has_failed = !self.failures.is_empty();
        if let Some((failure, is_decisive)) = self.failures.into_iter().next() {
            report.fail_if(is_decisive || !self.has_start, shard.explain(failure));
        }
        if self.oldest.is_none() && !has_failed {
            let cause = format!("the oplog could not be tried, as none of {:?} answers", self.unanswered);
            return report.fail(shard.explain(Failure::transient(
                Code::MongodbUnreachable,
                cause,
                "bring those back",
            )));
        }
        let Some(oldest) = self.oldest.filter(|_| self.has_start || !has_failed) else { return };
        report_window(&format!("{}the oplog can be read, and", shard_prefix(shard)), oldest, newest, report);
        let Some((what, start)) = start else { return };
        let needed = start.ts();
        if self.has_start {
            report_headroom(
                &format!("{}{what} is {start}", shard_prefix(shard)),
                needed,
                Some(oldest),
                newest,
                report,
            );
        } else if !self.unanswered.is_empty() {
            report.fail(shard.explain(Failure::transient(
                Code::OplogUnavailable,
                format!(
                    "no member that answers has the oplog from {needed}, so the stream would wait for {:?}",
                    self.unanswered
                ),
                "bring those back, or remove them from the replica set",
            )));
        } else if let Some(foreign) = self.foreign {
            report.fail(shard.explain(Failure::new(
                Code::DeploymentMismatch,
                Severity::Gap,
                format!("{what} belongs to another deployment, or the replica set was rebuilt: it is {start}, but {foreign}"),
                WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
            )));
        } else {
            let expired = || LostHistory { needed, oldest: oldest.ts }.into();
            report_loss(
                settings,
                shard.explain(self.rolled_back.map_or_else(expired, Failure::from)),
                report,
            );
        }
    }
}

pub fn report_loss(settings: &Settings, mut loss: Failure, report: &mut Report) {
    let stops = settings.on_history_lost == OnHistoryLost::Stop;
    if !stops {
        "none is needed, as --on-history-lost accepts the gap; a larger oplog (replSetResizeOplog) prevents the next"
            .clone_into(&mut loss.fix);
    }
    report.fail_if(stops, loss);
}

pub fn report_window(subject: &str, oldest: Oldest, newest: Timestamp, report: &mut Report) {
    let window = newest.seconds.saturating_sub(oldest.ts.seconds);
    let fact = format!("{subject} holds {}", duration(window));
    if oldest.starts_the_set {
        report.ok(&format!("{fact}, all since the replica set was created"));
    } else if window < SHORT_WINDOW {
        report.warn(
            Code::OplogWindowShort,
            &format!("{fact}: a longer outage of optail or of its output would lose changes"),
            "enlarge it with replSetResizeOplog, or set its minRetentionHours",
        );
    } else {
        report.ok(&fact);
    }
}

pub fn report_headroom(
    description: &str,
    start: Timestamp,
    oldest: Option<Oldest>,
    newest: Timestamp,
    report: &mut Report,
) {
    if start.seconds > newest.seconds.saturating_add(IDLE_SECONDS) {
        let cause =
            format!("{description}, later than the last write, {newest}; nothing is published until then");
        return report.warn(Code::StartInFuture, &cause, "check the time and its zone");
    }
    let behind = newest.seconds.saturating_sub(start.seconds);
    let Some(oldest) = oldest else {
        return report.ok(&format!("{description}, {} behind the last write", duration(behind)));
    };
    let headroom = start.seconds.saturating_sub(oldest.ts.seconds);
    let fact = format!(
        "{description}, {} behind the last write and {} after the oldest",
        duration(behind),
        duration(headroom)
    );
    if !oldest.starts_the_set && headroom < behind / 3 {
        report.warn(
            Code::OplogHeadroomLow,
            &format!("{fact}, in the quarter of the oplog that is lost next"),
            "start the stream soon, or enlarge the oplog with replSetResizeOplog",
        );
    } else {
        report.ok(&fact);
    }
}

/// Rounded down, in the largest unit of which it has two.
fn duration(seconds: u32) -> String {
    let units = [(24 * HOUR, "day"), (HOUR, "hour"), (60, "minute")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, "second"));
    counted((seconds / length) as usize, unit)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_start_near_the_end_of_an_oplog_that_rolls_gets_a_warning() {
        let line = |start, starts_the_set| {
            let (lines, printed) = mpsc::channel();
            let mut report = Report::new(move |line| lines.send(line.to_owned()).unwrap());
            let at = |hours| Timestamp::new(hours * HOUR, 1);
            report_headroom(
                "it",
                at(start),
                Some(Oldest { ts: at(100), starts_the_set }),
                at(200),
                &mut report,
            );
            printed.try_recv().unwrap()
        };
        assert_eq!(
            line(130, false),
            "ok       it, 2 days behind the last write and 30 hours after the oldest"
        );
        assert!(line(120, false).starts_with("warning") && line(120, true).starts_with("ok"));
        assert!(line(201, false).contains("later than the last write"));
    }
}
