//! What to tell the operator when the stream stops at something that it does not understand.

use crate::event::{EventId, Namespace, Position, Timestamp};
use crate::failure::Failure;
use crate::oplog::DecodeError;

#[cold]
pub fn not_understood(id: EventId, namespace: Namespace<'_>, error: &DecodeError) -> Failure {
    if id.is_of_snapshot() {
        return Failure::lasting(
            format!("a document of {namespace} cannot be copied: {error}"),
            "mend or delete that document, or --exclude the collection; nothing is lost",
        );
    }
    stop(
        &format!("operation {} of the oplog entry at {}, on {namespace},", id.index, id.ts),
        error,
        id.after(),
    )
}

#[cold]
pub fn unreadable_entry(ts: Timestamp, error: &DecodeError) -> Failure {
    stop(&format!("the oplog entry at {ts}"), error, Position::After { ts })
}

/// For an entry whose time cannot be read.
#[cold]
pub fn unreadable_next(position: Position, error: &DecodeError) -> Failure {
    Failure::lasting(
        format!("the oplog entry that comes next, {position}, is not understood: {error}"),
        "check that the server is MongoDB itself, and a version that this optail supports",
    )
}

fn stop(what: &str, error: &DecodeError, beyond: Position) -> Failure {
    Failure::lasting(
        format!("{what} is not understood: {error}"),
        format!(
            "use a newer optail, or --exclude that collection, or pass over it with `optail checkpoint set {}` (in a \
             replay, --from); all that came before it is delivered",
            beyond.argument()
        ),
    )
}
