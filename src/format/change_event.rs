//! MongoDB's own change event.

use super::Json;
use super::debezium::write_place;
use crate::event::{
    Change, CollectionKind, DocumentKey, Event, Images, Namespace, Segment, TransactionPlace,
    UpdateDescription,
};
use crate::raw::{Document, DocumentBuf, Malformed};

const DOCUMENT_KEY: &str = r#","documentKey":"#;

pub fn write(
    json: &mut Json<'_>,
    event: &Event<'_>,
    images: Images<'_>,
    place: Option<&TransactionPlace>,
) -> Result<(), Malformed> {
    json.raw(r#"{"_id":""#);
    json.raw(&*event.id.text());
    json.raw(r#"","operationType":""#);
    json.raw(event.change.operation());
    json.raw(r#"","clusterTime":"#);
    json.timestamp(event.commit.ts);
    if let Some(millis) = event.commit.wall_millis {
        json.raw(r#","wallTime":"#);
        json.date(millis);
    }
    json.raw(r#","ns":"#);
    namespace(json, event.namespace);
    if let Some(key) = event.change.key() {
        json.raw(DOCUMENT_KEY);
        document_key(json, key)?;
    }
    if let Some(after) = event.change.document().or(images.after) {
        write_field(json, r#","fullDocument":"#, after)?;
    }
    if let Some(before) = images.before {
        write_field(json, r#","fullDocumentBeforeChange":"#, before)?;
    }
    change(json, &event.change)?;
    if let Some(transaction) = event.commit.transaction {
        write_field(json, r#","lsid":"#, transaction.session)?;
        json.raw(r#","txnNumber":"#);
        json.int64(transaction.number);
        if let Some(place) = place {
            json.raw(r#","transaction":"#);
            write_place(json, place);
        }
    }
    // Consumers upsert a snapshot event, so the delete of a sweep must not look like one.
    let is_snapshot =
        event.id.is_of_snapshot() && !matches!(event.change, Change::Delete { .. } | Change::Drop);
    json.raw(if is_snapshot { r#","snapshot":true}"# } else { "}" });
    Ok(())
}

/// The text of the `documentKey` in an event that [`write`] has written. The fields before it hold no text of a user but
/// names, in which a quote is escaped, so the first match is the field itself.
pub fn document_key_in(event: &[u8]) -> Option<&[u8]> {
    let start = event.windows(DOCUMENT_KEY.len()).position(|it| it == DOCUMENT_KEY.as_bytes())?;
    let rest = &event[start + DOCUMENT_KEY.len()..];
    let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<serde::de::IgnoredAny>();
    values.next()?.ok().map(|_| &rest[..values.byte_offset()])
}

fn change(json: &mut Json<'_>, change: &Change<'_>) -> Result<(), Malformed> {
    let describe = |json: &mut Json<'_>, description: &DocumentBuf| {
        write_field(json, r#","operationDescription":"#, description.view())
    };
    match change {
        Change::Update { description, .. } => update_description(json, description),
        Change::Insert { .. }
        | Change::Replace { .. }
        | Change::Delete { .. }
        | Change::Drop
        | Change::DropDatabase
        | Change::SnapshotBegin
        | Change::SnapshotEnd => Ok(()),
        Change::Rename { to, description } => {
            json.raw(r#","to":"#);
            namespace(json, *to);
            description.iter().try_for_each(|description| describe(json, description))
        }
        Change::Create { kind, description } => {
            json.raw(match kind {
                CollectionKind::Collection => r#","nsType":"collection""#,
                CollectionKind::View => r#","nsType":"view""#,
                CollectionKind::TimeSeries => r#","nsType":"timeseries""#,
            });
            describe(json, description)
        }
        Change::CreateIndexes { description }
        | Change::DropIndexes { description }
        | Change::Sharding { description, .. } => describe(json, description),
        Change::Modify { description, state_before } => {
            describe(json, description)?;
            state_before
                .iter()
                .try_for_each(|state| write_field(json, r#","stateBeforeChange":"#, state.view()))
        }
    }
}

#[inline]
fn write_field(json: &mut Json<'_>, prefix: &str, document: Document<'_>) -> Result<(), Malformed> {
    json.raw(prefix);
    json.document(document)
}

fn namespace(json: &mut Json<'_>, namespace: Namespace<'_>) {
    json.raw(r#"{"db":"#);
    json.text(namespace.db);
    if let Some(coll) = namespace.coll {
        json.raw(r#","coll":"#);
        json.text(coll);
    }
    json.raw("}");
}

pub(super) fn document_key(json: &mut Json<'_>, key: DocumentKey<'_>) -> Result<(), Malformed> {
    match key {
        DocumentKey::Fields(fields) => json.document(fields),
        DocumentKey::Id(id) => json.list(b"{}", [id].into_iter(), |json, id| json.field(b"_id", id)),
    }
}

fn update_description(json: &mut Json<'_>, update: &UpdateDescription<'_>) -> Result<(), Malformed> {
    json.raw(r#","updateDescription":{"updatedFields":"#);
    json.list(b"{}", update.updated(), |json, (path, value)| json.field(path, value))?;
    json.raw(r#","removedFields":"#);
    json.list(b"[]", update.removed(), |json, path| {
        json.text(path);
        Ok(())
    })?;
    if let Some(arrays) = update.truncated() {
        json.raw(r#","truncatedArrays":"#);
        json.list(b"[]", arrays, |json, (path, length)| {
            json.raw(r#"{"field":"#);
            json.text(path);
            json.raw(r#","newSize":"#);
            json.int32(length);
            json.raw("}");
            Ok(())
        })?;
    }
    if update.ambiguous().len() > 0 {
        json.raw(r#","disambiguatedPaths":"#);
        json.list(b"{}", update.ambiguous(), |json, (path, segments)| {
            json.text(path);
            json.raw(":");
            json.list(b"[]", segments.iter(), |json, segment| {
                match *segment {
                    Segment::Name(name) => json.text(name),
                    Segment::Index(index) => json.int32(index),
                }
                Ok(())
            })
        })?;
    }
    json.raw("}");
    Ok(())
}
