//! A gap in the oplog is never skipped silently.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::time_flag;

use crate::fixtures::*;
use crate::short_oplog::{roll_over, short_oplog};

#[test]
fn a_checkpoint_that_is_older_than_the_oplog_stops_the_stream_or_is_skipped_by_choice() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?;
    stream.insert(0..1)?;
    stream.optail.catch_up(&[])?;
    let position = stream.optail.position()?;
    // A position is a cluster time or an event id, depending on where the run ended.
    let needed = match position.split_once(':') {
        Some((seconds, _)) => seconds.parse()?,
        None => u32::from_str_radix(&position[..8], 16)?,
    };
    stream.insert(1..2)?;
    roll_over(&replica_set, &replica_set.members[0])?;
    stream.insert(2..3)?;

    let facts = [&format!(" {needed}:"), "oldest", "--on-history-lost skip", "checkpoint set"];
    assert!(stream.optail.spawn(&[])?.fails_with(3, "history-lost", &facts)?.events()?.is_empty());
    assert_eq!(stream.optail.position()?, position);
    stream.optail.on_another_host()?.spawn(&[])?.fails_with(3, "history-lost", &[])?;

    let skipped = stream.optail.catch_up(&["--on-history-lost", "skip"])?;
    assert_eq!(
        ids(&skipped.reports("gap-skipped", &[])?.reports("stopped", &["gaps skipped: "])?.events()?),
        [2]
    );
    Ok(())
}

#[test]
fn lost_history_can_be_made_good_by_a_snapshot_between_markers() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?;
    stream.insert(0..3)?;
    stream.optail.catch_up(&[])?;
    stream.items.delete_one(doc! { "_id": 1 }).wait()?;
    stream.insert(3..4)?;
    roll_over(&replica_set, &replica_set.members[0])?;

    let flags = ["--on-history-lost", "snapshot", "--snapshot-markers"];
    let events = stream
        .optail
        .catch_up(&flags)?
        .reports("gap-skipped", &[])?
        .reports("snapshot-complete", &[])?
        .events()?;
    assert_eq!(operations(&events), ["snapshotBegin", "insert", "insert", "insert", "snapshotEnd"]);
    assert_eq!(ids(&snapshot_events(&events)), [0, 2, 3]);
    stream.insert(4..5)?;
    assert_eq!(ids(&stream.optail.catch_up(&flags)?.events()?), [4]);
    Ok(())
}

#[test]
fn a_gap_that_opens_while_the_output_is_blocked_stops_the_stream() -> Result<()> {
    let replica_set = short_oplog(1).start()?;
    let stream = Stream::on(&replica_set)?;
    // Keeps the oplog whole until optail's queues are full.
    replica_set.admin(doc! { "replSetResizeOplog": 1, "minRetentionHours": 1.0 })?;
    let (run, mut output) = spawn_blocked(&stream.optail, &[])?;
    stream.insert_padded(0..150, 1 << 20)?;
    let mut events = read_events(&mut output, 1)?;
    replica_set.admin(doc! { "replSetResizeOplog": 1, "minRetentionHours": 0.0 })?;
    roll_over(&replica_set, &replica_set.members[0])?;
    stream.insert(150..151)?;

    events.extend(read_events(&mut output, 150)?);
    run.fails_with(3, "history-lost", &[])?;
    assert_eq!(ids(&events), numbers(0..i64::try_from(events.len())?));
    Ok(())
}

#[test]
fn history_is_lost_only_when_no_member_has_it() -> Result<()> {
    let mut replica_set = short_oplog(3).start()?;
    replica_set.members[2].admin(doc! { "replSetResizeOplog": 1, "size": 1000.0 })?;
    let stream = Stream::on(&replica_set)?;
    stream.optail.catch_up(&[])?;
    stream.insert(0..5)?;
    roll_over(&replica_set, &replica_set.members[0])?;
    roll_over(&replica_set, &replica_set.members[1])?;
    stream.insert(5..10)?;
    let until = time_flag(replica_set.mark()?);

    replica_set.members[2].shut_down()?;
    let mut run = stream.optail.spawn(&["--until", &until])?;
    run.wait_for("oplog-unavailable", &[&replica_set.members[2].address()])?;
    replica_set.members[2].revive()?;
    assert_eq!(ids(&run.exits_with(0)?.events()?), numbers(0..10));
    Ok(())
}
