//! Both scans give each document as it stood at its place in the stream.

use anyhow::{Context, Result};
use bson::oid::ObjectId;
use bson::{Binary, Bson, DateTime, Document, bson, doc};
use serde_json::Value;
use xtask::Wait;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};

use crate::fixtures::*;
use crate::replica::{Replica, load};

const SCANS: [(&str, &str); 2] = [("natural", "natural"), ("ranges", "ranges")];

fn through_writes_and_kills(replica_set: &ReplicaSet, scan: &str, announcement: &str) -> Result<()> {
    let stream =
        Stream::on(replica_set)?.with_snapshot().with(&["--snapshot-scan", scan, "--snapshot-rate", "1500"]);
    let write = load(&stream.items, 6000)?;
    let replica = Replica::before_the_stream(&stream.items)?;
    let mut run = stream.optail.start(&[])?;
    let mut events = while_repeating(write, || {
        run.wait_for("snapshot-collection-started", &[announcement])?;
        let mut events = Vec::new();
        for _ in 0..4 {
            run.wait_until("more snapshot events", |run| Ok(snapshot_events_so_far(run)? >= 500))?;
            events.extend(run.kill()?.events()?);
            run = stream.optail.start(&[])?;
        }
        run.wait_for("snapshot-complete", &[])?;
        events.extend(run.kill()?.events()?);
        Ok(events)
    })?;
    events.extend(stream.optail.catch_up(&[])?.events()?);

    let last_snapshot_event =
        events.iter().rposition(|event| event["snapshot"] == true).context("there is no snapshot event")?;
    assert!(
        operations(&events[..last_snapshot_event]).contains(&"update"),
        "changes flow during the snapshot"
    );
    replica.check(&events, &stream.items)
}

/// The documents that the scan stands on are deleted while it is stopped, further back than it remembers.
fn past_deleted_documents(replica_set: &ReplicaSet, scan: &str) -> Result<()> {
    let stream = Stream::on(replica_set)?.with_snapshot().with(&[
        "--snapshot-scan",
        scan,
        "--snapshot-parallelism",
        "1",
    ]);
    stream.insert(0..3000)?;
    let replica = Replica::before_the_stream(&stream.items)?;
    let mut run = stream.optail.spawn(&["--snapshot-rate", "200"])?;
    run.wait_for_events(250)?;
    let mut events = run.stop()?.events()?;
    let snapshotted = i64::try_from(events.len())?;
    stream.items.delete_many(doc! { "_id": { "$gte": 10, "$lt": snapshotted + 5 } }).wait()?;
    events.extend(stream.optail.catch_up(&[])?.events()?);
    assert_eq!(
        ids(&snapshot_events(&events)),
        [numbers(0..snapshotted), numbers(snapshotted + 5..3000)].concat()
    );
    replica.check(&events, &stream.items)
}

fn ids_of_every_type() -> Vec<Bson> {
    let mut ids = vec![Bson::MinKey, Bson::MaxKey, Bson::Null, false.into(), true.into(), f64::NAN.into()];
    for n in 0..300 {
        let bytes = Binary { subtype: bson::spec::BinarySubtype::Generic, bytes: vec![1; n as usize] };
        ids.extend([
            bson!(n * n),
            bson!(f64::from(n) + 0.5),
            bson!(format!("k{n}")),
            bson!({ "n": n }),
            bytes.into(),
        ]);
        ids.extend([ObjectId::new().into(), DateTime::from_millis(n.into()).into()]);
    }
    ids
}

