//! A MongoDB client for a replica set or a cluster, with shorthands for commands.

use anyhow::{Context, Result, ensure};
use bson::{Document, Timestamp, doc};
use mongodb::error::{Error, ErrorKind};
use mongodb::{Client, Collection};

use crate::{Wait, wait_for};

/// Refusals that say only that other tests keep the servers busy.
const BUSY: [&str; 3] = [
    // A shard takes part in one chunk migration at a time.
    "ConflictingOperationInProgress",
    // A cluster reshards or moves one collection at a time.
    "ReshardCollectionInProgress",
    // A migration gives up within milliseconds if it gets no storage engine ticket, and on a small machine a server
    // has only a few of those.
    "LockTimeout",
];

pub struct MongoClient {
    /// Waits for a majority on each write.
    pub client: Client,
}

impl MongoClient {
    /// `uri` must have a `?` already.
    pub fn at(uri: &str) -> Result<Self> {
        Ok(Self { client: Client::with_uri_str(format!("{uri}&w=majority")).wait()? })
    }

    pub fn admin(&self, command: Document) -> Result<Document> {
        self.command("admin", command)
    }

    /// It is sent again for as long as the servers are too busy for it.
    pub fn command(&self, database: &str, command: Document) -> Result<Document> {
        let (database, mut refusal) = (self.client.database(database), None);
        let waited =
            wait_for("the servers to be free", || match database.run_command(command.clone()).wait() {
                Err(error) if is_busy(&error) => {
                    refusal = Some(error);
                    Ok(None)
                }
                outcome => Ok(Some(outcome)),
            });
        Ok(waited.with_context(|| format!("their last answer was {refusal:?}"))??)
    }

    pub fn collection(&self, database: &str, name: &str) -> Collection<Document> {
        self.client.database(database).collection(name)
    }

    /// Inserts without retryable writes. A chunk migration would transfer their history, at one slow write for each
    /// document.
    pub fn load(
        &self,
        to: &Collection<Document>,
        documents: impl IntoIterator<Item = Document>,
    ) -> Result<()> {
        let insert = doc! {
            "insert": to.name(),
            "documents": Vec::from_iter(documents),
            "writeConcern": { "w": "majority" },
        };
        let reply = self.command(&to.namespace().db, insert)?;
        ensure!(!reply.contains_key("writeErrors"), "writes failed: {reply}");
        Ok(())
    }

    /// The server's major and minor version.
    pub fn series(&self) -> Result<(i32, i32)> {
        let info = self.admin(doc! { "buildInfo": 1 })?;
        let parts: Vec<_> = info.get_array("versionArray")?.iter().filter_map(bson::Bson::as_i32).collect();
        Ok((parts[0], parts[1]))
    }

    /// A cluster time after every write so far, and before every later one.
    pub fn mark(&self) -> Result<Timestamp> {
        if self.series()? < (6, 0) && self.admin(doc! { "hello": 1 })?.contains_key("msg") {
            // This `mongos` has no `appendOplogNote`, but any write moves the cluster's time.
            let write = doc! { "insert": "marks", "documents": [{}], "writeConcern": { "w": "majority" } };
            return self
                .command("config", write)?
                .get_timestamp("operationTime")
                .context("the reply has no time");
        }
        self.note("majority".into())
    }

    pub(super) fn note(&self, acknowledgers: bson::Bson) -> Result<Timestamp> {
        let note =
            doc! { "appendOplogNote": 1, "data": { "mark": 1 }, "writeConcern": { "w": acknowledgers } };
        self.admin(note)?.get_timestamp("operationTime").context("the reply has no time")
    }
}

fn is_busy(error: &Error) -> bool {
    matches!(&*error.kind, ErrorKind::Command(reply) if BUSY.contains(&reply.code_name.as_str()))
}
