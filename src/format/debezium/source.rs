//! What an envelope says of its event, in either encoding.

use crate::event::{Change, Event};
use crate::raw::Document;

pub const VERSION: &str = concat!("optail-", env!("CARGO_PKG_VERSION"));

/// The fields of `source` that differ from one event to the next.
pub struct SourceFields<'a> {
    /// One time, in milliseconds, microseconds and nanoseconds.
    pub times: [i64; 3],
    pub is_snapshot: bool,
    pub ord: u32,
    pub session: Option<Document<'a>>,
    pub transaction_number: Option<i64>,
    pub wall_millis: Option<i64>,
}

impl<'a> SourceFields<'a> {
    #[inline]
    pub fn of(Event { id, commit, change, .. }: &Event<'a>) -> Self {
        let millis = commit.millis();
        Self {
            times: [1, 1000, 1_000_000].map(|factor| millis.saturating_mul(factor)),
            is_snapshot: id.is_of_snapshot() && !matches!(change, Change::Delete { .. } | Change::Drop),
            ord: commit.ts.increment,
            session: commit.transaction.map(|transaction| transaction.session),
            transaction_number: commit.transaction.map(|transaction| transaction.number),
            wall_millis: commit.wall_millis.filter(|_| !id.is_of_snapshot()),
        }
    }
}

/// Debezium's MongoDB connector has a record only for a change to a document. For stdout, which cannot be swept, a drop
/// or a rename takes the `op` that its other connectors give a truncate, and a marker that of a message.
#[inline]
pub fn op_of(event: &Event<'_>) -> u8 {
    match event.change {
        Change::Insert { .. } if event.id.is_of_snapshot() => b'r',
        Change::Insert { .. } => b'c',
        Change::Delete { .. } => b'd',
        Change::Drop | Change::Rename { .. } => b't',
        Change::SnapshotBegin | Change::SnapshotEnd => b'm',
        _ => b'u',
    }
}

#[inline]
pub fn marker_of(event: &Event<'_>) -> Option<&'static str> {
    matches!(event.change, Change::SnapshotBegin | Change::SnapshotEnd).then(|| event.change.operation())
}
