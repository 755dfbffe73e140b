use std::rc::Rc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bson::{RawBson, RawDocumentBuf, cstr, doc, rawdoc};
use mongodb::action::Action;
use mongodb::error::{Error, ErrorKind};

use super::collection_uuid::{UuidLookup, look_up_uuid, to_bson};
use super::error::{
    INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR, UNAUTHORIZED, may_not_read, member_behind, refused,
};
use super::member::{Found, Query, UuidMismatch};
use super::reply::first_batch;
use super::server::{Server, max_time_ms};
use crate::failure::Result;
use crate::raw::Malformed;

const COLLECTION_UUID_MISMATCH: i32 = 361;
const UNKNOWN_FIELD: i32 = 40415;

const REPLY_LIMIT: Duration = Duration::from_secs(60);

/// The first batch of the documents that match, once the server has majority-committed the query's time.
pub async fn find_after(server: &Server, query: Query<'_>) -> Result<Found> {
    if server.takes_collection_uuid.load(Ordering::Relaxed) {
        match find(server, query).await? {
            Ok(found) => return Ok(found),
            Err(NoCollectionUuid) => server.takes_collection_uuid.store(false, Ordering::Relaxed),
        }
    }
    let found = find(server, Query { uuid: None, ..query }).await?.unwrap_or_default();
    let Some(uuid) = query.uuid else { return Ok(found) };
    // A collection that has the name after the read, as it did before it, had it during the read.
    Ok(match look_up_uuid(server, &query.namespace.database().full_name(), &to_bson(server, uuid)?).await? {
        UuidLookup::Named(name) if name != query.namespace.full_name() => UuidMismatch::Renamed(name).into(),
        UuidLookup::Absent => UuidMismatch::Unknown.into(),
        UuidLookup::Named(_) | UuidLookup::Denied => found,
    })
}

/// Before MongoDB 6.0, `find` has no option `collectionUUID`.
struct NoCollectionUuid;

enum Refusal {
    Code(i32),
    /// With the name that the collection now has in its database, if any.
    OtherUuid(Option<String>),
    NoCollectionUuid,
}

/// The command and the reply stay raw BSON, because an `_id` need not be UTF-8.
async fn find(server: &Server, query: Query<'_>) -> Result<Result<Found, NoCollectionUuid>> {
    let Query { namespace, uuid, filter, time } = query;
    let database = String::from_utf8_lossy(namespace.db).into_owned();
    let collection = String::from_utf8_lossy(namespace.coll.unwrap_or_default()).into_owned();
    let filter = RawDocumentBuf::from_bytes(filter.view().bytes().to_vec());
    let mut command = rawdoc! {
        "find": collection.as_str(),
        "filter": filter.map_err(|error| server.unexpected_reply(error))?,
        "batchSize": i32::MAX,
        "readConcern": { "level": "majority", "afterClusterTime": bson::Timestamp::from(time) },
        "maxTimeMS": max_time_ms(REPLY_LIMIT),
    };
    command.append(server.view_guard(), true);
    if let Some(uuid) = uuid {
        let uuid =
            RawBson::try_from(to_bson(server, uuid)?).map_err(|error| server.unexpected_reply(error))?;
        command.append(cstr!("collectionUUID"), uuid);
    }
    let preference = server.read_preference();
    let answer = server.call(REPLY_LIMIT, |client| async move {
        let database = client.database(&database);
        let find =
            database.run_raw_command(command).optional(preference, |it, all| it.selection_criteria(all));
        let reply = find.as_raw().await;
        if let Some(refusal) = reply.as_ref().err().and_then(refusal_of_uuid) {
            return Ok(Err(refusal));
        }
        let reply = match refused(reply, &[UNAUTHORIZED, INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR])? {
            Ok(reply) => reply,
            Err(code) => return Ok(Err(Refusal::Code(code))),
        };
        let cursor = reply.get_document("cursor").and_then(|cursor| cursor.get_i64("id")).unwrap_or(0);
        if cursor != 0 {
            database.run_command(doc! { "killCursors": collection, "cursors": [cursor] }).await?;
        }
        Ok(Ok((reply, cursor != 0)))
    });
    match answer.await? {
        Ok((reply, has_more)) => {
            let documents = first_batch(reply.as_bytes()).map(|document| Ok(Rc::new(document?.into())));
            let documents = documents
                .collect::<Result<_, Malformed>>()
                .map_err(|error| server.unexpected_reply(error))?;
            Ok(Ok(Found { documents, has_more, mismatch: None }))
        }
        Err(Refusal::NoCollectionUuid) => Ok(Err(NoCollectionUuid)),
        Err(Refusal::OtherUuid(name)) => {
            let renamed =
                |name| UuidMismatch::Renamed(format!("{}.{name}", namespace.database().full_name()));
            Ok(Ok(name.map_or(UuidMismatch::Unknown, renamed).into()))
        }
        Err(Refusal::Code(INVALID_PIPELINE_OPERATOR)) => Ok(Ok(Found::default())),
        Err(Refusal::Code(UNAUTHORIZED)) => Err(may_not_read(server.address(), namespace)),
        Err(Refusal::Code(_)) => Err(member_behind(server.address(), time)),
    }
}

fn refusal_of_uuid(error: &Error) -> Option<Refusal> {
    let ErrorKind::Command(reply) = &*error.kind else { return None };
    match reply.code {
        COLLECTION_UUID_MISMATCH => {
            let actual = error.server_response().and_then(|it| it.get_str("actualCollection").ok());
            Some(Refusal::OtherUuid(actual.map(str::to_owned)))
        }
        // MongoDB 6.0 knows the option, but refuses it while its feature compatibility version is 5.0.
        UNKNOWN_FIELD | INVALID_OPTIONS if reply.message.contains("collectionUUID") => {
            Some(Refusal::NoCollectionUuid)
        }
        _ => None,
    }
}
