//! A filter means what it means to the server.

use std::collections::BTreeSet;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime, Timestamp, bson};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;
use crate::check::check;
use crate::replay::{as_bson, entry, replay};

const DOCUMENTS: usize = 150;
const FILTERS: usize = 500;

/// Few, so that they often meet, and with the neighbours that are easy to get wrong.
fn scalar(rng: &mut StdRng) -> Bson {
    let decimal = |text: &str| Bson::Decimal128(text.parse().unwrap());
    let binary = |subtype, bytes: &[u8]| Bson::from(Binary { subtype, bytes: bytes.to_vec() });
    let common = [bson!(0), bson!(1), bson!(2), bson!("a"), bson!("b"), Bson::Null];
    let rare = [
        bson!(1_i64),
        bson!(1.0),
        bson!(-0.0),
        bson!(0.1),
        bson!(-1.5),
        bson!(f64::NAN),
        bson!(f64::INFINITY),
        bson!(f64::NEG_INFINITY),
        bson!(9_007_199_254_740_993_i64),
        bson!(9_007_199_254_740_992.0),
        bson!(i64::MAX),
        bson!(9_223_372_036_854_775_808.0),
        decimal("1.00"),
        decimal("0.1"),
        decimal("-1.5"),
        decimal("NaN"),
        decimal("-Infinity"),
        decimal("9007199254740993"),
        decimal("1E+400"),
        decimal("-0E+3"),
        decimal("0.1000000000000000055511151231257827"),
        bson!(-0.3),
        decimal("-0.2999999999999999888977697537484346"),
        bson!(""),
        bson!("A"),
        bson!("a\0"),
        bson!("é"),
        Bson::Symbol("a".into()),
        bson!(true),
        bson!(false),
        Bson::MinKey,
        Bson::MaxKey,
        DateTime::from_millis(-1).into(),
        DateTime::from_millis(1).into(),
        Timestamp { time: 1, increment: 9 }.into(),
        Timestamp { time: u32::MAX, increment: 1 }.into(),
        ObjectId::from_bytes([1; 12]).into(),
        ObjectId::from_bytes([200; 12]).into(),
        binary(BinarySubtype::Generic, b"z"),
        binary(BinarySubtype::Generic, b"aa"),
        binary(BinarySubtype::UserDefined(0x80), b"a"),
    ];
    if rng.random() { common.choose(rng) } else { rare.choose(rng) }.unwrap().clone()
}

fn value(rng: &mut StdRng, depth: u32) -> Bson {
    match rng.random_range(0..if depth == 0 { 1 } else { 3 }) {
        0 => scalar(rng),
        1 => document(rng, depth - 1).into(),
        _ => Vec::from_iter((0..rng.random_range(0..4)).map(|_| value(rng, depth - 1))).into(),
    }
}

fn document(rng: &mut StdRng, depth: u32) -> Document {
    let names = Vec::from_iter(
        [("a", 0.8), ("b", 0.6), ("0", 0.15)].into_iter().filter(|(_, odds)| rng.random_bool(*odds)),
    );
    names.into_iter().map(|(name, _)| (name.to_owned(), value(rng, depth))).collect()
}

fn operand(rng: &mut StdRng) -> Bson {
    if rng.random_bool(0.8) { scalar(rng) } else { value(rng, 1) }
}

fn condition(rng: &mut StdRng) -> Document {
    let one = |rng: &mut StdRng| {
        let operator = *["$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$in", "$nin", "$exists", "$not"]
            .choose(rng)
            .unwrap();
        let argument = match operator {
            "$in" | "$nin" => Vec::from_iter((0..rng.random_range(0..5)).map(|_| operand(rng))).into(),
            "$exists" => rng.random::<bool>().into(),
            "$not" => condition(rng).into(),
            _ => operand(rng),
        };
        (operator.to_owned(), argument)
    };
    (0..if rng.random_bool(0.8) { 1 } else { 2 }).map(|_| one(rng)).collect()
}

fn filter(rng: &mut StdRng, depth: u32) -> Document {
    if depth > 0 && rng.random_bool(0.25) {
        return doc! { *["$and", "$or"].choose(rng).unwrap(): [filter(rng, depth - 1), filter(rng, depth - 1)] };
    }
    let steps =
        (0..rng.random_range(1..4)).map(|_| *["a", "a", "a", "b", "b", "0", "1"].choose(rng).unwrap());
    let path = Vec::from_iter(steps).join(".");
    doc! { path: if rng.random_bool(0.2) { operand(rng) } else { condition(rng).into() } }
}

