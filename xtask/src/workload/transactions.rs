//! Transactions: small, spread over several entries, prepared, and aborted.

use anyhow::Result;
use bson::{Document, Timestamp, doc};
use mongodb::{Client, ClientSession, Collection};

use super::{ANY, DATABASE, Form, Workload};
use crate::Wait;

pub(super) const FORMS: &[Form] = &[
    ("small transaction", ANY, |load| mixed_writes(load)?.commit()),
    ("aborted transaction", ANY, |load| mixed_writes(load)?.abort()),
    ("transaction that creates a collection", ANY, creating),
    ("transaction over 16 MB", ANY, |load| large_writes(load)?.commit()),
    ("prepared transaction", ANY, |load| prepared(mixed_writes(load)?, load)),
    ("prepared transaction over 16 MB", ANY, |load| prepared(large_writes(load)?, load)),
    ("prepared and aborted transaction", ANY, prepared_and_aborted),
];

pub struct Transaction {
    pub session: ClientSession,
    prepared_at: Option<Timestamp>,
}

impl Transaction {
    pub fn start(client: &Client) -> Result<Self> {
        let mut session = client.start_session().wait()?;
        session.start_transaction().wait()?;
        Ok(Self { session, prepared_at: None })
    }

    pub fn insert(
        &mut self,
        collection: &Collection<Document>,
        documents: impl IntoIterator<Item = Document>,
    ) -> Result<()> {
        Ok(collection.insert_many(documents).session(&mut self.session).wait().map(drop)?)
    }

    /// The first phase of a two-phase commit, which a replica set allows with test commands on.
    pub fn prepare(&mut self) -> Result<()> {
        let reply = self.admin(doc! { "prepareTransaction": 1 })?;
        self.prepared_at = Some(reply.get_timestamp("prepareTimestamp")?);
        Ok(())
    }

    pub fn commit(mut self) -> Result<()> {
        match self.prepared_at {
            Some(time) => self.admin(doc! { "commitTransaction": 1, "commitTimestamp": time }).map(drop),
            None => Ok(self.session.commit_transaction().wait()?),
        }
    }

    pub fn abort(mut self) -> Result<()> {
        Ok(self.session.abort_transaction().wait()?)
    }

    fn admin(&mut self, mut command: Document) -> Result<Document> {
        command.insert("writeConcern", doc! { "w": "majority" });
        Ok(self.session.client().database("admin").run_command(command).session(&mut self.session).wait()?)
    }
}

fn mixed_writes(load: &mut Workload) -> Result<Transaction> {
    let (updated, updated_key) = load.stored(doc! {})?;
    let (deleted, deleted_key) = load.stored(doc! {})?;
    let mut transaction = Transaction::start(&load.replica_set.client)?;
    transaction.insert(&updated, load.new_documents())?;
    let session = &mut transaction.session;
    updated.update_one(updated_key.clone(), doc! { "$inc": { "n": 1 } }).session(&mut *session).wait()?;
    deleted.delete_one(deleted_key).session(&mut *session).wait()?;
    updated.replace_one(updated_key, doc! { "replaced": true }).session(session).wait()?;
    Ok(transaction)
}

fn large_writes(load: &mut Workload) -> Result<Transaction> {
    let (collection, _) = load.stored(doc! {})?;
    let mut transaction = mixed_writes(load)?;
    let documents = (0..17).map(|_| doc! { "_id": load.next_serial(), "bulk": "x".repeat(1 << 20) });
    transaction.insert(&collection, documents)?;
    Ok(transaction)
}

fn creating(load: &mut Workload) -> Result<()> {
    let mut transaction = mixed_writes(load)?;
    transaction.insert(&load.replica_set.collection(DATABASE, &load.unused_name()), load.new_documents())?;
    transaction.commit()
}

/// Another write comes between the two phases, and so before the transaction's events.
fn prepared(mut transaction: Transaction, load: &mut Workload) -> Result<()> {
    transaction.prepare()?;
    load.stored(doc! {})?;
    transaction.commit()
}

fn prepared_and_aborted(load: &mut Workload) -> Result<()> {
    let mut transaction = mixed_writes(load)?;
    transaction.prepare()?;
    transaction.abort()
}
