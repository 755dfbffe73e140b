//! Finds out what a client's `applyOps` command did: which collection a UUID stood for, and which document an update
//! left behind. Before MongoDB 7.0 the oplog records neither.

use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use mongodb::Client;

use super::catalog::DatabaseListing;
use super::collection_uuid::{UuidLookup, look_up_uuid, to_bson};
use super::error::{
    INVALID_PIPELINE_OPERATOR, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE, UNAUTHORIZED, may_not_read,
    member_behind, refused,
};
use super::oplog_reads::SCAN_LIMIT;
use super::reply::first_batch;
use super::server::{Server, max_time_ms};
use crate::code::Code;
use crate::event::{Filter, Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::{DocumentBuf, Value};

const REPLY_LIMIT: Duration = Duration::from_secs(60);

/// The full name that the collection with this UUID had at `time`. `claimed` is the name that the client gave.
pub async fn name_at(
    member: &Server,
    uuid: Value<'_>,
    claimed: Namespace<'_>,
    filter: &Filter,
    time: Timestamp,
) -> Result<String> {
    ensure_reached(member, time).await?;
    let (uuid, database) = (to_bson(member, uuid)?, claimed.database().full_name());
    let current = match look_up_uuid(member, &database, &uuid).await? {
        UuidLookup::Named(name) if name == claimed.full_name() => return Ok(name),
        UuidLookup::Named(name) => Some(name),
        lookup => match name_in_any_database(member, &uuid).await? {
            None if lookup == UuidLookup::Denied && filter.watches(claimed) => {
                return Err(may_not_list(member, claimed, time));
            }
            // An account need not see the databases that it does not watch.
            None if lookup == UuidLookup::Denied => return Ok(claimed.full_name()),
            name => name,
        },
    };
    // The oplog is read after the listings, so it contains every rename that the listings reflect.
    let former = name_before_next_change(member, &uuid, time).await?;
    former.or(current).ok_or_else(|| may_not_list(member, claimed, time))
}

/// The document as of `time`, or if the server no longer keeps that version, as it is now. `None` if it is gone.
pub async fn document_at(
    member: &Server,
    uuid: Value<'_>,
    namespace: Namespace<'_>,
    id: Value<'_>,
    time: Timestamp,
) -> Result<Option<DocumentBuf>> {
    let exact = doc! { "level": "snapshot", "atClusterTime": time };
    if let Some(document) = find_by_id(member, namespace, id, exact).await? {
        return Ok(Some(document));
    }
    ensure_reached(member, time).await?;
    let (uuid, database) = (to_bson(member, uuid)?, namespace.database().full_name());
    let lookup = look_up_uuid(member, &database, &uuid).await?;
    let name = match &lookup {
        UuidLookup::Named(name) => Namespace::parse(name.as_bytes()),
        UuidLookup::Absent => return Ok(None),
        UuidLookup::Denied => return Err(may_not_list(member, namespace, time)),
    };
    let current = doc! { "level": "majority", "afterClusterTime": time };
    let document = find_by_id(member, name, id, current).await?;
    if look_up_uuid(member, &database, &uuid).await? != lookup {
        return Err(Failure::transient(
            Code::CollectionChanged,
            format!("{name} was renamed while it was read"),
            "try again",
        ));
    }
    Ok(document)
}

async fn ensure_reached(member: &Server, time: Timestamp) -> Result<()> {
    if member.newest_committed().await? < time {
        return Err(member_behind(member.address(), time));
    }
    Ok(())
}

async fn name_in_any_database(member: &Server, uuid: &Bson) -> Result<Option<String>> {
    let databases = member.databases_if_permitted(DatabaseListing::Authorized, REPLY_LIMIT).await?;
    let databases = databases.ok_or_else(|| {
        Failure::denied(
            Code::MongodbUnauthorized,
            format!("MongoDB at {} does not let this account list its databases", member.address()),
            "grant it `listDatabases`; nothing is lost",
        )
    })?;
    for database in databases {
        if let UuidLookup::Named(name) = look_up_uuid(member, &database, uuid).await? {
            return Ok(Some(name));
        }
    }
    Ok(None)
}

/// The name that the collection loses in its first rename or drop after `time`.
async fn name_before_next_change(member: &Server, uuid: &Bson, time: Timestamp) -> Result<Option<String>> {
    let changes = [
        doc! { "ui": uuid, "o.renameCollection": { "$exists": true } },
        doc! { "ui": uuid, "o.drop": { "$exists": true } },
        doc! { "o.dropTarget": uuid },
    ];
    let find = doc! { "filter": { "ts": { "$gt": time }, "op": "c", "$or": changes.to_vec() } };
    let Some(entry) = member.find_entry(SCAN_LIMIT, find).await? else { return Ok(None) };
    let name = Document::try_from(entry).and_then(|entry| {
        let (command, database) = (entry.get_document("o")?, entry.get_str("ns")?.trim_end_matches("$cmd"));
        Ok(match command.get_str("drop") {
            Ok(collection) => format!("{database}{collection}"),
            Err(_) if entry.get("ui") == Some(uuid) => command.get_str("renameCollection")?.to_owned(),
            Err(_) => command.get_str("to")?.to_owned(),
        })
    });
    name.map(Some).map_err(|error| member.unexpected_reply(error))
}

/// `None` also if the collection cannot be read as of the time in `concern`, or if a view has taken its name.
async fn find_by_id(
    member: &Server,
    namespace: Namespace<'_>,
    id: Value<'_>,
    concern: Document,
) -> Result<Option<DocumentBuf>> {
    let unexpected = |error| member.unexpected_reply(error);
    let filter = DocumentBuf::of("_id", DocumentBuf::of("$eq", id).view());
    let mut find = rawdoc! {
        "find": String::from_utf8_lossy(namespace.coll.unwrap_or_default()).as_ref(),
        "filter": RawDocumentBuf::from_bytes(filter.view().bytes().to_vec()).map_err(unexpected)?,
        "limit": 1,
        "singleBatch": true,
        "readConcern": RawDocumentBuf::try_from(&concern).map_err(unexpected)?,
        "maxTimeMS": max_time_ms(REPLY_LIMIT),
    };
    find.append(member.view_guard(), true);
    let database = namespace.database().full_name();
    let read = async move |client: Client| {
        let refusals = [UNAUTHORIZED, INVALID_PIPELINE_OPERATOR, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE];
        refused(client.database(&database).run_raw_command(find).as_raw().await, &refusals)
    };
    match member.call(REPLY_LIMIT, read).await? {
        Ok(reply) => {
            let first = first_batch(reply.as_bytes()).next().transpose();
            Ok(first.map_err(|error| member.unexpected_reply(error))?.map(DocumentBuf::from))
        }
        Err(UNAUTHORIZED) => Err(may_not_read(member.address(), namespace)),
        Err(_) => Ok(None),
    }
}

fn may_not_list(member: &Server, claimed: Namespace<'_>, time: Timestamp) -> Failure {
    Failure::denied(
        Code::MongodbUnauthorized,
        format!(
            "the applyOps command at {time} names {claimed} but goes by a UUID, and MongoDB at {} does not let \
             this account list the collection that has it",
            member.address()
        ),
        "grant it `listCollections` and `find` on the databases that applyOps writes to, as the role `read` does; \
         nothing is lost",
    ).with_ns(claimed.full_name())
}