#[test]
fn random_filters_match_the_random_documents_that_the_server_finds() -> Result<()> {
    let (stream, rng) = (Stream::new()?, &mut StdRng::seed_from_u64(seed()?));
    let mut documents = Vec::from_iter((0..DOCUMENTS).map(|_| document(rng, 3)));
    documents.iter_mut().zip(0..).for_each(|(document, id)| drop(document.insert("_id", id)));
    insert(&stream, documents.clone())?;

    // Each filter has a collection of its own in a dump, with all the documents.
    let filters = Vec::from_iter((0..FILTERS).map(|_| filter(rng, 2)));
    let (mut settings, mut entries) = (String::new(), Vec::new());
    for (number, filter) in filters.iter().enumerate() {
        let (name, json) = (format!("shop.{number}"), Bson::from(filter).into_canonical_extjson());
        settings += &format!("[[rule]]\ncollection = '{name}'\noperations = ['insert']\nwhere = '{json}'\n");
        for document in &documents {
            entries.push(entry(entries.len() as u32 + 1, doc! { "op": "i", "ns": &name, "o": document }));
        }
    }
    rewrite(&stream, &settings)?;
    let file = stream.optail.home().join("optail.toml").display().to_string();
    let mut matched = vec![BTreeSet::new(); FILTERS];
    for event in replay(&as_bson(&entries), &["--config", &file])?.exits_with(0)?.events()? {
        let number: usize = event["ns"]["coll"].as_str().context("it has no name")?.parse()?;
        matched[number].extend(event["documentKey"]["_id"].as_u64());
    }

    for (filter, ours) in filters.iter().zip(&matched) {
        let theirs = BTreeSet::from_iter(
            found(&stream.items, filter.clone())?.values().filter_map(|it| it["_id"].as_u64()),
        );
        if let Some(&id) = ours.symmetric_difference(&theirs).next() {
            let shown = |it: &Document| Bson::from(it).into_relaxed_extjson();
            anyhow::bail!(
                "the server says {} for {} on {}",
                theirs.contains(&id),
                shown(filter),
                shown(&documents[id as usize])
            );
        }
    }
    let telling = matched.iter().filter(|it| !it.is_empty() && it.len() < DOCUMENTS).count();
    assert!(telling > FILTERS / 3, "only {telling} filters tell documents apart");
    Ok(())
}

#[test]
fn toml_says_what_its_writer_means() -> Result<()> {
    let (date, id) = (DateTime::from_millis(1_767_225_600_000), ObjectId::from_bytes([0xab; 12]));
    let documents = [
        doc! { "_id": 0, "ship": { "city": "x", "zip": 1 }, "at": date },
        doc! { "_id": 1, "ship": { "city": "x" }, "owner": id, "gone": null },
        doc! { "_id": 2, "ship": { "city": "y", "zip": 5 }, "gone": true },
    ];
    for (written, expected) in [
        ("where = { ship.city = 'x' }", &[0, 1][..]),
        ("where = { 'ship.city' = 'x' }", &[0, 1]),
        ("where = { ship = { city = 'x' } }", &[1]),
        ("where = { ship.zip.'$gt' = 0, 'ship.zip' = { '$lt' = 5 } }", &[0]),
        ("where = { '$or' = [{ ship.zip = 5 }, { at = { '$gte' = 2026-01-01T01:00:00+01:00 } }] }", &[0, 2]),
        ("[rule.where]\nship.city = 'x'\nowner = { '$oid' = 'abababababababababababab' }", &[1]),
        (r#"WHERE = '{"gone": null}'"#, &[0, 1]),
    ] {
        let stream = with_rule(Stream::new()?, written)?;
        insert(&stream, documents.clone())?;
        assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), expected, "{written}");
    }
    Ok(())
}

