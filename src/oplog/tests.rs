use bson::{Bson, Document, doc};
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{DecodeError, Decoder, Entry, EntryRole, Migration};
use crate::event::{Event, EventId, Images, NO_SHARD, Timestamp};
use crate::format::debezium::JsonEnvelope;
use crate::format::{Json, JsonMode, change_event, key};
use crate::raw::{self, MAX_DEPTH, Malformed};
use crate::testing::{bytes, damaged, filter, on_main_stack, seeded};

const TS: Timestamp = Timestamp::new(100, 5);
const EARLIER: Timestamp = Timestamp::new(100, 2);

fn entry(op: &str, ns: &str, o: Document) -> Document {
    doc! { "op": op, "ns": ns, "o": o, "ts": TS, "wall": bson::DateTime::from_millis(100_000) }
}

fn with(mut entry: Document, fields: Document) -> Document {
    entry.extend(fields);
    entry
}

fn update(o: Document) -> Document {
    with(entry("u", "a.b", o), doc! { "o2": { "_id": 1 } })
}

fn diff(diff: Document) -> Document {
    update(doc! { "$v": 2, "diff": diff })
}

fn in_session(o: Document, previous: Timestamp) -> Document {
    let session = doc! { "lsid": { "id": 1 }, "txnNumber": 7_i64, "prevOpTime": { "ts": previous } };
    with(entry("c", "admin.$cmd", o), session)
}

fn insert(ns: &str) -> Document {
    doc! { "op": "i", "ns": ns, "o": { "_id": 1 } }
}

fn lines(decoder: &Decoder, entry: &[u8]) -> Result<Vec<Vec<u8>>, DecodeError> {
    let entry = Entry::parse(raw::Document::new(entry)?)?;
    let (mut operations, mut lines) = (entry.operations(), Vec::new());
    while let Some(operation) = operations.next()? {
        let Some((namespace, change)) = decoder.decode(&operation)? else { continue };
        let id = EventId::of_change(entry.commit.ts, NO_SHARD, 0);
        let (event, mut line) = (Event { id, commit: entry.commit, namespace, change }, Vec::new());
        change_event::write(&mut Json::new(&mut line, JsonMode::Relaxed), &event, Images::default(), None)?;
        let envelope = JsonEnvelope::new("name", namespace, Default::default());
        let mut value = Vec::new();
        envelope.write(&mut Json::new(&mut value, JsonMode::Relaxed), &event, Images::default(), None, 0)?;
        assert!(serde_json::from_slice::<Value>(&value).is_ok(), "Debezium's format must be JSON too");
        key::write(&mut Vec::new(), &event, key::RecordKey::Id)?;
        lines.push(line);
    }
    Ok(lines)
}

fn events(entry: &Document) -> Result<Vec<Value>, DecodeError> {
    let decoder = Decoder { filter: filter(&[], &["ignored"]), ddl: true };
    Ok(lines(&decoder, &bytes(entry))?.iter().map(|line| serde_json::from_slice(line).unwrap()).collect())
}

fn description(entry: &Document) -> Value {
    events(entry).unwrap()[0]["updateDescription"].clone()
}

fn role(entry: &Document) -> Result<EntryRole, DecodeError> {
    Entry::parse(raw::Document::new(&bytes(entry))?).map(|entry| entry.role)
}

#[test]
fn a_diff_becomes_dotted_paths() {
    let nested =
        doc! { "d": { "x": false }, "sq": { "a": true, "l": 2, "u0": 5, "s1": { "i": { "7": 1 } } } };
    assert_eq!(
        description(&diff(doc! { "u": { "n": 1 }, "so": nested })),
        json!({
            "updatedFields": { "n": 1, "o.q.0": 5, "o.q.1.7": 1 },
            "removedFields": ["o.x"],
            "truncatedArrays": [{ "field": "o.q", "newSize": 2 }],
            "disambiguatedPaths": { "o.q.1.7": ["o", "q", 1, "7"] },
        })
    );
}

