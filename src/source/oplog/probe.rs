//! For `optail check`: tries the stream's own cursor, on as little data as will do.

use super::cursor::{Cursor, CursorError};
use super::query::OplogQuery;
use crate::event::Position;
use crate::mongo::Server;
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
    Cursor::open(server.clone(), set, &query, start, smallest, limit).await?.next(limit).await.map(drop)
}
