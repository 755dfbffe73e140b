//! Rows from the tasks of a pool.

use std::collections::BTreeSet;

use xtask::pool::Pool;

use super::*;

#[test]
fn the_daemons_of_a_pool_agree_on_each_column_and_a_migrated_document_keeps_them_all() -> Result<()> {
    const FIELDS: i32 = 20;
    let stream =
        Stream::through(&CLUSTER, &CLUSTER.uri())?.with(&["--format", "row", "--partitions", "1"]).in_avro();
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 1000 }])?;
    let mut pool = Pool::new(&stream.optail, &CLUSTER.uri(), "shards").with_short_session_timeout();
    pool.add(&[])?;
    pool.add(&[])?;
    pool.wait_for_spread(&[1, 1])?;

    // Each field comes to both shards at once, as a number to one and as text to the other.
    for number in 0..FIELDS {
        let name = format!("f{number}");
        insert(&stream, [doc! { "_id": number, &name: 1 }, doc! { "_id": 1000 + number, &name: "text" }])?;
    }
    pool.wait_until_past(CLUSTER.mark()?)?;
    let found = avro_values(&stream.topic())?;
    for name in (0..FIELDS).map(|number| format!("f{number}")) {
        let in_column = BTreeSet::from_iter(
            found.iter().filter(|row| !row[&name].is_null()).map(|row| row[&name].to_string()),
        );
        let in_rest = found
            .iter()
            .filter(|row| row["_rest"].as_str().is_some_and(|rest| rest.contains(&format!("\"{name}\""))));
        assert_eq!((in_column.len(), in_rest.count()), (1, 1), "{name} in {found:?}");
    }

    // Only the first shard's task has met this field. A row without it would leave its value in a table.
    stream.items.update_one(doc! { "_id": 0 }, doc! { "$set": { "note": "old" } }).wait()?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    CLUSTER.move_chunk(&stream.namespace(), doc! { "_id": 0 }, "s1")?;
    stream.items.update_one(doc! { "_id": 0 }, doc! { "$unset": { "note": 1 } }).wait()?;
    pool.wait_until_past(CLUSTER.mark()?)?;
    assert_eq!(
        avro_values(&stream.topic())?.pop().context("there is no row")?.get("note"),
        Some(&Value::Null)
    );
    pool.stop()
}

#[test]
fn a_shards_task_takes_on_the_columns_that_a_repair_has_added() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?
        .with(&["--format", "row", "--partitions", "1"])
        .to(&BROKER);
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 1000 }])?;
    insert(&stream, [doc! { "_id": 1 }])?;
    stream.optail.catch_up(&[])?;
    // The stream skips this write, so only the root task's repair meets the field.
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "note": "old" } }).wait()?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    let optail = stream.optail.clone().with(&["--pool", "shards"]);
    let mut run = optail.start(&[])?;
    run.wait_until("the split", |_| Ok(status(&optail)?["shards"][2]["owner"].is_string()))?;
    insert(&stream, [doc! { "_id": 2 }])?;
    optail.verify(&["--repair"])?.exits_with(0)?;

    stream.items.update_one(doc! { "_id": 1 }, doc! { "$unset": { "note": 1 } }).wait()?;
    let found = xtask::records::wait_for_records(&BROKER, &stream.topic(), 4)?;
    assert_eq!(values_of(&found[3].event()?), json!({ "_id": "1", "note": null, "_rest": null }));
    run.stop().map(drop)
}
