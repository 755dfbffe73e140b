//! Where columns come from, and that they last.

use super::*;

#[test]
fn a_rule_declares_and_flattens_columns_and_one_that_would_change_a_type_is_refused() -> Result<()> {
    let rule = r#"
        [[rule]]
        collection = "DB.items"
        columns = { total = "decimal(6,2)", "ship.city" = "string", count = "int" }
        flatten = ["meta.by"]
    "#;
    let stream = rows()?.with_settings(rule)?;
    assert_eq!(columns(&stream)?, ["total decimal(6,2)", "ship_city string", "count int"]);
    let long_name = stream.optail.clone().with(&["--name", &"n".repeat(60)]);
    long_name.schema(&[&stream.namespace(), "--sql"])?.exits_with(0)?.reports("table-name-too-long", &[])?;
    let meta = doc! { "by": { "name": "x", "a b": 1 }, "tags": ["t"] };
    insert(
        &stream,
        [
            doc! { "_id": 1, "total": 19.99, "ship": { "city": "Oslo", "zip": 1 }, "count": 2.0, "meta": meta, "other": 1 },
            doc! { "_id": 2, "total": decimal("0.125"), "ship": "none", "count": 1_i64 << 40, "meta": {} },
        ],
    )?;
    let found = stream.optail.catch_up(&[])?.events()?;
    let expected = [
        json!({
            "_id": "1", "total": "19.99", "ship_city": "Oslo", "count": 2, "meta_by_name": "x", "meta_tags": ["t"],
            "_rest": { "ship": { "zip": 1 }, "meta": { "by": { "a b": 1 } }, "other": 1 },
        }),
        json!({
            "_id": "2", "total": null, "ship_city": null, "count": null, "meta_by_name": null, "meta_tags": null,
            "_rest": { "total": { "$numberDecimal": "0.125" }, "ship": "none", "count": 1_i64 << 40, "meta": {} },
        }),
    ];
    assert_eq!(Vec::from_iter(found.iter().map(values_of)), expected);

    let file = stream.optail.home().join("optail.toml");
    std::fs::write(&file, std::fs::read_to_string(&file)?.replace("decimal(6,2)", "double"))?;
    insert(&stream, [doc! { "_id": 3 }])?;
    let checked = stream.optail.check(&[])?.exits_with(2)?.output()?;
    assert!(checked.contains("column-conflict"), "{checked}");
    stream.optail.spawn(&[])?.fails_with(2, "column-conflict", &["total", "decimal(6,2)"]).map(drop)
}

#[test]
fn a_validator_gives_types_before_any_document_and_again_when_it_changes() -> Result<()> {
    let stream = rows()?;
    let validator = |more: Document| {
        let mut properties = doc! {
            "count": { "bsonType": "int" }, "price": { "bsonType": ["int", "decimal", "null"] },
            "state": { "enum": ["new", null] }, "either": { "bsonType": ["string", "bool"] }, "open": { "bsonType": "number" },
        };
        properties.extend(more);
        doc! { "$and": [{ "$jsonSchema": { "properties": properties } }] }
    };
    REPLICA_SET.command(&stream.name, doc! { "create": "items", "validator": validator(doc! {}) })?;
    let mut expected = vec!["count long", "price decimal(38,18)", "state string", "either json"];
    assert_eq!(columns(&stream)?, expected);
    let mut run = stream.optail.start(&[])?;
    insert(&stream, [doc! { "count": 1, "price": 2, "open": 3 }])?;
    assert_eq!(run.wait_for_events(1)?[0]["price"], "2");

    let changed = validator(doc! { "stock": { "bsonType": "int" } });
    REPLICA_SET.command(&stream.name, doc! { "collMod": "items", "validator": changed })?;
    insert(&stream, [doc! { "stock": 4 }])?;
    run.wait_for_events(2)?;
    expected.extend(["open double", "stock long"]);
    assert_eq!(columns(&stream)?, expected);
    Ok(())
}

