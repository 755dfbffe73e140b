//! Values that other tools mangle.

use anyhow::Result;
use bson::{Bson, DateTime, RawDocumentBuf, bson, doc};
use serde_json::json;
use xtask::Wait;

use crate::fixtures::{REPLICA_SET, Stream, ids};

#[test]
fn doubles_without_a_json_spelling_are_recoverable() -> Result<()> {
    let stream = Stream::new()?;
    let odd = vec![f64::NAN, f64::INFINITY, f64::NEG_INFINITY, -0.0];
    stream.items.insert_one(doc! { "_id": 1, "list": &odd, "top": f64::NAN }).wait()?;
    stream.items.update_one(doc! {}, doc! { "$set": { "again": &odd, "top": f64::INFINITY } }).wait()?;

    let events = stream.optail.catch_up(&[])?.events()?;
    let list = r#"[{"$numberDouble":"NaN"},{"$numberDouble":"Infinity"},{"$numberDouble":"-Infinity"},-0.0]"#;
    let (inserted, updated) = (&events[0]["fullDocument"], &events[1]["updateDescription"]["updatedFields"]);
    assert_eq!([inserted["list"].to_string(), updated["again"].to_string()], [list, list]);
    assert_eq!(inserted["top"], json!({ "$numberDouble": "NaN" }));
    assert_eq!(updated["top"], json!({ "$numberDouble": "Infinity" }));
    Ok(())
}

#[test]
fn no_digit_is_lost_and_canonical_json_keeps_each_type() -> Result<()> {
    let stream = Stream::new()?;
    let decimals = ["19.90", "1E+6000", "1234567890123456789012345678901234"];
    let document = doc! {
        "_id": 1,
        "decimals": decimals.iter().map(|text| text.parse().map(Bson::Decimal128)).collect::<Result<Vec<_>, _>>()?,
        "large": 9_007_199_254_740_993_i64,
        "ones": [1, 1_i64, 1.0],
        "dates": [DateTime::MIN, DateTime::from_millis(-1), DateTime::from_millis(1), DateTime::MAX],
    };
    stream.items.insert_one(&document).wait()?;

    let canonical = stream.optail.on_another_host()?.catch_up(&["--json", "canonical"])?.events()?;
    assert_eq!(Bson::try_from(canonical[0]["fullDocument"].clone())?, Bson::from(document));

    let relaxed = &stream.optail.catch_up(&[])?.events()?[0]["fullDocument"];
    assert_eq!(relaxed["decimals"], json!(decimals.map(|text| json!({ "$numberDecimal": text }))));
    assert_eq!(relaxed["large"].to_string(), "9007199254740993");
    assert_eq!(relaxed["ones"].to_string(), "[1,1,1.0]");
    assert_eq!(relaxed["dates"][1], json!({ "$date": { "$numberLong": "-1" } }));
    assert_eq!(relaxed["dates"][2], json!({ "$date": "1970-01-01T00:00:00.001Z" }));
    Ok(())
}

#[test]
fn invalid_utf8_is_replaced_reported_and_counted_only_where_watched() -> Result<()> {
    let stream = Stream::new()?;
    let mut bytes = doc! { "_id": 7, "name?": "caf?" }.to_vec()?;
    bytes.iter_mut().filter(|byte| **byte == b'?').for_each(|byte| *byte = 0xC3);
    let cut_off = RawDocumentBuf::from_bytes(bytes)?;
    for database in [&stream.name, "unwatched"] {
        let mut insert = bson::rawdoc! { "insert": "items", "writeConcern": { "w": "majority" } };
        insert.append(bson::raw::cstr!("documents"), bson::RawArrayBuf::from_iter([cut_off.clone()]));
        REPLICA_SET.client.database(database).run_raw_command(insert).wait()?;
    }
    stream.insert(8..9)?;

    let namespace = format!("{:?}", stream.namespace());
    let run = stream
        .optail
        .catch_up(&[])?
        .reports("invalid-utf8", &[r#"{"_id":7}"#, &namespace])?
        .reports("stopped", &["UTF-8: 1"])?;
    let events = run.events()?;
    assert_eq!(ids(&events), [7, 8]);
    assert_eq!(events[0]["fullDocument"], json!({ "_id": 7, "name\u{FFFD}": "caf\u{FFFD}" }));
    assert!(!run.log()?.contains("unwatched"));
    Ok(())
}

#[test]
fn the_deepest_document_that_the_server_stores_is_published() -> Result<()> {
    let stream = Stream::new()?;
    let nested = (0..178).fold(bson!(1), |inner, _| bson!({ "a": inner }));
    let path = ["a"; 179].join(".");
    // The driver recurses too, with large frames.
    let write = || {
        stream.items.insert_one(doc! { "_id": 1, "a": nested }).wait()?;
        stream.items.update_one(doc! {}, doc! { "$set": { &path: 2 } }).wait()
    };
    std::thread::scope(|scope| {
        anyhow::Ok(
            std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, write)?.join().unwrap()?,
        )
    })?;

    let events = stream.optail.catch_up(&[])?.events()?;
    assert_eq!(events[0]["fullDocument"].pointer(&"/a".repeat(179)), Some(&json!(1)));
    assert_eq!(events[1]["updateDescription"]["updatedFields"], json!({ path: 2 }));
    Ok(())
}

#[test]
fn documents_at_the_size_limit_arrive_intact() -> Result<()> {
    let stream = Stream::new()?;
    let nearly_all = (16 << 20) - 100;
    stream.insert_padded(1..2, 10 << 20)?;
    stream.items.update_one(doc! {}, doc! { "$set": { "padding": "y".repeat(10 << 20) } }).wait()?;
    stream.insert_padded(2..3, nearly_all)?;
    stream.insert(3..4)?;

    let events = stream.optail.catch_up(&[])?.events()?;
    assert_eq!(ids(&events), [1, 1, 2, 3]);
    assert!(events[1]["updateDescription"]["updatedFields"]["padding"] == "y".repeat(10 << 20));
    assert!(events[2]["fullDocument"]["padding"] == "x".repeat(nearly_all));
    Ok(())
}
