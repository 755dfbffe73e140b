//! Redacts an event's fields, and then renames them, just before it is written.

use tracing::warn;

use super::enriched::EnrichedEvent;
use crate::code::Code;
use crate::event::{DocumentKey, Event};
use crate::failure::{Failure, Result};
use crate::format::key::{self, RecordKey};
use crate::oplog::{DecodeError, not_understood};
use crate::route::{Plan, Redacted, Renamed};

/// Gives `write` the event as consumers are to see it.
pub fn with_published_fields<T>(
    enriched: &EnrichedEvent<'_>,
    key: RecordKey,
    write: impl FnOnce(&EnrichedEvent<'_>) -> Result<T>,
) -> Result<T> {
    let EnrichedEvent { event: stored, route, images, current, .. } = *enriched;
    let Plan { redaction, renaming, .. } = &route.plan;
    check_key(&route.plan, key, stored)?;

    let redacted = redaction.as_ref().map(|it| Redacted::new(it, stored, images, current));
    let redacted = redacted.transpose().map_err(|it| unreadable(stored, it))?;
    let event =
        redacted.as_ref().map_or(Ok(None), |it| it.event(stored)).map_err(|it| unreadable(stored, it))?;
    let (event, images) =
        (event.as_ref().unwrap_or(stored), redacted.as_ref().map_or(images, Redacted::images));

    let renamed = renaming.as_ref().map(|it| Renamed::new(it, event, images));
    let renamed = renamed.transpose().map_err(|it| unreadable(stored, it))?;
    if renamed.as_ref().is_some_and(|it| it.has_clash) {
        route.rename_clash_warning.call_once(|| warn_of_clash(stored));
    }
    let renamed_event = renamed.as_ref().and_then(|it| it.event(event));
    let (event, images) =
        (renamed_event.as_ref().unwrap_or(event), renamed.as_ref().map_or(images, Renamed::images));
    write(&EnrichedEvent { event, images, current: None, ..*enriched })
}

pub fn unreadable(event: &Event<'_>, error: impl Into<DecodeError>) -> Failure {
    not_understood(event.id, event.namespace, &error.into())
}

/// Rules on `_id` are refused at start. A shard key is known only from the entries.
fn check_key(plan: &Plan, kind: RecordKey, event: &Event<'_>) -> Result<()> {
    let Some(DocumentKey::Fields(key)) = event.change.key() else { return Ok(()) };
    let renaming = plan.renaming.as_ref().filter(|_| kind == RecordKey::DocumentKey);
    let fix = if plan.redaction.as_ref().is_some_and(|it| it.touches(key).unwrap_or(true)) {
        "keep the shard key's fields, and neither drop nor hash them; nothing is lost"
    } else if renaming.is_some_and(|it| !it.document(key).is_ok_and(|renamed| renamed.view() == key)) {
        "do not rename the shard key's fields while --key document-key has them in record keys; nothing is lost"
    } else {
        return Ok(());
    };
    let cause =
        format!("a rule for {} would change its document key, which has a shard key in it", event.namespace);
    Err(Failure::fatal(Code::RuleChangesKey, cause, fix).with_ns(event.namespace.full_name()))
}

#[cold]
fn warn_of_clash(event: &Event<'_>) {
    warn!(
        code = %Code::RenameClash,
        ns = event.namespace.full_name(),
        event = %event.id,
        "{} in {} has a field with the name that a rule gives to another. Such a field is published with a _ at its end",
        key::shown(event),
        event.namespace
    );
}
