//! What to tell the operator when the stream stops at something that it does not understand.

use crate::code::Code;
use crate::event::{EventId, GlobalPosition, Namespace, Position, ShardId, Timestamp};
use crate::failure::{Failure, Severity};
use crate::oplog::DecodeError;

#[cold]
pub fn not_understood(id: EventId, namespace: Namespace<'_>, error: &DecodeError) -> Failure {
    if id.is_of_snapshot() {
        return Failure::fatal(
            Code::DocumentInvalid,
            format!("a document of {namespace} cannot be published by its snapshot: {error}"),
            "fix or delete that document, or --exclude the collection; nothing is lost",
        )
        .with_ns(namespace.full_name());
    }
    stop(
        &format!("operation {} of the oplog entry at {}, on {namespace},", id.index, id.ts),
        error,
        Some(id.after()),
    )
}

/// `shard` is given only if skipping the entry would let the stream go on.
#[cold]
pub fn unreadable_entry(ts: Timestamp, shard: Option<ShardId>, error: &DecodeError) -> Failure {
    stop(
        &format!("the oplog entry at {ts}"),
        error,
        shard.map(|shard| GlobalPosition { shard, position: Position::After { ts } }),
    )
}

/// For an entry whose time cannot be read.
#[cold]
pub fn unreadable_next(position: Position, error: &DecodeError) -> Failure {
    Failure::fatal(
        Code::OplogEntryInvalid,
        format!("the oplog entry that comes next, {position}, is not understood: {error}"),
        "check that the server is MongoDB itself, and a version that this optail supports",
    )
}

fn stop(what: &str, error: &DecodeError, beyond: Option<GlobalPosition>) -> Failure {
    let ways_past = beyond.map(|beyond| {
        let beyond = beyond.argument();
        format!(", or --exclude that collection, or skip it with `optail checkpoint set {beyond}` (in a replay, --from)")
    });
    Failure::new(
        Code::OplogEntryInvalid,
        if error.is_of_unknown_form() { Severity::UnknownEntry } else { Severity::Fatal },
        format!("{what} is not understood: {error}"),
        format!("use a newer optail{}; all that came before it is delivered", ways_past.unwrap_or_default()),
    )
}