#[test]
fn a_hidden_field_is_in_no_schema_even_if_it_has_had_a_column() -> Result<()> {
    let stream = rows()?.in_avro().with(&["--partitions", "1", "--hash-key", "k"]);
    let properties = doc! { "sesame": { "bsonType": "string" }, "pin": { "bsonType": "int" } };
    REPLICA_SET.command(
        &stream.name,
        doc! { "create": "items", "validator": { "$jsonSchema": { "properties": properties } } },
    )?;
    let rule = "[[rule]]\ncollection = 'DB.items'\nflatten = ['card']\nhash = ['pin']\ndrop = ['SESAME', 'card.sesame']";
    let stream = stream.with_settings(rule)?;
    let document =
        doc! { "sesame": "sesame", "pin": 1, "card": { "sesame": "sesame", "kind": "a" }, "mail": "sesame" };
    assert_eq!(columns(&stream)?, ["pin string"]);
    insert(&stream, [doc! { "mail": "a" }])?;
    stream.optail.catch_up(&[])?;

    let file = stream.optail.home().join("optail.toml");
    std::fs::write(&file, std::fs::read_to_string(&file)?.replace("'SESAME'", "'SESAME', 'mail'"))?;
    insert(&stream, [document])?;
    let log = stream.optail.catch_up(&[])?.reports("column-hidden", &["mail"])?.log()?;
    assert!(stream.optail.check(&[])?.exits_with(0)?.output()?.contains("column-hidden"));
    assert_eq!(columns(&stream)?, ["pin string", "card_kind string"]);
    let (row, latest) = (
        avro_values(&stream.topic())?.remove(1),
        format!("subjects/{}-value/versions/latest", stream.topic()),
    );
    let published = format!("{row} {}", REGISTRY.get(&latest)?);
    assert!(
        row["card_kind"] == "a" && !published.contains("sesame") && !published.contains("mail"),
        "{published}"
    );
    assert!(!log.contains("sesame"), "{log}");
    Ok(())
}

#[test]
fn a_collection_whose_rule_is_misspelt_gets_no_schema() -> Result<()> {
    let stream = rows()?.in_avro().with_settings("[[rule]]\ncollection = 'DB.item'\ndrop = ['sesame']")?;
    let run = stream.optail.start(&[])?;
    insert(&stream, [doc! { "sesame": 1 }])?;
    assert!(!run.exits_with(2)?.log()?.contains("sesame"));
    assert_eq!(REGISTRY.ask("GET", &format!("subjects/{}-value/versions", stream.topic()), "")?.0, 404);
    Ok(())
}

#[test]
fn a_schema_outlasts_a_kill_a_lost_state_directory_and_a_deleted_checkpoint_topic() -> Result<()> {
    let stream = rows()?.to(&BROKER).with(&["--partitions", "1"]);
    let mut run = stream.optail.start(&[])?;
    insert(&stream, [doc! { "_id": "first", "n": 1 }])?;
    run.wait_until("the first row", |_| Ok(!topic_events(&stream.topic())?.is_empty()))?;
    run.kill()?;
    stream.items.delete_many(doc! {}).wait()?;
    let gives_the_same_types = |optail: &xtask::daemon::Optail, id: i32| {
        insert(&stream, [doc! { "_id": id, "n": "text" }])?;
        optail.catch_up(&[])?;
        let last =
            xtask::records::read_topic(&BROKER, &stream.topic())?.pop().context("there is no record")?;
        assert_eq!(
            values_of(&last.event()?),
            json!({ "_id": format!(r#"{{"_id":{id}}}"#), "n": null, "_rest": { "n": "text" } })
        );
        anyhow::Ok(())
    };
    // Neither run meets the first document again.
    let second_host = stream.optail.on_another_host()?;
    second_host.checkpoint(&["set", "now"])?.exits_with(0)?;
    gives_the_same_types(&second_host, 2)?;

    BROKER.delete_topic(&stream.checkpoint_topic())?;
    second_host.catch_up(&[])?;
    gives_the_same_types(&stream.optail.on_another_host()?, 3)
}

#[test]
fn on_stdout_a_schema_outlasts_a_cut_line_and_other_damage_stops_the_stream() -> Result<()> {
    let stream = rows()?;
    insert(&stream, [doc! { "_id": 1, "n": 1 }])?;
    stream.optail.catch_up(&[])?;
    let file = stream.optail.home().join(format!("optail-state/schemas/{}.jsonl", stream.name));
    std::fs::write(&file, std::fs::read_to_string(&file)? + r#"{"topic":"cut"#)?;
    insert(&stream, [doc! { "_id": 2, "n": "text", "m": true }])?;
    assert_eq!(stream.optail.catch_up(&[])?.events()?[0]["_rest"], json!({ "n": "text" }));
    assert_eq!(columns(&stream)?, ["n double", "m boolean"]);

    std::fs::write(&file, std::fs::read_to_string(&file)?.replace("double", "d0uble"))?;
    stream.optail.spawn(&[])?.fails_with(1, "schema-corrupt", &[".jsonl"]).map(drop)
}

#[test]
fn a_state_directory_that_is_deleted_under_the_daemon_gets_its_schemas_back() -> Result<()> {
    let stream = rows()?;
    insert(&stream, [doc! { "_id": 1, "n": 1 }])?;
    let mut run = stream.optail.start(&[])?;
    run.wait_for_events(1)?;
    run.freeze()?;
    std::fs::remove_dir_all(stream.optail.home().join("optail-state"))?;
    run.thaw()?;
    run.wait_for("state-directory-replaced", &[])?;
    run.stop()?;
    insert(&stream, [doc! { "_id": 2, "n": "text" }])?;
    assert_eq!(stream.optail.catch_up(&[])?.events()?[0]["_rest"], json!({ "n": "text" }));
    Ok(())
}

#[test]
fn the_schema_that_is_shown_before_a_run_is_the_one_that_its_snapshot_gets() -> Result<()> {
    let stream = rows()?.with_snapshot();
    insert(
        &stream,
        [doc! { "_id": 1, "z": "text", "n": 1_i64 }, doc! { "_id": 2, "z": 1, "a": decimal("1E-30") }],
    )?;
    let expected = ["z string", "n long", "a decimal(38,30)"];
    assert_eq!(columns(&stream)?, expected);
    assert!(!stream.optail.home().join("optail-state").exists(), "it changes nothing");
    stream.optail.catch_up(&[])?;
    stream.items.drop().wait()?;
    assert_eq!(columns(&stream)?, expected);
    stream
        .optail
        .schema(&[&format!("{}.itemz", stream.name)])?
        .fails_with(2, "pattern-unmatched", &["itemz"])
        .map(drop)
}

#[test]
fn a_stray_document_that_comes_first_decides_neither_the_keys_nor_a_type() -> Result<()> {
    let stream = rows()?.with_snapshot().with(&["--snapshot-scan", "ranges", "--snapshot-rate", "20"]);
    let ids = Vec::from_iter((0..30).map(|_| bson::oid::ObjectId::new()));
    insert(&stream, [doc! { "_id": "settings", "total": 0, "paid": "n/a" }])?;
    insert(&stream, ids.iter().map(|id| doc! { "_id": id, "total": decimal("39.90"), "paid": true }))?;
    let expected = ["total decimal(38,18)", "paid boolean"];
    assert_eq!(columns(&stream)?, expected);
    let found = stream.optail.catch_up(&[])?.events()?;
    assert_eq!(found[0]["_id"], "settings");
    assert!(ids.iter().all(|id| found.iter().any(|row| row["_id"] == id.to_hex())), "{found:?}");
    assert_eq!(columns(&stream)?, expected);
    Ok(())
}

#[test]
fn a_cluster_gives_one_forecast_in_which_the_newer_type_wins_a_tie() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with(&["--format", "row"]).with_snapshot();
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 150 }])?;
    let at = |id| if id < 150 { Bson::from("2020-01-01") } else { bson::DateTime::from_millis(1).into() };
    insert(&stream, (0..300).map(|id| doc! { "_id": id, "at": at(id) }))?;
    for _ in 0..5 {
        assert_eq!(columns(&stream)?, ["at timestamp"]);
    }
    stream.optail.catch_up(&[])?;
    assert_eq!(columns(&stream)?, ["at timestamp"]);
    Ok(())
}

