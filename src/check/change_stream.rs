//! Whether the change stream can be opened, and from where the stream would start.

use super::Report;
use super::members::MongoDb;
use super::oplog::{report_headroom, report_loss, report_window};
use super::start::report_first_start;
use super::timeout::with_timeout;
use crate::config::{Settings, Start};
use crate::event::{Position, Timestamp};
use crate::failure::Result;
use crate::mongo::Oldest;
use crate::source::LostHistory;
use crate::source::change_stream::ChangeStreams;
use crate::state::Checkpoint;

/// With no `checkpoint`, the start is unknown, and the change stream is only tried.
pub async fn examine(
    settings: &Settings,
    mongodb: &MongoDb,
    checkpoint: Option<&Checkpoint>,
    report: &mut Report,
) {
    let streams = ChangeStreams::connect(&mongodb.deployment, settings).await;
    let Some(streams) = report.require(streams.map_err(|failure| mongodb.choice.explain(failure))) else {
        return;
    };
    report.ok(&format!("this account may open a change stream on {}", streams.targets()));
    let start = match (checkpoint.map(Checkpoint::global_position), settings.from.unwrap_or(Start::Now)) {
        (None, _) => None,
        (Some(Some(stored)), _) => Some(("the checkpoint", stored.position)),
        (Some(None), Start::At(start)) => Some(("--from", start.position)),
        (Some(None), from) => {
            report_first_start(from, report);
            None
        }
    };
    let history = examine_history(settings, mongodb, &streams, start, checkpoint, report);
    let outcome = with_timeout("trying the change stream's history", history).await;
    report.require(outcome);
}

/// `start` holds the origin of the position, such as `--from`, and the position.
async fn examine_history(
    settings: &Settings,
    mongodb: &MongoDb,
    streams: &ChangeStreams,
    start: Option<(&str, Position)>,
    checkpoint: Option<&Checkpoint>,
    report: &mut Report,
) -> Result<()> {
    if let Some((checkpoint, (_, start))) = checkpoint.zip(start)
        && let removed = checkpoint.shards_missing_from(&streams.shards().await?)
        && let Some(loss) = streams.loss_of_shards(&removed, start.ts()).await?
    {
        report_loss(settings, loss, report);
        return Ok(());
    }
    let newest = mongodb.topology.fresh_last_write().await?;
    let kept = streams.seconds_kept_before(newest).await?;
    let oldest =
        kept.map(|kept| Oldest { ts: Timestamp::new(newest.seconds - kept, 0), starts_the_set: false });
    match oldest {
        Some(oldest) => report_window("the oplog behind it", oldest, newest, report),
        None => report.ok("no entry of the oplog behind it has expired yet"),
    }
    let Some((what, start)) = start else { return Ok(()) };
    let last_event = checkpoint.and_then(|checkpoint| checkpoint.last_event.as_ref());
    if !streams.reaches_back_to(start.ts()).await? {
        report_loss(
            settings,
            LostHistory { needed: start.ts(), oldest: streams.earliest().await? }.into(),
            report,
        );
    } else if let Some(last_event) = last_event
        && let Some(rolled_back) = streams.find_rollback(last_event).await?
    {
        report_loss(settings, rolled_back.into(), report);
    } else {
        if checkpoint.is_some_and(|it| it.global_position().is_none()) {
            streams.check_event(start, newest).await?;
        }
        report_headroom(&format!("{what} is {start}"), start.ts(), oldest, newest, report);
    }
    Ok(())
}