fn of_every_kind_of_collection(replica_set: &ReplicaSet, scan: &str) -> Result<()> {
    let stream =
        Stream::on(replica_set)?.with_snapshot().with(&["--snapshot-scan", scan, "--json", "canonical"]);
    let words = || Vec::from_iter((0..1500).map(|n| bson!(format!("{}{n}", ["a", "B", "é", "Z"][n % 4]))));
    let mut kinds = vec![
        ("mixed", doc! {}, ids_of_every_type()),
        (
            "collated",
            doc! { "collation": { "locale": "en", "strength": 1, "numericOrdering": true } },
            words(),
        ),
        ("capped", doc! { "capped": true, "size": 1 << 20 }, words()),
        ("lowest", doc! {}, vec![Bson::MinKey]),
        ("empty", doc! {}, vec![]),
    ];
    if replica_set.series()? >= (6, 0) {
        kinds.push((
            "clustered",
            doc! { "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            words(),
        ));
    }
    let create = |name: &str, options: &Document| {
        replica_set
            .command(&stream.name, doc! { "create": name }.into_iter().chain(options.clone()).collect())
    };
    for (name, options, ids) in &kinds {
        create(name, options)?;
        for ids in ids.chunks(1000) {
            replica_set
                .collection(&stream.name, name)
                .insert_many(ids.iter().map(|id| doc! { "_id": id }))
                .wait()?;
        }
    }
    create("view", &doc! { "viewOn": "mixed", "pipeline": [] })?;
    create("series", &doc! { "timeseries": { "timeField": "at" } })?;
    replica_set.collection(&stream.name, "series").insert_one(doc! { "at": DateTime::now() }).wait()?;

    let run = stream.optail.catch_up(&[])?;
    let run = run
        .reports("snapshot-skipped", &[".view\"", "a view"])?
        .reports("snapshot-skipped", &[".series\"", "time series"])?;
    assert_eq!(run.has_reported("snapshot-capped")?, replica_set.series()? < (8, 0));
    let events = run.events()?;
    assert_eq!(events.len(), kinds.iter().map(|(.., ids)| ids.len()).sum::<usize>());
    for (name, ..) in kinds {
        let of_it: Vec<Value> = events.iter().filter(|event| event["ns"]["coll"] == name).cloned().collect();
        let collection = replica_set.collection(&stream.name, name);
        Replica::before_the_stream(&collection)?.check(&of_it, &collection).context(name)?;
    }
    Ok(())
}

#[test]
fn a_snapshot_is_exact() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    for (scan, announcement) in SCANS {
        of_every_kind_of_collection(&replica_set, scan).context(scan)?;
        past_deleted_documents(&replica_set, scan).context(scan)?;
        through_writes_and_kills(&replica_set, scan, announcement).context(scan)?;
    }
    Ok(())
}

#[test]
fn natural_order_is_chosen_where_ids_are_scattered() -> Result<()> {
    const COUNT: i64 = 60_000;
    for (step, (_, announcement)) in [23_999, 1].into_iter().zip(SCANS) {
        let stream = Stream::new()?.with_snapshot();
        stream.items.insert_many((0..COUNT).map(|n| doc! { "_id": n * step % COUNT })).wait()?;
        let run = stream.optail.catch_up(&[])?.reports("snapshot-collection-started", &[announcement])?;
        assert_eq!(run.output()?.lines().count(), COUNT as usize);
    }
    Ok(())
}

#[test]
fn a_large_collection_goes_in_natural_order_unless_something_else_sets_the_pace() -> Result<()> {
    const COUNT: i64 = 100_001;
    let stream = Stream::new()?.with_snapshot();
    stream.items.insert_many((0..COUNT).map(|id| doc! { "_id": id })).wait()?;
    for (flags, (_, announcement)) in [&[][..], &["--snapshot-rate", "1000000"]].into_iter().zip(SCANS) {
        let run = stream
            .optail
            .on_another_host()?
            .catch_up(flags)?
            .reports("snapshot-collection-started", &[announcement])?;
        assert_eq!(run.output()?.lines().count(), COUNT as usize);
    }
    Ok(())
}

#[test]
fn documents_too_large_to_share_a_reply_are_all_snapshotted() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    stream.insert_padded(0..4, 9 << 20)?;
    for (scan, _) in SCANS {
        let run = stream.optail.on_another_host()?.catch_up(&["--snapshot-scan", scan])?;
        let mut snapshotted = ids(&run.events()?);
        snapshotted.sort_unstable();
        assert_eq!(snapshotted, numbers(0..4));
    }
    Ok(())
}

#[test]
fn a_scan_does_not_chase_new_documents() -> Result<()> {
    for (scan, _) in SCANS {
        let stream = Stream::new()?.with_snapshot().with(&["--snapshot-scan", scan, "--snapshot-rate", "50"]);
        stream.insert(-50..0)?;
        // The writer is several times as fast as the scan.
        let mut run = stream.optail.start(&[])?;
        run.wait_for_events(1)?;
        under_writes(&stream, || run.wait_for("snapshot-complete", &[]))?;
        assert!((50..55).contains(&snapshot_events(&run.events()?).len()));
    }
    Ok(())
}
