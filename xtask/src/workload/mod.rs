//! A seeded workload with every form of write that reaches the oplog in its own way.

mod ddl;
mod documents;
pub mod sharded;
mod transactions;
mod updates;
pub mod values;
mod writers;

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use mongodb::Collection;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
pub use transactions::Transaction;
pub use values::order;
pub use writers::{Job, Writers};

use crate::Wait;
use crate::servers::ReplicaSet;

pub const DATABASE: &str = "load";
/// Those that take most of the writes.
pub const COLLECTIONS: [&str; 3] = ["orders", "people", "a.dotted name"];

/// A round gives at least this many events, with any seed and on any server. The seed sets the size of each batch of
/// new documents, and which random edits change anything; this counts two to a batch, and no random edit or command.
pub const LEAST_EVENTS_A_ROUND: usize = 250;

/// A name, the first server series that has it, and the write.
type Form = (&'static str, (i32, i32), fn(&mut Workload) -> Result<()>);
const ANY: (i32, i32) = (5, 0);

/// Each round has each form once, in a random order and with random data.
pub fn run(replica_set: &ReplicaSet, seed: u64, rounds: usize) -> Result<()> {
    let mut workload =
        Workload { replica_set, rng: StdRng::seed_from_u64(seed), serial: 0, series: replica_set.series()? };
    let mut forms = [documents::FORMS, updates::FORMS, transactions::FORMS, ddl::FORMS].concat();
    forms.retain(|&(_, since, _)| since <= workload.series);
    for _ in 0..rounds {
        forms.shuffle(&mut workload.rng);
        for (name, _, write) in &forms {
            write(&mut workload).with_context(|| format!("the write form {name:?} failed"))?;
        }
    }
    Ok(())
}

struct Workload<'a> {
    replica_set: &'a ReplicaSet,
    rng: StdRng,
    serial: i32,
    series: (i32, i32),
}

impl Workload<'_> {
    fn next_serial(&mut self) -> i32 {
        self.serial += 1;
        self.serial
    }

    fn collection(&mut self) -> Collection<Document> {
        self.replica_set.collection(DATABASE, COLLECTIONS[self.rng.random_range(..COLLECTIONS.len())])
    }

    fn unused_name(&mut self) -> String {
        format!("c{}", self.next_serial())
    }

    fn new_document(&mut self) -> Document {
        let serial = self.next_serial();
        let mut document = doc! { "_id": values::id(&mut self.rng, serial) };
        document.extend(values::document(&mut self.rng, 3));
        document
    }

    fn new_documents(&mut self) -> Vec<Document> {
        (0..self.rng.random_range(2..12)).map(|_| self.new_document()).collect()
    }

    /// Inserts a document with these fields, and returns its collection and key.
    fn stored(&mut self, fields: Document) -> Result<(Collection<Document>, Document)> {
        let collection = self.collection();
        let mut document = self.new_document();
        document.extend(fields);
        let id = collection.insert_one(document).wait()?.inserted_id;
        Ok((collection, doc! { "_id": id }))
    }

    fn command(&self, command: Document) -> Result<()> {
        let reply = self.replica_set.command(DATABASE, command)?;
        ensure!(!reply.contains_key("writeErrors"), "{reply}");
        Ok(())
    }
}
