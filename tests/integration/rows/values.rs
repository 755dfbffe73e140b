//! What a row holds, in plain JSON.

use std::collections::BTreeSet;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, Regex, bson, raw::cstr};
use xtask::records::read_topic;
use xtask::workload::Transaction;

use super::*;
use crate::http::Http;

const HEX: &str = "0123456789abcdef01234567";

fn uuid() -> Bson {
    Binary { subtype: BinarySubtype::Uuid, bytes: (0..16).collect() }.into()
}

#[test]
fn values_are_plain_and_ordinary_data_fits() -> Result<()> {
    let (stream, id) = (rows()?, ObjectId::parse_str(HEX)?);
    let mut run = stream.optail.start(&[])?;
    let nested =
        doc! { "by": id, "at": DateTime::from_millis(0), "sum": decimal("1.50"), "list": [1, "a", null] };
    let bytes = Binary { subtype: BinarySubtype::Generic, bytes: vec![1, 2] };
    insert(
        &stream,
        [doc! {
            "_id": id, "count": 3, "later": null, "total": decimal("19.90"), "at": DateTime::from_millis(-1),
            "token": uuid(), "big": i64::MAX, "bytes": bytes, "nested": nested,
        }],
    )?;
    // The types are chosen before these values come.
    run.wait_for_events(1)?;
    insert(
        &stream,
        [doc! {
            "_id": 2, "count": 3.5, "later": true, "total": decimal("1234567890123456.789012345678901234"),
            "at": DateTime::from_millis(253_402_300_800_000), "big": 7, "nested": "text",
        }],
    )?;

    let found = run.wait_for_events(2)?;
    let first = json!({
        "_id": HEX, "count": 3, "total": "19.90", "at": "1969-12-31T23:59:59.999Z",
        "token": "00010203-0405-0607-0809-0a0b0c0d0e0f", "big": i64::MAX, "bytes": "AQI=",
        "nested": { "by": HEX, "at": "1970-01-01T00:00:00.000Z", "sum": "1.50", "list": [1, "a", null] }, "_rest": null,
    });
    let second = json!({
        "_id": "2", "count": 3.5, "total": "1234567890123456.789012345678901234", "at": "+010000-01-01T00:00:00.000Z",
        "token": null, "big": 7, "bytes": null, "nested": "text", "later": true, "_rest": null,
    });
    assert_eq!(Vec::from_iter(found.iter().map(values_of)), [first, second]);
    assert_eq!((&found[0]["_ns"], &found[0]["_deleted"]), (&json!(stream.namespace()), &json!(false)));
    Ok(())
}

#[test]
fn what_fits_no_column_is_in_rest_and_is_counted() -> Result<()> {
    let (stream, http) = (rows()?, Http::new()?);
    let mut run = stream.optail.start(&[&http.flag()])?;
    let (long, pattern) = ("n".repeat(64), Regex { pattern: cstr!("a").into(), options: cstr!("").into() });
    let misfits = doc! {
        "n": "three", "Name": "b", "first name": 1, "é": 2, "1st": 3, "_version": 4, "_ID": 5, "xmin": 6, &long: 7,
        "name": "nul\0", "ratio": f64::NAN, "pattern": pattern,
    };
    let many =
        |numbers: std::ops::Range<i32>| Document::from_iter(numbers.map(|it| (format!("f{it}"), it.into())));
    insert(&stream, [doc! { "n": 3, "name": "a", "ratio": 0.5 }, misfits.clone(), many(0..300)])?;

    let found = run.wait_for_events(3)?;
    let rests = [
        Value::Null,
        Bson::from(misfits).into_relaxed_extjson(),
        Bson::from(many(297..300)).into_relaxed_extjson(),
    ];
    assert_eq!(Vec::from_iter(found.iter().map(|row| row["_rest"].clone())), rests);
    assert_eq!((&found[1]["n"], &found[2]["f296"]), (&Value::Null, &json!(296)));
    run.wait_until("the metric", |_| Ok(http.metric("optail_rest_values_total")? == 15))
}

