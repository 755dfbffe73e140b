//! What later servers log by default, and MongoDB 8.3 only with feature flags.

use anyhow::Result;
use bson::{DateTime, doc};
use xtask::Wait;
use xtask::oracle::{ServerTraits, change_stream, ensure_same};
use xtask::servers::{MONGODB_VERSIONS, ReplicaSet, ReplicaSetPlan};
use xtask::workload::Transaction;

use crate::fixtures::*;

fn replica_set_with(flags: &[&str]) -> Result<ReplicaSet> {
    let options = flags.iter().map(|flag| format!("--setParameter=featureFlag{flag}=true")).collect();
    ReplicaSetPlan { version: MONGODB_VERSIONS[4], options, ..ReplicaSetPlan::of(1) }.start()
}

fn logged(replica_set: &ReplicaSet, query: bson::Document) -> Result<u64> {
    Ok(replica_set.collection("local", "oplog.rs").count_documents(query).wait()?)
}

#[test]
fn no_bucket_of_a_viewless_time_series_is_published() -> Result<()> {
    let replica_set = replica_set_with(&["CreateViewlessTimeseriesCollections"])?;
    let stream = Stream::on(&replica_set)?;
    let visits = replica_set.collection(&stream.name, "visits");
    let visit = |site: i32| doc! { "at": DateTime::now(), "site": site, "email": "kim@example.org" };
    let mut run = stream.optail.start(&["--ddl"])?;
    replica_set.command(
        &stream.name,
        doc! { "create": "visits", "timeseries": { "timeField": "at", "metaField": "site" } },
    )?;

    for (id, version) in (0..).zip(["8.3", "8.0", "8.3"]) {
        replica_set.admin(doc! { "setFeatureCompatibilityVersion": version, "confirm": true })?;
        // A new bucket, a change to it, several buckets in one entry, and the removal of one.
        visits.insert_one(visit(1)).wait()?;
        visits.insert_one(visit(1)).wait()?;
        visits.insert_many([visit(2), visit(3)]).wait()?;
        visits.delete_many(doc! { "site": 3 }).wait()?;
        stream.insert(id..id + 1)?;

        let snapshot = stream.optail.on_another_host()?.catch_up(&["--from", "snapshot"])?;
        assert!(!snapshot.output()?.contains("visits"), "at {version}: {}", snapshot.output()?);
        assert_eq!(ids(&snapshot.events()?), numbers(0..id + 1));
    }
    assert!(logged(&replica_set, doc! { "isTimeseries": true, "op": "u" })? > 0);
    assert_eq!(logged(&replica_set, doc! { "o.upgradeDowngradeViewlessTimeseries": "visits" })?, 2);

    run.wait_until("the last insert", |run| Ok(run.output()?.contains(r#""documentKey":{"_id":2}"#)))?;
    let (of_visits, of_items): (Vec<_>, Vec<_>) =
        run.stop()?.events()?.into_iter().partition(|event| event["ns"]["coll"] == "visits");
    assert_eq!(operations(&of_visits), ["create", "createIndexes"]);
    assert_eq!(of_visits[0]["nsType"], "timeseries");
    assert_eq!(operations(&of_items).into_iter().filter(|&it| it == "insert").count(), 3);
    Ok(())
}

#[test]
fn replicated_indexes_record_ids_and_sizes_give_the_events_of_the_change_stream() -> Result<()> {
    let replica_set = replica_set_with(&[
        "PrimaryDrivenIndexBuilds",
        "RecordIdsReplicated",
        "ReplicateMultikeynessInTransactions",
        "ReplicateOFCVInOplog",
        "ReplicatedFastCount",
        "UseReplicatedTruncatesForDeletions",
    ])?;
    let (from, stream) = (replica_set.mark()?, Stream::on(&replica_set)?);
    stream.insert(0..3)?;
    let index = doc! { "key": { "tags": 1 }, "name": "tags" };
    replica_set.command(&stream.name, doc! { "createIndexes": "items", "indexes": [index] })?;
    let mut transaction = Transaction::start(&replica_set.client)?;
    transaction.insert(&stream.items, [doc! { "_id": 3, "tags": [1, 2] }])?;
    transaction.commit()?;
    stream.items.update_one(doc! { "_id": 0 }, doc! { "$set": { "tags": 1 } }).wait()?;
    stream.items.delete_many(doc! {}).wait()?;
    for form in [
        doc! { "o.applyOps.op": "ci" },
        doc! { "o.setMultikeyMetadata": stream.namespace() },
        doc! { "ns": stream.namespace(), "rid": { "$exists": true }, "m": { "$exists": true } },
    ] {
        assert!(logged(&replica_set, form.clone())? > 0, "the server logged no {form}");
    }

    let published = stream.optail.catch_up(&["--ddl", "--json", "canonical"])?.events()?;
    let expected = change_stream(&replica_set, from, doc! { "showExpandedEvents": true })?;
    ensure_same(&published, &expected, ServerTraits::of(&replica_set, true)?)
}