#[test]
fn a_name_that_has_since_become_a_view_or_a_time_series_stops_nothing() -> Result<()> {
    for options in [doc! { "viewOn": "others" }, doc! { "timeseries": { "timeField": "at" } }] {
        let (stream, mut create) = (rows()?, doc! { "create": "items" });
        insert(&stream, [doc! { "_id": 1, "n": 1 }])?;
        stream.items.drop().wait()?;
        create.extend(options);
        REPLICA_SET.command(&stream.name, create)?;
        stream.optail.schema(&[&stream.namespace()])?.fails_with(2, "pattern-unmatched", &[])?;
        assert_eq!(stream.optail.catch_up(&[])?.events()?[0]["n"], 1);
    }
    Ok(())
}

#[test]
fn collections_that_share_a_topic_share_its_schema() -> Result<()> {
    let stream = rows()?.in_avro().with(&["--topic", "{name}.all", "--partitions", "1"]);
    let hiding = Stream {
        optail: stream.optail.on_another_host()?,
        name: stream.name.clone(),
        items: stream.items.clone(),
    };
    let hiding = hiding.with_settings("[[rule]]\ncollection = 'DB.items'\ndrop = ['m']")?;
    insert(&stream, [doc! { "_id": 1, "n": 1 }])?;
    REPLICA_SET
        .collection(&stream.name, "others")
        .insert_one(doc! { "_id": 2, "n": "text", "m": true })
        .wait()?;
    insert(&stream, [doc! { "_id": 3 }])?;
    let table = hiding.optail.schema(&[&stream.name, "--sql"])?.exits_with(0)?.output()?;
    assert!(table.matches("CREATE").count() == 1 && table.contains(r#""m" boolean"#), "{table}");
    stream.optail.catch_up(&[])?;
    let found = Vec::from_iter(avro_values(&format!("{}.all", stream.name))?.iter().map(values_of));
    assert_eq!(found[1], json!({ "_id": "2", "n": null, "m": true, "_rest": r#"{"n":"text"}"# }));
    assert_eq!(found[2], json!({ "_id": "3", "n": null, "m": null, "_rest": null }));
    Ok(())
}
