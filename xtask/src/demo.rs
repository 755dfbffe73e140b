//! A short story on throwaway servers.

use anyhow::{Result, ensure};
use bson::doc;
use xtask::Wait;
use xtask::daemon::{Optail, Run};
use xtask::records::read_topic;
use xtask::servers::{Broker, SetPlan};
use xtask::workload::Transaction;

const TOPIC: &str = "optail.shop.orders";

pub fn run(optail: Optail, kafka: bool) -> Result<()> {
    say("Starting a replica set of three members");
    let set = SetPlan::of(3).start()?;
    let mut flags = vec!["--uri".to_owned(), set.uri()];
    let broker = kafka.then(|| say("Starting a Kafka broker")).map(|()| Broker::start()).transpose()?;
    flags.extend(broker.iter().flat_map(|broker| ["--kafka".to_owned(), broker.address()]));
    let optail = optail.with(&Vec::from_iter(flags.iter().map(String::as_str)));
    let orders = set.collection("shop", "orders");

    say(&format!("optail run {}", flags.join(" ")));
    let mut run = optail.start(&[])?;
    say("Inserting two orders, and updating one");
    orders.insert_one(doc! { "_id": 1, "item": "kettle", "status": "new" }).wait()?;
    orders.insert_one(doc! { "_id": 2, "item": "teapot", "status": "new" }).wait()?;
    orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "status": "paid" } }).wait()?;
    run.wait_until("three events", |run| Ok(published(run, broker.as_ref())?.len() >= 3))?;
    published(&run, broker.as_ref())?.iter().for_each(|line| println!("{line}"));

    // Otherwise the kill would repeat the last events, which is allowed, but muddles the story.
    let end = set.mark()?;
    run.wait_until("a checkpoint", |_| optail.has_passed(end))?;
    say("Killing optail with SIGKILL");
    run.kill()?;
    say("While it is down, a transaction inserts order 3 and deletes order 2");
    let mut transaction = Transaction::start(&set.client)?;
    transaction.insert(&orders, [doc! { "_id": 3, "item": "cups", "status": "new" }])?;
    orders.delete_one(doc! { "_id": 2 }).session(&mut transaction.session).wait()?;
    transaction.commit()?;

    say("Starting optail again: it resumes from its checkpoint");
    let resumed = published(&optail.catch_up(&[])?, broker.as_ref())?;
    let missed = resumed.get(if kafka { 3 } else { 0 }..).unwrap_or_default();
    missed.iter().for_each(|line| println!("{line}"));
    ensure!(missed.len() == 2, "expected the transaction's two events");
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

fn say(step: &str) {
    eprintln!("\n# {step}");
}
