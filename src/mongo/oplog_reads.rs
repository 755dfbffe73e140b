//! Single queries of a member's oplog, as opposed to the cursor that tails it.

use std::time::Duration;

use bson::{Document, RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::Client;
use tokio::time::Instant;
use tracing::warn;

use super::server::{Server, max_time_ms};
use super::unsupported::no_oplog;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::order::Role;

/// For a scan that may have to go through the whole oplog.
pub const SCAN_LIMIT: Duration = Duration::from_secs(3600);

const FIRST_SCAN_LIMIT: Duration = Duration::from_secs(10);

/// The oldest entry of a member's oplog.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Oldest {
    pub ts: Timestamp,
    /// The entry records the initiation of the replica set, so no earlier entry has ever existed.
    pub starts_the_set: bool,
}

impl Server {
    /// The first entry that `find` gives.
    pub async fn find_entry(&self, limit: Duration, find: Document) -> Result<Option<RawDocumentBuf>> {
        let mut command =
            doc! { "find": "oplog.rs", "limit": 1, "singleBatch": true, "maxTimeMS": max_time_ms(limit) };
        command.extend(find);
        let find =
            |client: Client| async move { client.database("local").run_command(command).as_raw().await };
        let reply = self.call_for_oplog(limit, find).await?;
        let batch = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
        let first = batch.and_then(|batch| batch.get(0)).map_err(|error| self.unexpected_reply(error))?;
        Ok(first.and_then(|entry| entry.as_document()).map(ToOwned::to_owned))
    }

    /// Every committed entry that matches. A long scan cannot be told from a hung connection, so the time limit starts
    /// short and grows.
    pub async fn scan_oplog(&self, filter: Document, projection: Document) -> Result<Vec<RawDocumentBuf>> {
        let mut limit = FIRST_SCAN_LIMIT;
        loop {
            let find = doc! {
                "find": "oplog.rs", "filter": &filter, "projection": &projection,
                "readConcern": { "level": "majority" }, "maxTimeMS": max_time_ms(limit),
            };
            let scan = async |client: Client| {
                client.database("local").run_cursor_command(find).await?.with_type().try_collect().await
            };
            let began = Instant::now();
            match self.call(limit, scan).await {
                Err(failure) if began.elapsed() >= limit && limit < SCAN_LIMIT => {
                    warn!(
                        code = %Code::OplogSearchSlow,
                        server = self.address(),
                        "{}; searching its oplog again, with more time",
                        failure.cause
                    );
                    limit = SCAN_LIMIT.min(4 * limit);
                }
                outcome => return outcome,
            }
        }
    }

    /// The time of the first committed entry after `ts`.
    pub async fn entry_after(&self, ts: Timestamp) -> Result<Option<Timestamp>> {
        let find = doc! {
            "filter": { "ts": { "$gt": ts } }, "projection": { "ts": 1 }, "readConcern": { "level": "majority" },
        };
        let found = self.find_entry(self.timeout(), find).await?.map(|entry| entry.get_timestamp("ts"));
        Ok(found.transpose().map_err(|error| self.unexpected_reply(error))?.map(Timestamp::from))
    }

    pub async fn oldest(&self) -> Result<Oldest> {
        let (ts, entry) = self.end_of_oplog(1, "local").await?;
        let message = entry.get_document("o").and_then(|o| o.get_str("msg"));
        let starts_the_set =
            entry.get_str("op").is_ok_and(|op| op == "n") && message.is_ok_and(|m| m == "initiating set");
        Ok(Oldest { ts, starts_the_set })
    }

    /// The time of the newest majority-committed entry. A reverse scan at a weaker read concern can see past a write
    /// that is still under way.
    pub async fn newest_committed(&self) -> Result<Timestamp> {
        Ok(self.end_of_oplog(-1, "majority").await?.0)
    }

    async fn end_of_oplog(&self, direction: i32, level: &str) -> Result<(Timestamp, RawDocumentBuf)> {
        let find = doc! {
            "sort": { "$natural": direction },
            "projection": { "ts": 1, "op": 1, "o.msg": 1 },
            "readConcern": { "level": level },
        };
        let Some(entry) = self.find_entry(self.timeout(), find).await? else {
            self.check_has_oplog().await?;
            return Err(Failure::transient(
                Code::MemberNotReady,
                format!("MongoDB at {} has no oplog entries yet", self.address()),
                "let it finish starting",
            ));
        };
        let ts = entry.get_timestamp("ts").map_err(|error| self.unexpected_reply(error))?;
        Ok((ts.into(), entry))
    }

    /// Fails if a primary has an empty oplog. A member's oplog is empty during its initial sync, but a real primary has
    /// logged its own election.
    async fn check_has_oplog(&self) -> Result<()> {
        if self.hello().await?.0.role() == Role::Primary
            && self.find_entry(self.timeout(), doc! {}).await?.is_none()
        {
            return Err(no_oplog(self.address(), "it calls itself a primary, yet local.oplog.rs is empty"));
        }
        Ok(())
    }
}
