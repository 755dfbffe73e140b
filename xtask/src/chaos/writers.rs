//! Threads that keep changing a few documents, whatever happens to the set.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::options::{CollectionOptions, WriteConcern};
use mongodb::{Client, Collection};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::DATABASE;
use crate::Wait;
use crate::workload::Transaction;

const DOCUMENTS: i32 = 200;
const PAUSE: Duration = Duration::from_millis(10);

type Job = fn(&Client, &mut StdRng) -> Result<()>;

/// They stop when this is dropped.
pub struct Writers {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Writers {
    pub fn start(client: &Client, seed: u64) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let jobs: [Job; 3] = [
            |client, rng| single_write(&accounts(client, WriteConcern::majority()), rng),
            // These can be rolled back.
            |client, rng| single_write(&accounts(client, WriteConcern::nodes(1)), rng),
            transfer,
        ];
        let start = |(job, number): (Job, u64)| {
            let (client, stop) = (client.clone(), Arc::clone(&stop));
            let mut rng = StdRng::seed_from_u64(seed ^ number << 32);
            std::thread::spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    // Failures are expected. The change stream tells which writes took effect.
                    job(&client, &mut rng).ok();
                    std::thread::sleep(PAUSE);
                }
            })
        };
        let threads = jobs.into_iter().zip(1..).map(start).collect();
        Self { stop, threads }
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn accounts(client: &Client, concern: WriteConcern) -> Collection<Document> {
    let options = CollectionOptions::builder().write_concern(concern).build();
    client.database(DATABASE).collection_with_options("accounts", options)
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

fn transfer(client: &Client, rng: &mut StdRng) -> Result<()> {
    let accounts = client.database(DATABASE).collection::<Document>("accounts");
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
