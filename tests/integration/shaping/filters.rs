//! A rule's `where`: the topic equals the filtered collection, and shows nothing of any other document.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::check::check;

const FILTER: &str = "where = { tenant = 'a', 'lines.n' = { '$gte' = 1 } }";

fn filter() -> Document {
    doc! { "tenant": "a", "lines.n": { "$gte": 1 } }
}

/// Random writes. Every version of a document that does not match has `secret` in its `note`, and no other has.
fn writer(items: &Collection<Document>) -> Result<impl FnMut() -> Result<()> + Send + use<>> {
    let (items, mut rng) = (items.clone(), StdRng::seed_from_u64(seed()?));
    let mut matches = BTreeMap::new();
    Ok(move || {
        let (id, serial) = (rng.random_range(0..25), rng.random::<u32>());
        let (tenant, n) = (if rng.random_bool(0.7) { "a" } else { "b" }, rng.random_range(0..4));
        let note = |matches| format!("{} {serial}", if matches { "open" } else { "secret" });
        let (key, will_match) = (doc! { "_id": id }, tenant == "a" && n > 0);
        match (matches.get(&id).copied(), rng.random_range(0..8)) {
            (None, _) | (_, 0) => {
                let document = doc! { "tenant": tenant, "lines": [{ "n": 0 }, { "n": n }], "note": note(will_match), "pad": "x".repeat(300) };
                items.replace_one(key, document).upsert(true).wait()?;
                matches.insert(id, will_match);
            }
            (_, 1) => {
                items.delete_one(key).wait()?;
                matches.remove(&id);
            }
            (_, 2..5) => {
                items
                    .update_one(
                        key,
                        doc! { "$set": { "tenant": tenant, "lines.1.n": n, "note": note(will_match) } },
                    )
                    .wait()?;
                matches.insert(id, will_match);
            }
            (Some(matches), _) => {
                drop(items.update_one(key, doc! { "$set": { "note": note(matches) } }).wait()?)
            }
        }
        Ok(())
    })
}

/// A backlog, whose lookups are far ahead of their updates, and then writes beside a running daemon.
fn stream_random_writes(stream: &Stream) -> Result<()> {
    let mut write = writer(&stream.items)?;
    (0..300).try_for_each(|_| write())?;
    let run = stream.optail.start(&[])?;
    (0..300).try_for_each(|_| write())?;
    run.stop()?;
    stream.optail.catch_up(&[]).map(drop)
}

fn ensure_no_secret(stream: &Stream) -> Result<()> {
    let records = read_binary_topic(&BROKER, &stream.topic())?;
    let leak = records
        .iter()
        .flat_map(|it| &it.value)
        .map(|it| String::from_utf8_lossy(it))
        .find(|it| it.contains("secret"));
    ensure!(records.len() > 100 && leak.is_none(), "{} records, and {leak:?}", records.len());
    Ok(())
}

#[test]
fn without_pre_images_the_topic_equals_the_filtered_collection_and_shows_no_other_version() -> Result<()> {
    for source in ["oplog", "change-stream"] {
        let stream = with_rule(Stream::new()?, FILTER)?.to(&BROKER).with(&["--source", source]);
        stream_random_writes(&stream)?;
        assert_eq!(held_in_topic(&stream)?, found(&stream.items, filter())?);
        ensure_no_secret(&stream)?;
    }
    Ok(())
}

#[test]
fn in_every_format_verify_agrees_and_finds_a_document_that_should_not_be_there() -> Result<()> {
    let formats: [&[&str]; 4] = [
        &["--format", "debezium"],
        &["--format", "row"],
        &["--value", "document", "--full-document", "lookup"],
        &["--before", "--on-missing-image", "omit"],
    ];
    for format in formats {
        let stream = with_rule(Stream::new()?, FILTER)?.to(&BROKER).with(format);
        keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
        stream_random_writes(&stream)?;
        ensure_no_secret(&stream)?;
        let run = stream.optail.start(&[])?;
        stream.optail.verify(&[])?.exits_with(0)?.never_reported("verify-keys-unverifiable")?;

        run.stop()?;
        let leaving =
            stream.items.find_one_and_update(filter(), doc! { "$set": { "tenant": "b" } }).wait()?;
        stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
        let run = stream.optail.start(&[])?;
        let findings = stream.optail.verify(&[])?.exits_with(1)?.output()?;
        assert!(leaving.is_some() && findings.contains("extra"), "{findings}");
        stream.optail.verify(&["--repair"])?.exits_with(0)?;
        run.stop()?;
    }
    Ok(())
}

#[test]
fn with_pre_images_updates_stay_partial_and_no_other_key_is_published() -> Result<()> {
    for (source, images) in
        [("oplog", "--before=true"), ("change-stream", "--before=true"), ("oplog", "--full-document=exact")]
    {
        let stream = with_rule(Stream::new()?, FILTER)?.to(&BROKER).with(&["--source", source, images]);
        keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
        stream_random_writes(&stream)?;
        let events = topic_events(&stream.topic())?;
        assert_eq!(held(&events)?, found(&stream.items, filter())?);
        ensure_no_secret(&stream)?;

        // So it reads as the stream of a collection that has only these documents.
        let mut live = std::collections::BTreeSet::new();
        for (id, operation) in ids(&events).into_iter().zip(operations(&events)) {
            let is_in_turn = match operation {
                "insert" => live.insert(id),
                "delete" => live.remove(&id),
                _ => live.contains(&id),
            };
            assert!(is_in_turn, "the {operation} of {id}");
        }
        assert!(operations(&events).contains(&"update"));
    }
    Ok(())
}

