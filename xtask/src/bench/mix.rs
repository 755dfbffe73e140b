//! The writes of a backlog: always 60% inserts, 30% updates and 10% deletes.

use std::sync::atomic::{AtomicI64, Ordering};

use anyhow::{Result, ensure};
use bson::{DateTime, Document, doc};
use mongodb::options::WriteConcern;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use xtask::Wait;
use xtask::servers::MongoClient;
use xtask::workload::order;

const STATEMENTS_A_COMMAND: usize = 1000;

/// The number that makes a command retryable. It must rise within each session, and the driver reuses its sessions.
static NEXT_TXN_NUMBER: AtomicI64 = AtomicI64::new(1);

#[derive(Clone, Copy)]
pub struct Mix {
    document: fn(&mut StdRng, i64) -> Document,
    /// Changes that are written together; a multiple of ten.
    pub group: i64,
    writes: Writes,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Writes {
    /// As a driver writes by default. Each change has an oplog entry of its own, with its session and statement number.
    Retryable,
    /// The same without a session, which makes the entries smaller.
    NotRetryable,
    /// Retryable too, but MongoDB 8.0 logs the documents of an `insertMany` in shared entries.
    InsertMany,
    Transactions,
}

impl Mix {
    /// Documents of 510 bytes.
    pub const ORDERS: Self = Self { document: order, group: 1000, writes: Writes::Retryable };
    pub const NOT_RETRYABLE: Self = Self { writes: Writes::NotRetryable, ..Self::ORDERS };
    pub const INSERT_MANY: Self = Self { writes: Writes::InsertMany, ..Self::ORDERS };
    pub const SMALL: Self = Self { document: small, ..Self::ORDERS };
    pub const LARGE: Self = Self { document: large, group: 100, ..Self::ORDERS };

    pub const fn transactions_of(changes: i64) -> Self {
        Self { group: changes, writes: Writes::Transactions, ..Self::ORDERS }
    }

    pub fn has_an_entry_for_each_insert(self) -> bool {
        self.writes != Writes::InsertMany
    }

    /// Writes the group with this number into `shop.orders`. Groups touch different documents.
    pub fn write(self, mongo: &MongoClient, number: i64) -> Result<()> {
        let (rng, tenth) = (&mut StdRng::seed_from_u64(number.cast_unsigned()), self.group / 10);
        let ids = |from, count| (0..count * tenth).map(move |id| (6 * number + from) * tenth + id);
        let inserts = Vec::from_iter(ids(0, 6).map(|id| (self.document)(rng, id)));
        let updates = Vec::from_iter(ids(0, 3).map(|id| update(rng, id)));
        let deletes = Vec::from_iter(ids(3, 1).map(|id| doc! { "q": { "_id": id }, "limit": 1 }));

        let (shop, unwaited) = (mongo.client.database("shop"), WriteConcern::nodes(1));
        let mut session = mongo.client.start_session().causal_consistency(false).wait()?;
        if self.writes == Writes::Transactions {
            session.start_transaction().write_concern(unwaited).wait()?;
        }
        for (verb, field, all) in
            [("insert", "documents", inserts), ("update", "updates", updates), ("delete", "deletes", deletes)]
        {
            for statements in all.chunks(STATEMENTS_A_COMMAND) {
                let mut command = doc! { verb: "orders", field: statements, "ordered": false };
                if self.writes != Writes::Transactions {
                    command.insert("writeConcern", doc! { "w": 1 });
                }
                if matches!(self.writes, Writes::Retryable | Writes::InsertMany) {
                    command.insert("txnNumber", NEXT_TXN_NUMBER.fetch_add(1, Ordering::Relaxed));
                }
                let reply = shop.run_command(command).session(&mut session).wait()?;
                ensure!(usize::try_from(reply.get_i32("n")?)? == statements.len(), "writes failed: {reply}");
            }
        }
        if self.writes == Writes::Transactions {
            session.commit_transaction().wait()?;
        }
        Ok(())
    }
}

fn small(rng: &mut StdRng, id: i64) -> Document {
    doc! {
        "_id": id,
        "status": "paid",
        "placedAt": DateTime::from_millis(1_700_000_000_000 + id * 37),
        "items": [{ "sku": rng.random_range(100..1000).to_string(), "quantity": 1 }],
    }
}

/// An order with 100 KB of prose, whose quotes, line breaks and accents keep a JSON writer off its fast path.
fn large(rng: &mut StdRng, id: i64) -> Document {
    const SENTENCES: [&str; 4] = [
        "The kettle left the warehouse on Monday, and came by the afternoon van the next day. ",
        "A note on the door said \"leave it at the café across the road\", so the driver did. ",
        "Nothing was missing from the box, and the invoice agreed with the order in every line. ",
        "The customer asked that we write again once the second parcel is on its way to Zürich.\n",
    ];
    let mut history = String::new();
    while history.len() < 99_400 {
        history.push_str(SENTENCES[rng.random_range(0..SENTENCES.len())]);
    }
    let mut order = order(rng, id);
    order.insert("history", history);
    order
}

fn update(rng: &mut StdRng, id: i64) -> Document {
    let fields = doc! {
        "status": "shipped",
        "shippedAt": DateTime::from_millis(1_700_000_000_000 + id * 41),
        "items.0.quantity": rng.random_range(10..20),
    };
    doc! { "q": { "_id": id }, "u": { "$set": fields } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_have_the_sizes_that_the_benchmark_states() {
        let size = |mix: Mix| (mix.document)(&mut StdRng::seed_from_u64(1), 7).to_vec().unwrap().len();
        assert_eq!(size(Mix::SMALL), 100);
        assert_eq!(size(Mix::LARGE).div_ceil(500), 200);
    }
}