#[test]
fn names_are_escaped_only_where_two_paths_would_read_alike() {
    let dotted = doc! { "d": { "a.b": false }, "u": { r"c\": 1 } };
    assert_eq!(description(&diff(dotted.clone()))["removedFields"], json!(["a.b"]));
    assert_eq!(
        description(&diff(with(dotted, doc! { "sa": { "sb": { "a": true, "l": 1 } } }))),
        json!({
            "updatedFields": { r"c\\": 1 },
            "removedFields": [r"a\.b"],
            "truncatedArrays": [{ "field": "a.b", "newSize": 1 }],
            "disambiguatedPaths": { r"a\.b": ["a.b"], r"c\\": [r"c\"] },
        })
    );
}

#[test]
fn the_older_operators_keep_their_paths() {
    assert_eq!(
        description(&update(doc! { "$v": 1, "$set": { "m.k": 1 }, "$unset": { "r.1": true } })),
        json!({ "updatedFields": { "m.k": 1 }, "removedFields": ["r.1"] })
    );
}

#[test]
fn a_replacement_that_looks_like_a_diff_is_a_replacement() {
    let found = events(&update(doc! { "_id": 1, "$v": 2, "diff": { "u": { "a": 1 } } })).unwrap();
    assert_eq!(found[0]["operationType"], "replace");
}

#[test]
fn an_unknown_form_is_an_error_only_where_it_is_watched() {
    for (unknown, error) in [
        (entry("xi", "a.b", doc! { "_id": 1 }), DecodeError::UnknownOp("xi".into())),
        (
            entry("c", "a.$cmd", doc! { "emptycapped": "b" }),
            DecodeError::UnknownCommand("emptycapped".into()),
        ),
        (with(entry("i", "a.b", doc! {}), doc! { "new": 1 }), DecodeError::UnknownField("new".into())),
        (with(entry("d", "a.b", doc! {}), doc! { "v": 3 }), DecodeError::UnknownField("v".into())),
        (
            with(entry("c", "a.$cmd", doc! { "drop": "b" }), doc! { "new": 1 }),
            DecodeError::UnknownField("new".into()),
        ),
        (diff(doc! { "b": { "f": { "o": 14 } } }), DecodeError::UnknownUpdate("b".into())),
        (diff(doc! { "sq": { "a": true, "uX": 1 } }), DecodeError::UnknownUpdate("uX".into())),
        (update(doc! { "$v": 3, "diff": {} }), DecodeError::UnknownUpdate("$v".into())),
        (update(doc! { "$inc": { "a": 1 } }), DecodeError::UnknownUpdate("$inc".into())),
    ] {
        assert_eq!(events(&unknown), Err(error));
        let elsewhere = unknown.get_str("ns").unwrap().replacen('a', "ignored", 1);
        assert_eq!(events(&with(unknown, doc! { "ns": elsewhere })), Ok(vec![]));
    }
}

#[test]
fn a_nested_command_of_a_client_is_told_from_a_batch_of_the_server() {
    let write = |op: &str, ns: &str| doc! { "op": op, "ns": ns, "ui": 1, "o": {} };
    let list = |operations: &[Document]| doc! { "applyOps": operations };
    let alone = |operations: &[Document]| entry("c", "admin.$cmd", list(operations));
    let is_from_client = |entry: &Document| {
        let raw = entry.to_vec().unwrap();
        let entry = Entry::parse(raw::Document::new(&raw).unwrap()).unwrap();
        entry.operations().next().unwrap().unwrap().client_target().is_some()
    };
    assert!(is_from_client(&alone(&[write("i", "a.b"), write("u", "a.b")])));
    for of_the_server in [
        alone(&[write("i", "a.b"), write("d", "a.b")]),
        alone(&[write("u", "a.b"), write("ci", "a.b")]),
        alone(&[write("u", "a.system.buckets.b")]),
        alone(&[with(write("u", "a.b"), doc! { "isTimeseries": true })]),
        with(alone(&[write("u", "a.b")]), doc! { "fromMigrate": true }),
        in_session(list(&[write("u", "a.b")]), Timestamp::ZERO),
    ] {
        assert!(!is_from_client(&of_the_server), "{of_the_server}");
    }
}

#[test]
fn moved_data_gives_no_event_whichever_level_says_so() {
    let moved = doc! { "fromMigrate": true };
    let batch = entry(
        "c",
        "admin.$cmd",
        doc! { "applyOps": [with(insert("a.moved"), moved.clone()), insert("a.b")] },
    );
    let found = events(&with(batch.clone(), doc! { "fromMigrate": false })).unwrap();
    assert_eq!(found.iter().map(|event| &event["ns"]["coll"]).collect::<Vec<_>>(), ["b"]);
    assert_eq!(events(&with(batch, moved)), Ok(vec![]));
}

#[test]
fn each_entry_of_a_transaction_knows_its_part() {
    let last = Ok(EntryRole::Last { previous: EARLIER, earlier_operations: None });
    assert_eq!(role(&in_session(doc! { "applyOps": [] }, Timestamp::ZERO)), Ok(EntryRole::SelfContained));
    assert_eq!(role(&in_session(doc! { "applyOps": [], "partialTxn": true }, EARLIER)), Ok(EntryRole::Part));
    assert_eq!(
        role(&in_session(doc! { "applyOps": [], "prepare": true }, Timestamp::ZERO)),
        Ok(EntryRole::Part)
    );
    assert_eq!(role(&in_session(doc! { "applyOps": [], "count": 5 }, EARLIER)), last);
    assert_eq!(role(&in_session(doc! { "commitTransaction": 1 }, EARLIER)), last);
    assert_eq!(role(&in_session(doc! { "commitTransaction": 1 }, TS)), Err(DecodeError::Field("prevOpTime")));
}

#[test]
fn a_retryable_batch_is_no_transaction() {
    let batch = with(in_session(doc! { "applyOps": [insert("a.b")] }, EARLIER), doc! { "multiOpType": 1 });
    assert_eq!(role(&batch), Ok(EntryRole::SelfContained));
    assert_eq!(events(&batch).unwrap()[0].get("txnNumber"), None);
}

#[test]
fn a_diff_past_the_limits_is_refused() {
    let nest = |name: &str, levels: usize, innermost: Document| {
        let mut diff = raw::DocumentBuf::from(raw::Document::new(&bytes(&innermost)).unwrap());
        for _ in 0..levels {
            diff = raw::DocumentBuf::of(name, diff.view());
        }
        let mut update = raw::DocumentBuf::from(raw::Document::new(&bytes(&doc! { "$v": 2 })).unwrap());
        update.push(b"diff", diff.view().into());
        super::update::describe(update.view()).map(drop)
    };
    assert_eq!(on_main_stack(|| nest("sa", MAX_DEPTH + 1, doc! {})), Err(Malformed::Depth.into()));
    let many: Document = (0..100).map(|field| (format!("f{field}"), Bson::Null)).collect();
    assert_eq!(nest(&"s".repeat(1 << 20), 1, doc! { "u": many }), Err(DecodeError::PathsTooLong));
}

fn samples() -> Vec<Vec<u8>> {
    let array = doc! { "a": true, "l": 1, "u0": 1.5, "s1": { "u": { "a.b": "é" } } };
    let entries = [
        entry("i", "a.b", doc! { "_id": { "k": [1, "x"] }, "d": bson::DateTime::from_millis(5) }),
        diff(doc! { "d": { "x": false }, "i": { "y": {} }, "sq": array }),
        update(doc! { "$v": 1, "$set": { "m.k": 1 }, "$unset": { "r": true } }),
        in_session(
            doc! { "applyOps": [insert("a.b"), { "op": "d", "ns": "a.b", "o": { "_id": 1 } }] },
            EARLIER,
        ),
        entry("c", "a.$cmd", doc! { "renameCollection": "a.b", "to": "a.c", "dropTarget": 1 }),
        entry("c", "a.$cmd", doc! { "createIndexes": "b", "key": { "a": 1 } }),
        with(entry("c", "a.$cmd", doc! { "collMod": "b" }), doc! { "o2": { "collectionOptions_old": {} } }),
        entry("i", "a.system.views", doc! { "_id": "a.v", "viewOn": "b" }),
    ];
    entries.iter().map(bytes).collect()
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn a_damaged_entry_gives_an_error_or_valid_json(entry in damaged(samples())) {
        let decoder = Decoder { filter: filter(&["*"], &["x.y"]), ddl: true };
        for line in lines(&decoder, &entry).unwrap_or_default() {
            prop_assert!(serde_json::from_slice::<Value>(&line).is_ok(), "{}", line.escape_ascii());
        }
    }
}

fn migrations(entry: &Document) -> Result<Vec<Migration>, DecodeError> {
    Entry::parse(raw::Document::new(&bytes(entry))?)?.migrations(&filter(&["a"], &[]))
}

#[test]
fn of_the_chunks_in_an_entry_the_one_with_the_latest_history_has_moved() {
    let chunk = |shards: &[&str], time: u32| {
        let since = bson::Timestamp { time, increment: 1 };
        let history = Vec::from_iter(shards.iter().map(|shard| doc! { "validAfter": since, "shard": shard }));
        entry(
            "u",
            "config.chunks",
            doc! { "_id": 1, "uuid": 1, "max": {}, "shard": shards[0], "history": history },
        )
    };
    let moved =
        entry("c", "admin.$cmd", doc! { "applyOps": [chunk(&["to", "from"], 9), chunk(&["from"], 2)] });
    let [moved] = &migrations(&moved).unwrap()[..] else { panic!("expected one") };
    assert_eq!((moved.donor(), moved.may_go_to("to")), (Some("from"), true));
    assert_eq!(["from", "to", "other"].map(|shard| moved.concerns(shard)), [true, true, false]);
    assert!(migrations(&chunk(&["to"], 9)).unwrap()[0].concerns("other"), "any shard may be its donor");

    let mut new = chunk(&["to"], 9);
    new.insert("op", "i");
    let (stayer, deleted) = (chunk(&["to", "from"], 2), entry("d", "config.chunks", doc! { "_id": 2 }));
    for no_move in [vec![stayer.clone(), stayer.clone()], vec![deleted, stayer], vec![new]] {
        assert_eq!(migrations(&entry("c", "admin.$cmd", doc! { "applyOps": no_move })), Ok(Vec::new()));
    }

    let set = |fields: Document| {
        migrations(&entry("u", "config.chunks", doc! { "$v": 2, "diff": { "u": fields } }))
    };
    assert_eq!(set(doc! { "lastmod": 1 }), Ok(Vec::new()));
    assert!(set(doc! { "shard": "to" }).is_err(), "a move in an unknown form must not pass unnoticed");
}

#[test]
fn only_a_change_of_place_of_what_is_watched_is_a_handover() {
    let set = |collection: &str, name: &str, field: &str| {
        let mut update = entry("u", collection, doc! { "$v": 2, "diff": { "u": { field: 1 } } });
        update.insert("o2", doc! { "_id": name });
        migrations(&update).unwrap().pop()
    };
    assert_eq!(set("config.collections", "a.b", "uuid"), Some(Migration::Collection("a.b".into())));
    assert_eq!(set("config.databases", "a", "primary"), Some(Migration::Database("a".into())));
    assert_eq!(set("config.collections", "a.b", "allowMigrations"), None);
    assert_eq!(set("config.collections", "other.b", "uuid"), None);
}
