//! The recipes of docs/tables.md, with the real databases.

use std::process::Command;

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, DateTime};
use futures_util::TryStreamExt;
use xtask::connectors::Connect;
use xtask::process::run_tool;
use xtask::recipes::{PostgreSqlRecipe, code_block};
use xtask::servers::{PostgreSql, duckdb};
use xtask::wait_until;

use super::*;

fn order(id: i32) -> Document {
    doc! {
        "_id": id,
        "total": decimal(&format!("{id}2345678901234.567890123456789012")),
        "placed": DateTime::from_millis(1_700_000_000_123 + i64::from(id)),
        "count": id,
        "user": ObjectId::new(),
        "token": Binary { subtype: BinarySubtype::Uuid, bytes: vec![7; 16] },
        "Items": [{ "sku": "it's \"é\"" }, 1],
    }
}

/// What the table must have for a document: each value in its column if that is of its type, and otherwise in `_rest`.
fn expected_row(document: &Document) -> Value {
    let (mut row, mut rest) = (json!({}), serde_json::Map::new());
    for (name, value) in document {
        row[name] = match (name.as_str(), value) {
            ("_id", Bson::Int32(id)) => id.to_string().into(),
            ("total", Bson::Decimal128(total)) => total.to_string().into(),
            ("placed", Bson::DateTime(date)) if *date != DateTime::MAX => date.timestamp_millis().into(),
            ("count", Bson::Int32(count)) => f64::from(*count).into(),
            ("count", Bson::Double(count)) => (*count).into(),
            ("user", Bson::ObjectId(id)) => id.to_hex().into(),
            ("token", Bson::Binary(token)) => token.to_uuid().expect("it is a UUID").to_string().into(),
            ("Items" | "order", _) => value.clone().into_relaxed_extjson(),
            (_, Bson::DateTime(_)) => {
                rest.insert(name.clone(), value.clone().into_canonical_extjson());
                continue;
            }
            _ => {
                rest.insert(name.clone(), value.clone().into_relaxed_extjson());
                continue;
            }
        };
    }
    if !rest.is_empty() {
        row["_rest"] = rest.into();
    }
    row
}

fn stored_rows(stream: &Stream) -> Result<Vec<Value>> {
    let stored: Vec<Document> =
        stream.items.find(doc! {}).sort(doc! { "_id": 1 }).wait()?.try_collect().wait()?;
    Ok(stored.iter().map(expected_row).collect())
}

fn table_of(stream: &Stream) -> String {
    stream.topic().replace('.', "_")
}

/// Without nulls, and with `count` as a double.
fn tidy(rows: Vec<Value>) -> Vec<Value> {
    let tidy = |(name, value): (String, Value)| match value.as_f64().filter(|_| name == "count") {
        Some(count) => Some((name, count.into())),
        None => (!value.is_null() && !["_version", "_deleted"].contains(&&*name)).then_some((name, value)),
    };
    rows.into_iter()
        .map(|row| row.as_object().cloned().unwrap_or_default().into_iter().filter_map(tidy).collect())
        .collect()
}

fn wait_for_equal_table(stream: &Stream, postgresql: &PostgreSql, sink: &Connect) -> Result<()> {
    // Of two columns with one name, the later counts. These two fail unless the columns have their SQL types.
    let exact = "(total + 0.0)::text AS total, (extract(epoch FROM placed) * 1000)::bigint AS placed";
    let query = format!("SELECT *, {exact} FROM {} ORDER BY _id::int", table_of(stream));
    let (expected, mut found) = (stored_rows(stream)?, Ok(Vec::new()));
    let waited = wait_until("the table to equal the collection", || {
        sink.check_running(&stream.name)?;
        found = postgresql.rows(&query).map(tidy);
        Ok(found.as_ref().is_ok_and(|found| *found == expected))
    });
    waited.with_context(|| {
        let difference = found
            .map(|found| (found.len(), found.into_iter().zip(&expected).find(|(one, other)| one != *other)));
        format!("{} documents, and the rows {difference:?}", expected.len())
    })
}

/// Updates, deletes, new fields and type drift.
fn change(stream: &Stream) -> Result<()> {
    let set = |id: i32, fields: Document| {
        stream.items.update_one(doc! { "_id": id }, doc! { "$set": fields }).wait()
    };
    set(1, doc! { "count": 3.5, "order": "a reserved word" })?;
    set(2, doc! { "total": "unknown", "count": [1], "COUNT": 2, "xmin": 3, "user": "nul\0" })?;
    set(3, doc! { "placed": DateTime::from_millis(-62_135_596_800_000) })?;
    set(4, doc! { "placed": DateTime::from_millis(253_402_300_799_999), "Items": "no array" })?;
    stream.items.update_one(doc! { "_id": 5 }, doc! { "$unset": { "total": 1 } }).wait()?;
    Ok(stream.items.delete_many(doc! { "_id": { "$in": [6, 7] } }).wait().map(drop)?)
}

