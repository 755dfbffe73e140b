//! Baselines that fetch the same data from MongoDB as optail does, and do nothing else with it.

use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use bson::{Document, RawArray, Timestamp, doc};
use futures_util::TryStreamExt;
use xtask::Wait;
use xtask::servers::MongoClient;

use super::backlog::Backlog;
use super::race::Sample;
use super::socket::read_cursor;

/// A baseline is the faster of its reads with these two sizes of batch.
pub const SMALL_BATCHES: u32 = 4096;
pub const FULL_BATCHES: u32 = 1 << 30;

/// Fetches the backlog's entries from the server at `address`.
pub fn oplog(address: &str, backlog: Backlog, batch_size: u32) -> Result<Sample> {
    let mut last = None;
    let sample = Sample::of(backlog.changes, || {
        read_cursor(address, "local", find_entries(backlog), batch_size, |batch| {
            last = last_time(batch)?.or(last);
            Ok(ControlFlow::Continue(()))
        })
    });
    sample.and_then(|sample| check_end(backlog, last).and(Ok(sample)))
}

/// The same through the driver that optail uses, which shows what that driver costs.
pub fn oplog_through_driver(replica_set: &MongoClient, backlog: Backlog) -> Result<Sample> {
    let (local, mut last) = (replica_set.client.database("local"), None);
    let fetch = async {
        let mut batches =
            local.run_cursor_command(find_entries(backlog)).batch_size(SMALL_BATCHES).batch().await?;
        while let Some(batch) = batches.try_next().await? {
            last = last_time(batch.doc_slices()?)?.or(last);
        }
        Ok(())
    };
    let sample = Sample::of(backlog.changes, || fetch.wait());
    sample.and_then(|sample| check_end(backlog, last).and(Ok(sample)))
}

/// Fetches the backlog's events and counts them.
pub fn change_stream(address: &str, backlog: Backlog, batch_size: u32) -> Result<Sample> {
    Sample::of(backlog.changes, || {
        follow_change_stream(address, backlog.from, backlog.changes, batch_size, |_| {})
    })
}

/// Hands the bytes of each batch to `visit`, until exactly so many events have come.
pub fn follow_change_stream(
    address: &str,
    from: Timestamp,
    events: i64,
    batch_size: u32,
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let stage = doc! { "$changeStream": { "allChangesForCluster": true, "startAtOperationTime": from } };
    let aggregate = doc! { "aggregate": 1, "pipeline": [stage], "cursor": {} };
    let mut left = events;
    read_cursor(address, "admin", aggregate, batch_size, |batch| {
        visit(batch.as_bytes());
        left -= count(batch);
        Ok(if left > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    ensure!(left == 0, "the change stream gave {} events, not {events}", events - left);
    Ok(())
}

/// One cursor in natural order, whose documents are counted.
pub fn scan(address: &str, documents: i64, batch_size: u32) -> Result<Sample> {
    let (find, mut found) = (doc! { "find": "orders", "hint": { "$natural": 1 } }, 0);
    let sample = Sample::of(documents, || {
        read_cursor(address, "shop", find, batch_size, |batch| {
            found += count(batch);
            Ok(ControlFlow::Continue(()))
        })
    })?;
    ensure!(found == documents, "the scan gave {found} documents");
    Ok(sample)
}

fn find_entries(backlog: Backlog) -> Document {
    // With no upper bound, the server tests only the first entry, which makes the read half as fast again.
    let filter = doc! { "ts": { "$gte": backlog.from } };
    doc! { "find": "oplog.rs", "filter": filter, "readConcern": { "level": "majority" } }
}

/// Only the server's periodic noops follow a backlog, so the last entry of the oplog is no earlier than its end.
fn check_end(Backlog { until, .. }: Backlog, last: Option<Timestamp>) -> Result<()> {
    ensure!(last >= Some(until), "the read of the oplog ended at {last:?}");
    Ok(())
}

fn last_time(batch: &RawArray) -> Result<Option<Timestamp>> {
    let entry = batch.iter_elements().last().transpose()?.map(|it| it.value()).transpose()?;
    Ok(entry.and_then(|entry| entry.as_document()?.get_timestamp("ts").ok()))
}

fn count(batch: &RawArray) -> i64 {
    batch.iter_elements().map(|_| 1).sum()
}