#[test]
fn without_pre_images_only_a_change_that_may_end_a_match_shows_its_key() -> Result<()> {
    let stream = with_rule(Stream::new()?, TENANT_A)?;
    insert(&stream, (0..4).map(|id| doc! { "_id": id, "tenant": "b" }))?;
    update(&stream, 0, doc! { "$set": { "n": 1 } })?;
    update(&stream, 1, doc! { "$set": { "tenant": "c" } })?;
    stream.items.replace_one(doc! { "_id": 2 }, doc! { "tenant": "b", "n": 1 }).wait()?;
    stream.items.delete_one(doc! { "_id": 3 }).wait()?;
    let events = stream.optail.catch_up(&[])?.events()?;
    assert_eq!((ids(&events), operations(&events)), (vec![1, 2, 3], vec!["delete"; 3]));
    Ok(())
}

#[test]
fn on_a_cluster_a_shard_key_rules_documents_out_and_is_not_published_for_them() -> Result<()> {
    let stream = with_rule(
        Stream::through(&CLUSTER, &CLUSTER.uri())?,
        "where = { tenant = { '$in' = ['a', 'z'] }, open = true }",
    )?;
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "tenant": 1 }, &[doc! { "tenant": "m" }])?;
    let tenants = ["a", "a", "a", "hidden1", "hidden2", "z"];
    insert(
        &stream,
        tenants.iter().zip(0..).map(|(tenant, id)| doc! { "_id": id, "tenant": tenant, "open": id < 5 }),
    )?;
    for (id, from, to) in [(0, "a", "hidden3"), (1, "a", "z"), (2, "a", "shidden"), (3, "hidden1", "a")] {
        stream
            .items
            .update_one(doc! { "_id": id, "tenant": from }, doc! { "$set": { "tenant": to } })
            .wait()?;
    }
    stream.items.delete_many(doc! { "_id": { "$gte": 4 } }).wait()?;
    for source in ["oplog", "change-stream"] {
        let run = stream.optail.on_another_host()?.catch_up(&["--source", source])?;
        let events = run.events()?;
        assert_eq!(held(&events)?, found(&stream.items, doc! { "tenant": { "$in": ["a", "z"] } })?);
        assert!(!run.output()?.contains("hidden") && !ids(&events).contains(&4), "{events:?}");
        assert_eq!(
            events.iter().find(|it| it["documentKey"]["_id"] == 5).map(|it| &it["documentKey"]),
            Some(&json!({ "_id": 5 }))
        );
    }
    Ok(())
}

#[test]
fn a_snapshot_and_a_schema_take_only_what_matches_all_rules() -> Result<()> {
    let settings = format!(
        "[[rule]]\ncollection = 'DB'\nwhere = {{ _id = {{ '$lt' = 30 }} }}\n{}",
        rule("where = { tenant = 'a' }\ndrop = ['tenant']")
    );
    let stream = Stream::new()?.with_settings(&settings)?.with_snapshot().with(&["--format", "row"]);
    insert_for_two_tenants(&stream, 0..60)?;
    stream.items.update_many(doc! { "tenant": "b" }, doc! { "$set": { "secret": 1 } }).wait()?;
    let run = stream.optail.catch_up(&[])?;
    let rows = Vec::from_iter(run.events()?.iter().filter_map(|row| row["_id"].as_str()?.parse().ok()));
    assert_eq!(distinct(rows), Vec::from_iter((0..30).step_by(2)));
    assert!(!run.output()?.contains("secret") && !run.output()?.contains("tenant"));
    Ok(())
}

#[test]
fn a_filter_for_a_misspelt_collection_stops_the_stream() -> Result<()> {
    let stream = Stream::new()?.with_settings(&rule(TENANT_A).replace("items", "itmes"))?;
    insert_for_two_tenants(&stream, 0..2)?;
    stream.optail.spawn(&[])?.fails_with(2, "pattern-misspelt", &["itmes"])?;
    rewrite(&stream, &rule("where = { tenat = { '$ne' = 'b' } }"))?;
    check(&stream.optail, &[], 0)?.warns("rule-field-unmatched", &["filters by", "tenant"]).map(drop)
}

#[test]
fn a_filter_and_redaction_are_no_substitute_for_each_other() -> Result<()> {
    let drop = "drop = ['secret']";
    for (misspelt, right) in [(TENANT_A, drop), (drop, TENANT_A)] {
        let stream =
            Stream::new()?.with_settings(&(rule(misspelt).replace("items", "itmes") + &rule(right)))?;
        insert_for_two_tenants(&stream, 0..2)?;
        stream.optail.spawn(&[])?.fails_with(2, "pattern-misspelt", &["itmes"])?;

        rewrite(&stream, &(rule(misspelt) + &rule(right).replace("items", "*")))?;
        let (from, to) = (stream.namespace(), format!("{}.archive", stream.name));
        REPLICA_SET.command("admin", doc! { "renameCollection": &from, "to": &to })?;
        stream.insert(5..6)?;
        stream.optail.spawn(&[])?.fails_with(2, "rename-escapes-rule", &[&to])?;
    }
    Ok(())
}