#[test]
fn what_has_no_meaning_is_refused_at_start() -> Result<()> {
    let kafka = ["--kafka", &BROKER.address()];
    let avro =
        [&kafka[..], &["--format", "row", "--encoding", "avro", "--schema-registry", "http://127.0.0.1:1"]]
            .concat();
    for (keys, flags, code, fact) in [
        ("where = { a = { '$regex' = 'x' } }", &[][..], "rule-invalid", "$regex"),
        ("where = { at = { '$gt' = 2026-01-01 } }", &[], "rule-invalid", "zone"),
        ("rename = { _id = 'id' }", &[], "rule-invalid", "_id"),
        ("rename = { a = 'c', b = 'c' }", &[], "rule-invalid", r#""a" becomes"#),
        ("rename = { 'a.b' = 'c.b' }", &[], "rule-invalid", "stays in the document"),
        (
            "rename = { a = 'b' }\ncolumns = { a = 'long' }",
            &["--format", "row"],
            "rule-invalid",
            r#"write "b""#,
        ),
        ("rename = { a = 'b' }\ndrop = ['B.c']", &[], "rule-invalid", "stored names"),
        ("rename = { a = 'strasse' }\ndrop = ['Straße']", &[], "rule-invalid", "stored names"),
        (
            "[[rule]]\ncollection = 'a.*'\nrename = { a = 'b' }\n[[rule]]\ncollection = '*.c'\ndrop = ['b']",
            &[],
            "rule-invalid",
            "stored names",
        ),
        ("where = { a = 1 }\noperations = ['insert', 'update']", &[], "rule-invalid", "replace"),
        ("outbox = true", &[], "settings-conflict", "--kafka"),
        ("outbox = true\ntopic = 't'", &kafka, "rule-invalid", "beside outbox"),
        ("outbox = { route.by.feld = 'x' }", &kafka, "rule-invalid", "route.by.field"),
        (
            "outbox = { collection.fields.additional.placement = 'a:header:optail.id' }",
            &kafka,
            "rule-invalid",
            "optail.*",
        ),
        (
            "outbox = { route.topic.replacement = '$1' }",
            &[&kafka[..], &["--topic", "{coll}"]].concat(),
            "settings-conflict",
            "fixed start",
        ),
        ("outbox = true", &avro, "settings-conflict", "value.converter"),
        ("", &["--format", "row", "--transactions"], "settings-conflict", "--transactions"),
        ("", &["--format", "row", "--heartbeat", "5"], "settings-conflict", "--heartbeat"),
    ] {
        with_rule(Stream::new()?, keys)?
            .optail
            .spawn(&[flags, &["--until", "now"]].concat())?
            .fails_with(2, code, &[fact])
            .with_context(|| format!("with {keys} and {flags:?}"))?;
    }
    let stream = with_rule(Stream::new()?, TENANT_A)?;
    stream.optail.replay(&["dump"])?.fails_with(2, "replay-unsupported", &["where"])?;
    replay(b"", &["--heartbeat", "1"])?.fails_with(2, "replay-unsupported", &["--heartbeat"]).map(drop)
}

#[test]
fn a_collation_is_not_ignored_unless_a_rule_says_so() -> Result<()> {
    let stream = with_rule(Stream::new()?, "where = { tenant = { '$ne' = 'b' } }")?;
    REPLICA_SET
        .command(&stream.name, doc! { "create": "items", "collation": { "locale": "en", "strength": 2 } })?;
    insert(&stream, [doc! { "_id": 0, "tenant": "a" }, doc! { "_id": 1, "tenant": "B" }])?;
    stream.optail.spawn(&[])?.fails_with(2, "filter-collation-differs", &[&stream.namespace()])?;
    check(&stream.optail, &[], 2)?.fails("filter-collation-differs", &[])?;
    rewrite(&stream, &rule("where = { tenant = { '$nin' = ['b', 'B'] } }\ncollation = 'simple'"))?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0]);
    Ok(())
}

#[test]
fn nor_is_that_of_a_collection_that_is_created_later() -> Result<()> {
    let stream = with_rule(Stream::new()?, "where = { tenant = { '$ne' = 'b' } }")?;
    let mut run = stream.optail.start(&[])?;
    insert(&stream, [doc! { "_id": 0, "tenant": "a" }])?;
    run.wait_for_events(1)?;
    stream.items.drop().wait()?;
    REPLICA_SET
        .command(&stream.name, doc! { "create": "items", "collation": { "locale": "en", "strength": 2 } })?;
    insert(&stream, [doc! { "_id": 1, "tenant": "B" }])?;
    let events = run.fails_with(2, "filter-collation-differs", &[&stream.namespace()])?.events()?;
    assert_eq!(operations(&events), ["insert", "drop"]);
    Ok(())
}