#[test]
fn ids_of_any_types_have_keys_of_their_own_that_last_until_their_tombstones() -> Result<()> {
    let lookalikes = [
        bson!(7),
        bson!("7"),
        bson!(r#"{"_id":7}"#),
        bson!(r#"{"_id":"7"}"#),
        bson!(ObjectId::parse_str(HEX)?),
        bson!(HEX),
        bson!({ "a": 1 }),
        bson!(r#"{"a":1}"#),
        bson!(null),
        bson!("null"),
    ];
    for first in [bson!(1), bson!("one")] {
        let stream = rows()?.to(&BROKER).with(&["--partitions", "1"]);
        insert(&stream, [doc! { "_id": &first }])?;
        stream.optail.catch_up(&[])?;
        insert(&stream, lookalikes.iter().map(|id| doc! { "_id": id }))?;
        stream.items.replace_one(doc! { "_id": 7 }, doc! { "_id": 7.0, "again": true }).wait()?;
        stream.items.delete_many(doc! {}).wait()?;
        stream.optail.catch_up(&[])?;

        let records = read_topic(&BROKER, &stream.topic())?;
        let keys = |is_tombstone| {
            BTreeSet::from_iter(
                records.iter().filter(|it| it.value.is_empty() == is_tombstone).map(|it| &it.key),
            )
        };
        assert_eq!((keys(false).len(), keys(false)), (lookalikes.len() + 1, keys(true)));
        // The topic's first id has decided whether the plain text is the string's.
        let plain = if first.as_str().is_some() { [2, 6] } else { [1, 5] };
        assert_eq!(
            plain.map(|at| records[at].key.clone()),
            ["7", HEX].map(|it| json!({ "_id": it }).to_string())
        );
        for record in records.iter().filter(|it| !it.value.is_empty()) {
            assert_eq!(json!({ "_id": record.event()?["_id"] }).to_string(), record.key);
        }
    }
    Ok(())
}

#[test]
fn the_version_rises_with_each_change_and_stdout_is_told_of_deletes_and_drops() -> Result<()> {
    let stream = rows()?;
    let stream = Stream { optail: stream.optail.clone().with(&["--include", &stream.namespace()]), ..stream };
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    transaction.insert(&stream.items, [doc! { "_id": 1, "n": 1 }])?;
    stream.items.delete_one(doc! { "_id": 1 }).session(&mut transaction.session).wait()?;
    transaction.insert(&stream.items, [doc! { "_id": 1, "n": 2 }])?;
    transaction.commit()?;
    stream.items.drop().wait()?;

    let found = stream.optail.catch_up(&[])?.events()?;
    let versions = Vec::from_iter(found.iter().filter_map(|row| row["_version"].as_str()));
    assert!(versions.len() == 4 && versions.is_sorted_by(|one, next| one < next), "{versions:?}");
    let shown =
        Vec::from_iter(found.iter().map(|row| format!("{} {} {}", row["_id"], row["n"], row["_deleted"])));
    assert_eq!(shown, [r#""1" 1 false"#, r#""1" null true"#, r#""1" 2 false"#, "null null true"]);
    assert!(found.iter().all(|row| row.get("_ns").is_none()), "the settings name one collection");
    Ok(())
}

#[test]
fn settings_that_rows_or_avro_cannot_honour_are_refused() -> Result<()> {
    const AVRO: &str = "--kafka 127.0.0.1:1 --encoding avro --schema-registry http://127.0.0.1:1";
    for (flags, fact) in [
        ("--format row --ddl".to_owned(), "--ddl"),
        ("--format row --before".to_owned(), "--before"),
        ("--format row --kafka 127.0.0.1:1 --tombstones false".to_owned(), "tombstone"),
        ("--format row --kafka 127.0.0.1:1 --key document-key".to_owned(), "_id alone"),
        ("--format row --full-document exact --on-missing-image omit".to_owned(), "whole document"),
        ("--format row --encoding avro".to_owned(), "--kafka"),
        ("--format row --encoding avro --kafka 127.0.0.1:1".to_owned(), "--schema-registry"),
        ("--format row --schema-registry http://127.0.0.1:1".to_owned(), "--encoding avro"),
        (AVRO.to_owned(), "--format row"),
        (format!("{AVRO} --format row --schemas both"), "--schemas"),
    ] {
        let flags = Vec::from_iter(flags.split(' '));
        Stream::new()?.optail.spawn(&flags)?.fails_with(2, "settings-conflict", &[fact])?;
    }
    for (rule, fact) in [
        (r#"columns = { a = "float" }"#, "choose from"),
        (r#"columns = { a = "decimal(39,2)" }"#, "1 to 38"),
        (r#"columns = { "a b" = "long" }"#, "ASCII letters"),
        (r#"columns = { a.b = "long", A_B = "long" }"#, "one name"),
        (r#"columns = { _id = "long" }"#, "always a string"),
        (r#"flatten = ["items.$"]"#, "ASCII letters"),
    ] {
        let stream = rows()?.with_settings(&format!("[[rule]]\ncollection = \"DB\"\n{rule}"))?;
        stream.optail.spawn(&[])?.fails_with(2, "rule-invalid", &[fact])?;
    }
    Ok(())
}
