//! `--include` and `--exclude`.

use anyhow::Result;
use bson::doc;
use serde_json::Value;
use xtask::Wait;
use xtask::daemon::time_flag;
use xtask::servers::ReplicaSetPlan;
use xtask::workload::Transaction;

use crate::fixtures::*;

fn namespaces(events: &[Value]) -> Vec<String> {
    let name = |event: &Value, part: &str| event["ns"][part].as_str().unwrap_or_default().to_owned();
    events.iter().map(|event| format!("{}.{}", name(event, "db"), name(event, "coll"))).collect()
}

#[test]
fn filters_apply_to_plain_writes_and_inside_transactions() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let from = time_flag(replica_set.mark()?);
    let all = ["shop.orders", "shop.log_1", "shop.a+b (c)", "shopping.orders", "crm.orders", "crm.люди"];
    let collections =
        all.map(|name| name.split_once('.').map(|(db, coll)| replica_set.collection(db, coll)).unwrap());
    for collection in &collections {
        collection.insert_one(doc! {}).wait()?;
    }
    let mut transaction = Transaction::start(&replica_set.client)?;
    for collection in &collections {
        transaction.insert(collection, [doc! {}])?;
    }
    transaction.commit()?;

    let run = |flags: &[&str]| {
        optail()?.with(&["--uri", &replica_set.uri(), "--from", &from]).catch_up(flags)?.events()
    };
    let unfiltered = run(&[])?;
    assert_eq!(namespaces(&unfiltered), all.repeat(2));
    for (flags, watched) in [
        (&["--include", "shop", "--exclude", "shop.log_*"][..], &["shop.orders", "shop.a+b (c)"][..]),
        (&["--include", "*.orders", "--exclude", "crm"], &["shop.orders", "shopping.orders"]),
        (&["--include", "shop.a+b (c)", "--include", "crm.л*"], &["shop.a+b (c)", "crm.люди"]),
        (&["--exclude", "shop*", "--exclude", "crm.orders"], &["crm.люди"]),
    ] {
        let events = run(flags)?;
        assert_eq!(namespaces(&events), watched.repeat(2), "{flags:?}");
        assert!(
            events.iter().all(|event| unfiltered.contains(event)),
            "a filter must not change an event's id"
        );
    }
    Ok(())
}

#[test]
fn what_is_not_watched_stays_on_the_server() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?;
    for _ in 0..20 {
        replica_set
            .collection("unwatched", "bulk")
            .insert_one(doc! { "bulk": "x".repeat(1 << 20) })
            .wait()?;
    }
    stream.insert(0..1)?;
    let sent = || {
        anyhow::Ok(
            replica_set.admin(doc! { "serverStatus": 1 })?.get_document("network")?.get_i64("bytesOut")?,
        )
    };

    let before = sent()?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0]);
    assert!(sent()? - before < 1 << 20);
    Ok(())
}

#[test]
fn a_rename_into_or_out_of_a_watched_collection_is_published() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    let (items, aside) = (stream.namespace(), format!("{}.aside", stream.name));
    REPLICA_SET.admin(doc! { "renameCollection": &items, "to": &aside })?;
    REPLICA_SET.admin(doc! { "renameCollection": &aside, "to": &items })?;
    REPLICA_SET.command(&stream.name, doc! { "dropDatabase": 1 })?;

    let events = stream.optail.catch_up(&["--include", &items])?.events()?;
    assert_eq!(operations(&events), ["insert", "rename", "rename", "drop", "dropDatabase"]);
    Ok(())
}
