//! `--full-document`, `--before`, and the library that applies updates.

use anyhow::Result;
use bson::{Document, doc};
use mongodb::options::WriteConcern;
use optail::{ChangeEvent, apply_update};
use serde_json::{Value, json};
use xtask::daemon::time_flag;
use xtask::oracle::{ServerTraits, change_stream, ensure_same};
use xtask::servers::{MONGODB_VERSIONS, ReplicaSet, ReplicaSetPlan};
use xtask::workload::{self, COLLECTIONS, DATABASE};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

/// Returns optail's events, with exact images where the server keeps any.
fn same_images_on(version: &'static str, rounds: usize) -> Result<Vec<Value>> {
    let replica_set = ReplicaSetPlan { version, ..ReplicaSetPlan::of(1) }.start()?;
    let mut modes = vec![(vec!["--full-document", "lookup"], doc! { "fullDocument": "updateLookup" })];
    if replica_set.series()? >= (6, 0) {
        COLLECTIONS.iter().try_for_each(|name| keep_pre_images(&replica_set, DATABASE, name))?;
        let images = doc! { "fullDocument": "whenAvailable", "fullDocumentBeforeChange": "whenAvailable" };
        modes.push((vec!["--full-document", "exact", "--before"], images));
    }
    let from = replica_set.mark()?;
    workload::run(&replica_set, seed()?, rounds)?;
    let mut optail =
        optail()?.with(&["--uri", &replica_set.uri(), "--from", &time_flag(from), "--json", "canonical"]);
    for name in COLLECTIONS {
        optail = optail.with(&["--include", &format!("{DATABASE}.{name}")]);
    }

    let mut published = Vec::new();
    for (flags, options) in modes {
        let mut expected = change_stream(&replica_set, from, options)?;
        expected.retain(|event| {
            event["ns"]["db"] == DATABASE && COLLECTIONS.iter().any(|name| event["ns"]["coll"] == *name)
        });
        published = optail.on_another_host()?.catch_up(&flags)?.events()?;
        ensure_same(&published, &expected, ServerTraits::of(&replica_set, false)?)?;
    }
    a_lookup_does_not_read_through_a_view(&replica_set)?;
    Ok(published)
}

fn a_lookup_does_not_read_through_a_view(replica_set: &ReplicaSet) -> Result<()> {
    let stream = Stream::on(replica_set)?;
    stream.insert(0..1)?;
    stream.items.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    stream.items.drop().wait()?;
    replica_set.collection(&stream.name, "private").insert_one(doc! { "_id": 0, "secret": 1 }).wait()?;
    replica_set.command(&stream.name, doc! { "create": "items", "viewOn": "private" })?;

    let run = stream.optail.catch_up(&["--full-document", "lookup", "--exclude", "*.private"])?;
    assert_eq!(operations(&run.events()?), ["insert", "update", "drop"]);
    assert!(!run.output()?.contains("secret"));
    Ok(())
}

#[test]
#[ignore = "full tier: other versions of MongoDB"]
fn images_equal_those_of_the_change_stream_on_other_versions() -> Result<()> {
    for index in [0, 1, 2, 4] {
        let events = same_images_on(MONGODB_VERSIONS[index], 1)?;
        assert!(
            events
                .iter()
                .any(|event| event["operationType"] == "update" && event["fullDocument"].is_object())
        );
    }
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn applying_each_update_to_its_before_image_gives_its_after_image() -> Result<()> {
    let (mut updates, mut disambiguated) = (0, 0);
    for json in same_images_on(MONGODB_VERSIONS[3], 2)? {
        let event: ChangeEvent = serde_json::from_str(&json.to_string())?;
        let read_back = event.change().full_document.as_ref().map(Document::to_vec).transpose()?;
        let written =
            json.get("fullDocument").map(|it| Document::try_from(it.as_object().unwrap().clone())?.to_vec());
        assert!(read_back == written.transpose()?, "the library must read every type: {json:.2000}");

        let ChangeEvent::Update(change, update) = event else { continue };
        let mut document = change.full_document_before_change.expect("a pre-image");
        let after = change.full_document.expect("a post-image");
        apply_update(&mut document, &update)?;
        assert!(in_any_order(document) == in_any_order(after), "{update:?}");
        updates += 1;
        disambiguated += usize::from(!update.disambiguated_paths.is_empty());
    }
    // With any seed, a round has over 50 updates, and 6 of them have odd names.
    assert!(updates > 100 && disambiguated > 10, "{updates} updates, {disambiguated} with odd names");
    Ok(())
}

#[test]
fn a_document_that_is_gone_at_lookup_time_is_left_out() -> Result<()> {
    let stream = Stream::new()?;
    let dropped = REPLICA_SET.collection(&stream.name, "dropped");
    for collection in [&stream.items, &dropped] {
        collection.insert_one(doc! { "_id": 1 }).wait()?;
        collection.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    }
    stream.items.delete_one(doc! {}).wait()?;
    dropped.drop().wait()?;

    let events = stream.optail.catch_up(&["--full-document", "lookup"])?.events()?;
    assert_eq!(operations(&events), ["insert", "update", "insert", "update", "delete", "drop"]);
    assert_eq!([events[1].get("fullDocument"), events[3].get("fullDocument")], [None, None]);
    Ok(())
}

#[test]
fn a_lookup_is_never_older_than_its_change() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(3).start()?;
    let stream = Stream::through(&replica_set, &format!("{}&readPreference=secondary", replica_set.uri()))?;
    stream.insert(0..1)?;
    replica_set.mark_on_all()?;
    replica_set.members[1].set_replicating(false)?;
    let mut run = stream.optail.start(&["--full-document", "lookup"])?;
    for _ in 0..1000 {
        stream
            .items
            .update_one(doc! {}, doc! { "$inc": { "n": 1 } })
            .write_concern(WriteConcern::nodes(1))
            .wait()?;
    }

    for (event, n) in run.wait_for_events(1001)?[1..].iter().zip(1..) {
        assert_eq!(event["updateDescription"]["updatedFields"]["n"], n);
        assert!(event["fullDocument"]["n"].as_i64() >= Some(n), "{event}");
    }
    Ok(())
}

