//! Tries the reads that a stream would make, on as little data as will do.
//!
//! None waits for a cluster time, because that can make an idle member log a noop.

use bson::{Bson, doc};
use mongodb::Client;

use super::cursor::{Cursor, Setback};
use super::error::{UNAUTHORIZED, may_not_read, refused};
use super::member::{Member, max_time_ms};
use super::start::freshest;
use super::{Deployment, OplogQuery, RolledBack, Shard};
use crate::checkpoint::SetIdentity;
use crate::event::{Namespace, Position};
use crate::failure::{Failure, Result};
use crate::oplog::Decoder;
use crate::order::Ration;

/// Whether a member can serve the stream from a position.
pub enum Reach {
    Whole,
    /// Its oplog begins later.
    Lacks,
    RolledBack(RolledBack),
    /// It has another history.
    Foreign(String),
    Failed(Failure),
}

impl Member {
    /// Opens the stream's own cursor, and has it prove its start.
    pub async fn try_oplog(&self, set: &SetIdentity, decoder: &Decoder, start: Position) -> Reach {
        // An end at the start lets every entry through, so that the server does not scan a backlog for a match.
        let query = OplogQuery::new(decoder, Some(start.ts()), &[]);
        let (smallest, limit) = (Ration::among(usize::MAX), self.patience());
        let read = async {
            Cursor::open(self.clone(), set, &query, start, smallest, limit).await?.next(limit).await
        };
        match read.await {
            Ok(_) => Reach::Whole,
            Err(Setback::Lacks { .. }) => Reach::Lacks,
            Err(Setback::Foreign(reason)) => Reach::Foreign(format!("{} {reason}", self.address())),
            Err(Setback::RolledBack(rolled_back)) => Reach::RolledBack(rolled_back),
            Err(Setback::Failed(failure)) => Reach::Failed(failure),
        }
    }

    /// The collection need not exist.
    pub async fn try_find(&self, name: &str) -> Result<()> {
        let (database, collection) = name.split_once('.').unwrap_or_default();
        let database = database.to_owned();
        let command = doc! {
            "find": collection, "filter": { "_id": Bson::MinKey }, "limit": 1, "singleBatch": true,
            "maxTimeMS": max_time_ms(self.patience()),
        };
        let find = async move |client: Client| {
            refused(client.database(&database).run_command(command).as_raw().await, &[UNAUTHORIZED])
        };
        let reply = self.call(self.patience(), find).await?;
        reply.map(drop).map_err(|_| may_not_read(self.address(), Namespace::parse(name.as_bytes())))
    }
}

impl Shard {
    pub async fn try_find(&self, name: &str) -> Result<()> {
        let find = async { freshest(&self.roster).await?.member.try_find(name).await };
        find.await.map_err(|failure| self.explain(failure))
    }
}

impl Deployment {
    /// Where collections are listed and documents are read: the `mongos`, or else the primary if there is one.
    pub async fn entrance(&self) -> Result<Member> {
        match self.router() {
            Some(router) => Ok(router.unsynchronised().clone()),
            None => Ok(freshest(&self.anchor().roster).await?.member),
        }
    }
}
