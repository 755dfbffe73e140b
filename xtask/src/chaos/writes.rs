//! Writes to a few documents of a replica set.

use anyhow::Result;
use bson::{Document, doc};
use mongodb::Collection;
use mongodb::options::{CollectionOptions, WriteConcern};
use rand::Rng;
use rand::rngs::StdRng;

use super::DATABASE;
use crate::Wait;
use crate::workload::{Job, Transaction};

const DOCUMENTS: i32 = 200;

pub const WRITES: [Job; 3] = [single_write, write_that_can_be_rolled_back, transfer];

fn write_that_can_be_rolled_back(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    let options = CollectionOptions::builder().write_concern(WriteConcern::nodes(1)).build();
    single_write(&accounts.client().database(DATABASE).collection_with_options(accounts.name(), options), rng)
}

fn single_write(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    let key = doc! { "_id": rng.random_range(0..DOCUMENTS) };
    match rng.random_range(0..10) {
        0 => accounts.delete_one(key).wait().map(drop)?,
        1 => drop(
            accounts
                .replace_one(key, doc! { "balance": rng.random_range(0..1_000_000) })
                .upsert(true)
                .wait()?,
        ),
        _ => drop(accounts.update_one(key, doc! { "$inc": { "balance": 1 } }).upsert(true).wait()?),
    }
    Ok(())
}

fn transfer(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    let client = accounts.client();
    let mut transaction = Transaction::start(client)?;
    // Amounts of one sign, so that no two events of a transaction are alike.
    for amount in 1..4 {
        let key = doc! { "_id": rng.random_range(0..DOCUMENTS) };
        let update = accounts.update_one(key, doc! { "$inc": { "balance": amount } }).upsert(true);
        update.session(&mut transaction.session).wait()?;
    }
    transaction.insert(&client.database(DATABASE).collection("receipts"), [doc! {}, doc! {}])?;
    if rng.random_bool(0.1) { transaction.abort() } else { transaction.commit() }
}

/// Now and then, one whose records optail hands to Kafka in several parts.
pub fn large_transaction(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    if !rng.random_ratio(1, 100) {
        return Ok(());
    }
    let (mut transaction, client) = (Transaction::start(accounts.client())?, accounts.client());
    let receipts = (0..12).map(|_| doc! { "text": "x".repeat(100_000) });
    transaction.insert(&client.database(DATABASE).collection("receipts"), receipts)?;
    transaction.commit()
}
