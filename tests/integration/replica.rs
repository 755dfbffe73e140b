//! A consumer that follows the documented rules, and checks that every snapshot event is exact.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use optail::{ChangeEvent, apply_update};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use xtask::Wait;

use crate::fixtures::seed;

type Documents = BTreeMap<String, Document>;

pub struct Replica {
    /// The collection as it stood before the stream, with every change so far.
    truth: Documents,
    /// The keys that a consumer who began with nothing has.
    held: BTreeSet<String>,
    /// Of the whole stream, under an empty key, or of each document.
    highest_ids: BTreeMap<String, String>,
    is_in_one_order: bool,
}

impl Replica {
    /// Nothing may write to the collection until the stream has begun.
    pub fn before_the_stream(collection: &Collection<Document>) -> Result<Self> {
        Ok(Self {
            truth: read_all(collection)?,
            held: BTreeSet::new(),
            highest_ids: BTreeMap::new(),
            is_in_one_order: true,
        })
    }

    pub fn in_order_per_document(self) -> Self {
        Self { is_in_one_order: false, ..self }
    }

    /// Replays the events, which must add up to the collection as it is now.
    pub fn check(mut self, events: &[Value], collection: &Collection<Document>) -> Result<()> {
        for event in events {
            self.apply(serde_json::from_value(event.clone())?).with_context(|| format!("at {event}"))?;
        }
        let actual = read_all(collection)?;
        ensure!(
            self.held.iter().eq(actual.keys()),
            "{} documents held, of {}",
            self.held.len(),
            actual.len()
        );
        actual.iter().try_for_each(|(key, document)| self.check_exact(key, document))
    }

    fn apply(&mut self, event: ChangeEvent) -> Result<()> {
        let change = event.change();
        let key = doc! { "_id": change.document_key.get("_id") }.to_string();
        let highest = self
            .highest_ids
            .entry(if self.is_in_one_order { String::new() } else { key.clone() })
            .or_default();
        if change.id <= *highest && !change.snapshot {
            ensure!(self.is_in_one_order, "it is repeated, or older than {highest}");
            return Ok(());
        }
        let time = |id: &str| id.split('-').next().map(str::to_owned);
        ensure!(time(&change.id) >= time(highest), "it is older than {highest}");
        *highest = change.id.clone().max(std::mem::take(highest));
        match event {
            ChangeEvent::Insert(change) => {
                let document = change.full_document.context("it has no document")?;
                if change.snapshot {
                    self.check_exact(&key, &document)?;
                } else {
                    ensure!(self.truth.insert(key.clone(), document).is_none(), "it exists already");
                }
                self.held.insert(key);
            }
            ChangeEvent::Update(_, update) => {
                apply_update(self.truth.get_mut(&key).context("it does not exist")?, &update)?
            }
            ChangeEvent::Delete(_) => {
                self.truth.remove(&key).context("it does not exist")?;
                self.held.remove(&key);
            }
            _ => bail!("no such write was made"),
        }
        Ok(())
    }

    fn check_exact(&self, key: &str, document: &Document) -> Result<()> {
        let truth = self.truth.get(key).with_context(|| format!("{key} does not exist then"))?;
        ensure!(comparable(truth) == comparable(document), "{document} is then {truth}");
        Ok(())
    }
}

/// Relaxed JSON does not tell one size of integer from the other.
fn comparable(document: &Document) -> Value {
    Bson::from(document).into_relaxed_extjson()
}

fn read_all(collection: &Collection<Document>) -> Result<Documents> {
    let documents: Vec<_> = collection.find(doc! {}).wait()?.try_collect().wait()?;
    let keyed = |document: Document| (doc! { "_id": document.get("_id") }.to_string(), document);
    Ok(documents.into_iter().map(keyed).collect())
}

/// Sparse and uneven, and in no order.
fn id(serial: i32) -> i32 {
    serial.wrapping_mul(serial).wrapping_mul(serial % 3 + 1) % 40_000 * 50_000 + serial
}

fn item(serial: i32) -> Document {
    doc! { "_id": id(serial), "serial": serial, "a": { "n": 0, "list": [{ "n": 0 }], "note": "new" } }
}

/// Fills a collection with up to 25,000 documents, and returns a source of random writes to it.
pub fn load(items: &Collection<Document>, count: i32) -> Result<impl FnMut() -> Result<()> + Send + use<>> {
    items.insert_many((0..count).map(item)).wait()?;
    let (items, mut rng, mut serials) = (items.clone(), StdRng::seed_from_u64(seed()?), count);
    Ok(move || {
        // Runs of neighbours, in either order, so that the place where a scan stands is often hit.
        let (first, low) = (rng.random_range(0..serials), rng.random_range(0..2_000_000_000));
        let mut run = |length: i32| match rng.random() {
            true => doc! { "_id": { "$in": Vec::from_iter((first..first + length).map(id)) } },
            false => doc! { "_id": { "$gte": low, "$lt": low + length * (2_000_000_000 / count) } },
        };
        let (many, few) = (run(30), run(8));
        let update = match rng.random_range(0..4) {
            0 => doc! { "$inc": { "a.n": 1, "a.list.0.n": 1 } },
            1 => doc! { "$push": { "a.list": { "n": first } } },
            2 => doc! { "$unset": { "a.note": 1 }, "$set": { "b.c.d": first } },
            _ => {
                items.delete_many(few).wait()?;
                items.insert_many((serials..serials + 3).map(item)).wait()?;
                serials += 3;
                return Ok(());
            }
        };
        Ok(items.update_many(many, update).wait().map(drop)?)
    })
}