#[test]
fn an_event_may_be_larger_than_16_megabytes() -> Result<()> {
    let stream = Stream::new()?;
    keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    stream.insert_padded(0..4, 10 << 20)?;
    stream.items.update_many(doc! {}, doc! { "$set": { "padding": "y".repeat(10 << 20) } }).wait()?;
    stream.insert(4..5)?;

    for mode in ["lookup", "exact"] {
        let events =
            stream.optail.on_another_host()?.catch_up(&["--full-document", mode, "--before"])?.events()?;
        assert_eq!(ids(&events), [0, 1, 2, 3, 0, 1, 2, 3, 4]);
        for update in &events[4..8] {
            assert!(update["fullDocumentBeforeChange"]["padding"] == "x".repeat(10 << 20));
            assert!(update["fullDocument"]["padding"] == "y".repeat(10 << 20));
        }
    }
    Ok(())
}

#[test]
fn a_missing_pre_image_stops_the_stream_unless_it_may_be_left_out() -> Result<()> {
    let stream = Stream::new()?.with(&["--full-document", "exact", "--before"]);
    stream.insert(0..1)?;
    stream.items.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    REPLICA_SET.command(
        &stream.name,
        doc! { "collMod": "items", "changeStreamPreAndPostImages": { "enabled": true } },
    )?;
    stream.items.update_one(doc! {}, doc! { "$set": { "n": 2 } }).wait()?;

    let facts = ["update", r#"{"_id":0}"#, "changeStreamPreAndPostImages", "--on-missing-image omit"];
    assert_eq!(
        operations(&stream.optail.spawn(&[])?.fails_with(1, "pre-image-missing", &facts)?.events()?),
        ["insert"]
    );
    let events = stream
        .optail
        .catch_up(&["--on-missing-image", "omit"])?
        .reports("stopped", &["pre-image: 1"])?
        .events()?;
    assert_eq!([events[0].get("fullDocument"), events[0].get("fullDocumentBeforeChange")], [None, None]);
    assert_eq!(events[1]["fullDocumentBeforeChange"], json!({ "_id": 0, "n": 1 }));
    assert_eq!(events[1]["fullDocument"], json!({ "_id": 0, "n": 2 }));
    Ok(())
}

#[test]
fn an_expired_pre_image_is_missing() -> Result<()> {
    let options = vec!["--setParameter=expiredChangeStreamPreImageRemovalJobSleepSecs=1".to_owned()];
    let replica_set = ReplicaSetPlan { options, ..ReplicaSetPlan::of(1) }.start()?;
    let stream = Stream::on(&replica_set)?;
    keep_pre_images(&replica_set, &stream.name, "items")?;
    stream.insert(0..1)?;
    stream.items.delete_one(doc! {}).wait()?;
    replica_set.admin(doc! { "setClusterParameter": { "changeStreamOptions": { "preAndPostImages": { "expireAfterSeconds": 1 } } } })?;
    wait_until("the pre-image to expire", || {
        replica_set.mark()?;
        Ok(replica_set.collection("config", "system.preimages").count_documents(doc! {}).wait()? == 0)
    })?;

    stream.optail.spawn(&["--before"])?.fails_with(1, "pre-image-missing", &["delete", "expired"])?;
    Ok(())
}
