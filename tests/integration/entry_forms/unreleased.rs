//! Entries that no server here logs for a user's collection. They are made by hand, and replayed.

use anyhow::Result;
use bson::{Document, Timestamp, doc};
use xtask::daemon::Run;

use crate::fixtures::{ids, optail};

/// The time of the entry with this number, counted from 1. Zero stands for no entry.
fn time(number: u32) -> Timestamp {
    Timestamp { time: if number == 0 { 0 } else { 1_800_000_000 }, increment: number }
}

fn replay(entries: &[Document], flags: &[&str]) -> Result<Run> {
    let (optail, mut dump) = (optail()?, Vec::new());
    for (number, entry) in (1..).zip(entries) {
        with(entry.clone(), doc! { "ts": time(number) }).to_writer(&mut dump)?;
    }
    std::fs::write(optail.home().join("dump"), dump)?;
    optail.replay(&[&["dump"], flags].concat())
}

fn with(mut entry: Document, fields: Document) -> Document {
    entry.extend(fields);
    entry
}

fn insert(collection: &str, id: i32) -> Document {
    doc! { "op": "i", "ns": format!("shop.{collection}"), "o": { "_id": id } }
}

fn in_session(command: Document, previous: u32) -> Document {
    doc! {
        "op": "c", "ns": "admin.$cmd", "o": command,
        "lsid": { "id": 1 }, "txnNumber": 1_i64, "prevOpTime": { "ts": time(previous) },
    }
}

/// The entries, between two inserts elsewhere, must stop a stream that watches `shop.orders` and no other stream.
fn stops_only_where_watched(entries: &[Document], cause: &str) -> Result<()> {
    let entries = [&[insert("items", 1)], entries, &[insert("items", 2)]].concat();
    let stopped = replay(&entries, &[])?.fails_with(1, "oplog-entry-invalid", &[cause, "shop.orders"])?;
    assert_eq!(ids(&stopped.events()?), [1]);
    replay(&entries, &["--include", "shop.orders"])?.fails_with(1, "oplog-entry-invalid", &[cause])?;
    assert_eq!(ids(&replay(&entries, &["--exclude", "shop.orders"])?.exits_with(0)?.events()?), [1, 2]);
    Ok(())
}

#[test]
fn an_unknown_field_stops_the_stream_at_any_level() -> Result<()> {
    let (order, unknown) = (insert("orders", 7), || doc! { "isVector": true });
    let list = |operation: Document| doc! { "applyOps": [operation] };
    let prepare = in_session(with(list(order.clone()), doc! { "prepare": true }), 0);
    for entries in [
        vec![with(order.clone(), unknown())],
        vec![in_session(list(with(order.clone(), unknown())), 0)],
        vec![in_session(with(list(order.clone()), unknown()), 0)],
        vec![with(in_session(list(order.clone()), 0), unknown())],
        vec![prepare, with(in_session(doc! { "commitTransaction": 1 }, 2), unknown())],
        vec![doc! { "op": "c", "ns": "shop.$cmd", "o": { "drop": "orders" }, "isVector": true }],
    ] {
        stops_only_where_watched(&entries, "isVector")?;
    }
    stops_only_where_watched(&[with(in_session(list(order), 1), doc! { "multiOpType": 9 })], "multiOpType")
}

#[test]
fn a_command_that_gives_a_full_namespace_is_filtered_by_it() -> Result<()> {
    for name in ["truncateRange", "importCollection"] {
        stops_only_where_watched(
            &[doc! { "op": "c", "ns": "shop.$cmd", "o": { name: "shop.orders" } }],
            name,
        )?;
    }
    let unknown = doc! { "op": "c", "ns": "shop.$cmd", "o": { "shuffle": "shop.orders" } };
    replay(&[unknown], &["--include", "shop.orders"])?
        .fails_with(1, "oplog-entry-invalid", &["shuffle"])
        .map(drop)
}

#[test]
fn entries_that_change_no_document_are_skipped() -> Result<()> {
    let container = |op, ns| doc! { "op": op, "ns": ns, "container": "index-1", "o": { "k": 1 } };
    let entries = [
        container("ci", "shop.orders"),
        container("cu", "shop.orders"),
        container("cd", "admin.$container"),
        doc! { "op": "km", "o": { "keyId": 1 } },
        doc! { "op": "c", "ns": "shop.$cmd", "o": { "importCollection": "shop.orders", "dryRun": true } },
        doc! { "op": "c", "ns": "shop.$cmd", "o": { "truncateRange": "shop.visits" }, "isTimeseries": true },
        insert("orders", 1),
    ];
    assert_eq!(ids(&replay(&entries, &[])?.exits_with(0)?.events()?), [1]);
    Ok(())
}

#[test]
fn each_statement_of_an_atomic_retryable_write_is_published_once() -> Result<()> {
    let statement = |id, options, previous| {
        let command = with(doc! { "applyOps": [insert("orders", id)] }, options);
        with(in_session(command, previous), doc! { "multiOpType": 2 })
    };
    // Every entry links to the one before, though only the third to the fifth belong together.
    let entries = [
        statement(1, doc! {}, 0),
        statement(2, doc! {}, 1),
        statement(3, doc! { "partialTxn": true }, 2),
        statement(4, doc! { "partialTxn": true }, 3),
        statement(5, doc! { "count": 3 }, 4),
        statement(6, doc! {}, 5),
    ];
    let events = replay(&entries, &[])?.exits_with(0)?.events()?;
    assert_eq!(ids(&events), [1, 2, 3, 4, 5, 6]);
    assert!(events.iter().all(|event| event.get("txnNumber").is_none()), "it is no transaction");
    Ok(())
}
