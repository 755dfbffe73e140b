//! What to tell the operator when the stream stops at something that it does not understand, or must not publish.

use crate::code::Code;
use crate::event::{Cut, EventId, Namespace, Pattern, Position, Timestamp};
use crate::failure::Failure;
use crate::oplog::DecodeError;

/// The event that could not be published, and why. All before it have been.
pub type Stopped = (EventId, Failure);

#[cold]
pub fn not_understood(id: EventId, namespace: Namespace<'_>, error: &DecodeError) -> Failure {
    if id.is_of_snapshot() {
        return Failure::fatal(
            Code::DocumentInvalid,
            format!("a document of {namespace} cannot be copied: {error}"),
            "mend or delete that document, or --exclude the collection; nothing is lost",
        )
        .with_ns(namespace.full_name());
    }
    stop(
        &format!("operation {} of the oplog entry at {}, on {namespace},", id.index, id.ts),
        error,
        Some(id.after()),
    )
}

/// `shard` is the number of its shard, if to pass over the entry would help.
#[cold]
pub fn unreadable_entry(ts: Timestamp, shard: Option<u32>, error: &DecodeError) -> Failure {
    stop(
        &format!("the oplog entry at {ts}"),
        error,
        shard.map(|shard| Cut { shard, position: Position::After { ts } }),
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

/// `rule` hides fields under the old name.
#[cold]
pub fn rename_escapes_rule([from, to]: [Namespace<'_>; 2], at: Timestamp, rule: &Pattern) -> Failure {
    Failure::usage(
        Code::RenameEscapesRule,
        format!(
            "{from} was renamed to {to} at {at}, and would be copied under that name with the fields that the rule \
             for {:?} hides",
            rule.as_str()
        ),
        format!(
            "give {to} a [[rule]] that hides them, or --exclude it, or publish it as it is by adding a [[rule]] with \
             nothing but collection = {to}; all that came before the rename is delivered"
        ),
    ).with_ns(from.full_name())
}

fn stop(what: &str, error: &DecodeError, beyond: Option<Cut>) -> Failure {
    let ways_past = beyond.map(|beyond| {
        let beyond = beyond.argument();
        format!(", or --exclude that collection, or pass over it with `optail checkpoint set {beyond}` (in a replay, --from)")
    });
    Failure::fatal(
        Code::OplogEntryInvalid,
        format!("{what} is not understood: {error}"),
        format!("use a newer optail{}; all that came before it is delivered", ways_past.unwrap_or_default()),
    )
}
