//! Change events, through a kill and a resume.

use anyhow::{Result, ensure};
use bson::{Document, doc};
use mongodb::Collection;
use xtask::Wait;
use xtask::daemon::{Optail, Run};
use xtask::records::read_topic;
use xtask::servers::{Broker, ClusterPlan, MongoClient, ReplicaSetPlan};
use xtask::workload::Transaction;

use super::narration::say;

const TOPIC: &str = "optail.shop.orders";

pub fn run(optail: Optail, kafka: bool, sharded: bool) -> Result<()> {
    if !sharded {
        say("Starting a replica set of three members");
        let replica_set = ReplicaSetPlan::of(3).start()?;
        return run_scenario(optail, (&replica_set, &replica_set.uri()), kafka, |orders| {
            say("While it is down, a transaction inserts order 3 and deletes order 2");
            let mut transaction = Transaction::start(&replica_set.client)?;
            transaction.insert(orders, [doc! { "_id": 3, "region": "eu", "item": "cups" }])?;
            orders.delete_one(doc! { "_id": 2 }).session(&mut transaction.session).wait()?;
            transaction.commit()
        });
    }
    say("Starting a cluster of two shards, with shop.orders sharded by region");
    let cluster = ClusterPlan::of(2).start()?;
    cluster.shard_by_ranges(
        "shop.orders",
        doc! { "region": 1 },
        &[doc! { "region": "f" }, doc! { "region": "u" }],
    )?;
    run_scenario(optail, (&cluster, &cluster.uri()), kafka, |orders| {
        say("While it is down, the chunk of order 1 moves to the other shard, which is no change");
        cluster.move_chunk("shop.orders", doc! { "region": "eu" }, "s1")?;
        say("Then order 2 gets a region on that shard too, which is a delete and then an insert");
        let change =
            orders.update_one(doc! { "_id": 2, "region": "us" }, doc! { "$set": { "region": "in" } });
        Ok(change.wait().map(drop)?)
    })
}

/// `while_down` must cause two events.
fn run_scenario(
    optail: Optail,
    (mongo, uri): (&MongoClient, &str),
    kafka: bool,
    while_down: impl FnOnce(&Collection<Document>) -> Result<()>,
) -> Result<()> {
    let mut flags = vec!["--uri".to_owned(), uri.to_owned()];
    let broker = kafka.then(|| say("Starting a Kafka broker")).map(|()| Broker::start()).transpose()?;
    flags.extend(broker.iter().flat_map(|broker| ["--kafka".to_owned(), broker.address()]));
    let optail = optail.with(&Vec::from_iter(flags.iter().map(String::as_str)));
    let orders = mongo.collection("shop", "orders");

    say(&format!("optail run {}", flags.join(" ")));
    let mut run = optail.start(&[])?;
    say("Inserting two orders, and updating one");
    orders.insert_one(doc! { "_id": 1, "region": "eu", "item": "kettle" }).wait()?;
    orders.insert_one(doc! { "_id": 2, "region": "us", "item": "teapot" }).wait()?;
    let update = doc! { "q": { "_id": 1, "region": "eu" }, "u": { "$set": { "status": "paid" } } };
    let end = mongo
        .command("shop", doc! { "update": "orders", "updates": [update] })?
        .get_timestamp("operationTime")?;
    run.wait_until("three events", |run| Ok(published(run, broker.as_ref())?.len() >= 3))?;
    published(&run, broker.as_ref())?.iter().for_each(|line| println!("{line}"));

    // Otherwise the kill would repeat the last events, which is allowed, but confusing in a demonstration.
    run.wait_until("a checkpoint", |_| optail.has_passed(end))?;
    say("Killing optail with SIGKILL");
    run.kill()?;
    while_down(&orders)?;

    say("Starting optail again: it resumes from its checkpoint");
    let resumed = published(&optail.catch_up(&[])?, broker.as_ref())?;
    let missed = resumed.get(if kafka { 3 } else { 0 }..).unwrap_or_default();
    missed.iter().for_each(|line| println!("{line}"));
    ensure!(missed.len() == 2, "expected two events");
    say("Nothing was lost. Removing the servers");
    Ok(())
}

fn published(run: &Run, broker: Option<&Broker>) -> Result<Vec<String>> {
    let Some(broker) = broker else { return Ok(run.output()?.lines().map(str::to_owned).collect()) };
    Ok(read_topic(broker, TOPIC)?
        .iter()
        .map(|record| format!("{TOPIC} {} {}", record.key, record.value))
        .collect())
}