#[test]
fn the_jdbc_sink_keeps_a_postgresql_table_equal_to_a_collection() -> Result<()> {
    let (stream, postgresql) = (Stream::new()?, PostgreSql::start()?);
    let recipe = PostgreSqlRecipe {
        name: &stream.name,
        broker: &BROKER,
        registry: &REGISTRY,
        postgresql: &postgresql,
    };
    let optail = stream.optail.clone().with(&Vec::from_iter(recipe.flags()?.iter().map(String::as_str)));
    insert(&stream, (1..300).map(order))?;
    let mut run = optail.start(&["--snapshot-rate", "200"])?;
    run.wait_until("a part of the snapshot", |_| {
        Ok(!read_binary_topic(&BROKER, &stream.topic())?.is_empty())
    })?;
    run.kill()?;
    let (run, sink) = (optail.start(&[])?, recipe.start_sink()?);
    wait_for_equal_table(&stream, &postgresql, &sink)?;
    let types = postgresql.psql(&format!("\\d {}", table_of(&stream)))?;
    assert!(["numeric(38,18)", "timestamp", "uuid", "json"].iter().all(|it| types.contains(it)), "{types}");

    change(&stream)?;
    stream.items.update_one(doc! { "_id": 8 }, doc! { "$set": { "placed": DateTime::MAX } }).wait()?;
    run.kill()?;
    let run = optail.start(&[])?;
    wait_for_equal_table(&stream, &postgresql, &sink)?;

    stream.items.drop().wait()?;
    insert(&stream, (200..350).map(order))?;
    run.kill()?;
    let run = optail.start(&[])?;
    wait_for_equal_table(&stream, &postgresql, &sink)?;

    // A sink that was away may read a moved key's tombstone after its row in the new partition.
    run.stop()?;
    BROKER.grow_topic(&stream.topic(), 4)?;
    sink.remove(&stream.name)?;
    optail.catch_up(&[])?;
    let moved = read_binary_topic(&BROKER, &stream.topic())?.iter().filter(|it| it.partition > 0).count();
    assert!(moved > 0, "no key has moved");
    sink.add(&stream.name, &recipe.connector()?)?;
    // A change in each partition shows that the sink has read them all to their ends.
    insert(&stream, (400..440).map(order))?;
    optail.catch_up(&[])?;
    wait_for_equal_table(&stream, &postgresql, &sink)?;

    // The same without a registry, into a table that `optail schema` has made.
    let wrapped = rows()?.to(&BROKER).with_snapshot().with(&["--schemas", "both"]);
    insert(&wrapped, (1..20).map(order))?;
    postgresql.psql(&wrapped.optail.schema(&[&wrapped.name, "--sql"])?.exits_with(0)?.output()?)?;
    wrapped.optail.catch_up(&[])?;
    change(&wrapped)?;
    wrapped.optail.catch_up(&[])?;
    let converter = "org.apache.kafka.connect.json.JsonConverter";
    let connector = PostgreSqlRecipe { name: &wrapped.name, ..recipe }.connector()?;
    sink.add(&wrapped.name, &connector.with("key.converter", converter).with("value.converter", converter))?;
    wait_for_equal_table(&wrapped, &postgresql, &sink)
}

#[test]
fn the_recipe_for_duckdb_gives_a_table_equal_to_a_collection() -> Result<()> {
    let (stream, duckdb) = (Stream::new()?, duckdb()?);
    let script = code_block("DuckDB", "sh")?.replace("shop", &stream.name).replace("orders", "items");
    let programs = [duckdb.as_path(), env!("CARGO_BIN_EXE_optail").as_ref()]
        .map(|it| it.parent().expect("it is in a directory"));
    let load_and_compare = || {
        let mut shell = Command::new("/bin/sh");
        shell.env("PATH", std::env::join_paths(programs)?).env("OPTAIL_URI", REPLICA_SET.uri());
        run_tool(shell.current_dir(stream.optail.home()).args(["-ec", &script]))?;
        let exact = "total::text AS total, epoch_ms(placed) AS placed";
        let query = format!(
            "SELECT to_json(t) FROM (SELECT * REPLACE ({exact}) FROM {} ORDER BY _id::int) t",
            table_of(&stream)
        );
        let mut select = Command::new(&duckdb);
        select.current_dir(stream.optail.home()).args([
            "-list",
            "-noheader",
            &format!("{}.duckdb", stream.name),
            &query,
        ]);
        let found = run_tool(&mut select)?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        assert_eq!(tidy(found), stored_rows(&stream)?);
        anyhow::Ok(())
    };
    insert(&stream, (1..20).map(order))?;
    load_and_compare()?;
    change(&stream)?;
    let file = stream.optail.home().join("items.jsonl");
    std::fs::write(&file, std::fs::read_to_string(&file)? + r#"{"_id":"1","cut"#)?;
    load_and_compare()?;
    stream.items.drop().wait()?;
    insert(&stream, (15..25).map(order))?;
    load_and_compare()
}
