//! Checks the records of `--transactions` and `--heartbeat` against the events, all in the `change-event` format.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::records::BinaryRecord;

/// Each transaction must have its two ends, and they and its events must agree. Returns how many there are.
///
/// A commit in Kafka takes an offset in each partition that it has written to. So if a transaction `must_be_atomic`, no
/// offset may be missing between its ends.
pub fn ensure_whole_transactions(
    events: &[BinaryRecord],
    ends: &[BinaryRecord],
    must_be_atomic: bool,
) -> Result<usize> {
    // By the commit and the transaction. Sets leave out what at-least-once delivery repeats.
    let mut published = BTreeMap::<_, BTreeSet<_>>::new();
    for event in events.iter().filter(|it| it.value.is_some()).map(BinaryRecord::json) {
        let event = event?;
        let (place, name) = (&event["transaction"], format!("{}.{}", event["ns"]["db"], event["ns"]["coll"]));
        ensure!(place.is_null() == event["lsid"].is_null(), "only one of transaction and lsid is in {event}");
        if !place.is_null() {
            let orders = [&place["total_order"], &place["data_collection_order"]].map(Value::as_u64);
            let entry = published.entry((commit_of(&event)?, place["id"].to_string())).or_default();
            entry.insert((event["_id"].to_string(), name.replace('"', ""), orders));
        }
    }

    let (mut begun, mut ended) = (BTreeMap::new(), BTreeSet::new());
    for (place, record) in ends.iter().enumerate() {
        let end = record.json()?;
        let key = (commit_of(&end)?, end["id"].to_string());
        if end["status"] == "BEGIN" {
            begun.insert(key, place);
            continue;
        }
        let begin = *begun.get(&key).with_context(|| format!("no BEGIN goes before {end}"))?;
        let between = ends[begin..place].iter().filter(|it| it.partition == record.partition).count();
        let is_torn = record.offset - ends[begin].offset > between as i64;
        ensure!(!(must_be_atomic && is_torn), "torn: Kafka has committed between the ends of {end}");

        let mut counts = BTreeMap::<&str, u64>::new();
        for ((id, name, orders), total) in published.get(&key).into_iter().flatten().zip(1..) {
            let count = counts.entry(name).or_default();
            *count += 1;
            ensure!(*orders == [Some(total), Some(*count)], "event {id} has the orders {orders:?}");
        }
        let listed = Value::from_iter(
            counts.iter().map(|(name, count)| json!({ "data_collection": name, "event_count": count })),
        );
        let is_right =
            end["event_count"] == counts.values().sum::<u64>() && end["data_collections"] == listed;
        ensure!(is_right, "the events are {counts:?}, and their end is {end}");
        ensure!(ended.insert(key) || !must_be_atomic, "{end} is repeated");
    }
    let unended = published.keys().chain(begun.keys()).find(|key| !ended.contains(key));
    unended.map_or(Ok(ended.len()), |key| anyhow::bail!("the transaction {key:?} has no END"))
}

/// No heartbeat may have reached the broker before an event that it covers. Both topics must have `LogAppendTime`. Returns
/// how many heartbeats cover more events than the one before.
pub fn ensure_true_heartbeats(events: &[BinaryRecord], heartbeats: &[BinaryRecord]) -> Result<usize> {
    let mut first_deliveries = BTreeMap::new();
    for record in events.iter().filter(|it| it.value.is_some()) {
        let event = record.json()?;
        let first =
            first_deliveries.entry((time_of(&event)?, event["_id"].to_string())).or_insert(record.timestamp);
        *first = record.timestamp.min(*first);
    }
    let (mut covered, mut latest, mut telling) = (first_deliveries.into_iter().peekable(), None, 0);
    for record in heartbeats {
        let (time, before) = (time_of(&record.json()?)?, latest.clone());
        while let Some((event, delivered)) = covered.next_if(|((event_time, _), _)| *event_time <= time) {
            latest = latest.max(Some((delivered, event)));
        }
        telling += usize::from(latest != before);
        if let Some((delivered, (_, id))) = &latest {
            ensure!(*delivered <= record.timestamp, "the heartbeat for {time:?} is ahead of event {id}");
        }
    }
    Ok(telling)
}

/// The time and the shard, with which the ids of a commit begin.
fn commit_of(record: &Value) -> Result<String> {
    Ok(record["_id"].as_str().and_then(|id| id.get(..25)).context("it has no _id")?.to_owned())
}

fn time_of(record: &Value) -> Result<[u64; 2]> {
    let time = &record["clusterTime"]["$timestamp"];
    time["t"].as_u64().zip(time["i"].as_u64()).map(Into::into).context("it has no clusterTime")
}
