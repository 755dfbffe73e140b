//! From a collection to a PostgreSQL table, by the manual's recipe.

use anyhow::Result;
use bson::{Bson, DateTime, Document, doc};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use xtask::daemon::Optail;
use xtask::recipes::PostgreSqlRecipe;
use xtask::servers::{Broker, PostgreSql, Registry, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use super::narration::say;

const TABLE: &str = "shop_shop_orders";

fn order(id: i32, item: &str, total: &str) -> Result<Document> {
    let (total, placed) =
        (Bson::Decimal128(total.parse()?), DateTime::parse_rfc3339_str("2026-01-31T12:00:00Z")?);
    Ok(doc! { "_id": id, "item": item, "total": total, "placed": placed })
}

pub fn run(optail: Optail) -> Result<()> {
    say("Starting MongoDB, Kafka, a schema registry and PostgreSQL");
    let (replica_set, broker) = (ReplicaSetPlan::of(1).start()?, Broker::start()?);
    let (registry, postgresql) = (Registry::start()?, PostgreSql::start()?);
    let recipe =
        PostgreSqlRecipe { name: "shop", broker: &broker, registry: &registry, postgresql: &postgresql };
    let orders = replica_set.collection("shop", "orders");
    orders
        .insert_many([order(1, "kettle", "39.90")?, order(2, "teapot", "24.50")?, order(3, "cups", "12")?])
        .wait()?;

    let flags = [vec!["--uri".to_owned(), replica_set.uri()], recipe.flags()?].concat();
    say(&format!("optail run {}", flags.join(" ")));
    let optail = optail.with(&Vec::from_iter(flags.iter().map(String::as_str)));
    let mut run = optail.start(&[])?;
    run.wait_for("snapshot-complete", &[])?;
    say("Starting Kafka Connect with Debezium's JDBC sink");
    let sink = recipe.start_sink()?;
    // Each step changes the item of the last document that it writes.
    let show_table = || {
        let stored: Vec<Document> =
            orders.find(doc! {}).sort(doc! { "_id": 1 }).wait()?.try_collect().wait()?;
        let row =
            |it: &Document| Ok(json!({ "_id": it.get_i32("_id")?.to_string(), "item": it.get_str("item")? }));
        let expected = stored.iter().map(row).collect::<Result<Vec<Value>>>()?;
        wait_until("the table to equal the collection", || {
            sink.check_running("shop")?;
            Ok(postgresql
                .rows(&format!("SELECT _id, item FROM {TABLE} ORDER BY _id"))
                .is_ok_and(|rows| rows == expected))
        })?;
        postgresql.psql(&format!("SELECT * FROM {TABLE} ORDER BY _id")).map(|table| print!("{table}"))
    };
    show_table()?;

    say(
        "Killing optail with SIGKILL. While it is down, order 3 is deleted, 2 gets a total in words, and 1 a new field",
    );
    run.kill()?;
    orders.delete_one(doc! { "_id": 3 }).wait()?;
    orders
        .update_one(doc! { "_id": 2 }, doc! { "$set": { "total": "on request", "item": "teapots" } })
        .wait()?;
    orders.update_one(doc! { "_id": 1 }, doc! { "$set": { "paid": true, "item": "red kettle" } }).wait()?;
    let _run = optail.start(&[])?;
    show_table()?;

    say("Dropping the collection, and loading it again with one order");
    orders.drop().wait()?;
    orders.insert_one(order(4, "tray", "8.25")?).wait()?;
    show_table()?;
    print!("{}", postgresql.psql(&format!("\\d {TABLE}"))?);
    say("The table has followed. Removing the servers");
    Ok(())
}
