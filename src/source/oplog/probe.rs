//! Tries the oplog on as little data as will do: for `optail check`, and to choose a source.

use bson::doc;

use super::cursor::{Cursor, CursorError};
use super::query::OplogQuery;
use super::read_ahead::Limits;
use crate::config::Settings;
use crate::event::{Position, Timestamp};
use crate::failure::Result;
use crate::mongo::{Deployment, Server};
use crate::oplog::Decoder;
use crate::order::BatchBudget;
use crate::state::SetIdentity;

/// Opens a cursor at `start`, and has it prove that no history is missing.
pub async fn try_cursor(
    server: &Server,
    set: &SetIdentity,
    decoder: &Decoder,
    start: Position,
) -> Result<(), CursorError> {
    // An end at the start lets every entry through, so that the server does not scan a backlog for a match.
    let query = OplogQuery::new(decoder, Some(start.ts()), &[]);
    let (smallest, limit) = (BatchBudget::among(usize::MAX), server.timeout());
    let limits = Limits { wait: limit, committed: Timestamp::ZERO };
    Cursor::open(server.clone(), set, query.into(), start, smallest, limit)
        .await?
        .next(limits)
        .await
        .map(drop)
}

/// Fails unless the account may read all that the oplog source needs, in every shard.
pub async fn try_oplogs(deployment: &Deployment, settings: &Settings) -> Result<()> {
    let topology = deployment.topology().await?;
    let tries = topology.ask_each(async |shard| {
        let member = shard.replica_set.primary_preferred().await?;
        // A service may let an account read the oplog, and yet refuse the options that the cursor needs.
        let like_the_cursor =
            doc! { "projection": { "ts": 1 }, "hint": { "$natural": 1 }, "$_requestResumeToken": true };
        member.find_entry(member.timeout(), like_the_cursor).await?;
        if settings.needs_pre_images() && !shard.is_config() {
            member.try_find("config.system.preimages").await?;
        }
        Ok(())
    });
    tries.await.map(drop)
}
