//! Finds out what a client's `applyOps` did: which collection a UUID stood for, and what an update left there.

use std::time::Duration;

use bson::{Bson, Document, RawDocumentBuf, doc, rawdoc};
use futures_util::TryStreamExt;
use mongodb::Client;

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

/// What a database's list of collections says of a UUID.
#[derive(PartialEq, Eq)]
enum Listing {
    Named(String),
    Absent,
    Denied,
}

/// The full name that the collection had at `time`. `claimed` is the one that the client gave.
pub async fn name_at(
    member: &Server,
    uuid: Value<'_>,
    claimed: Namespace<'_>,
    filter: &Filter,
    time: Timestamp,
) -> Result<String> {
    member.ensure_reached(time).await?;
    let (uuid, database) = (member.to_bson(uuid)?, claimed.database().full_name());
    let current = match member.listing(&database, &uuid).await? {
        Listing::Named(name) if name == claimed.full_name() => return Ok(name),
        Listing::Named(name) => Some(name),
        listing => match member.name_in_any_database(&uuid).await? {
            None if listing == Listing::Denied && filter.watches(claimed) => {
                return Err(may_not_list(member, claimed, time));
            }
            // An account need not see the databases that it does not watch.
            None if listing == Listing::Denied => return Ok(claimed.full_name()),
            name => name,
        },
    };
    // The oplog is read after the lists, so it has every rename that they show.
    let former = member.name_before_next_change(&uuid, time).await?;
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
    if let Some(document) = member.find_by_id(namespace, id, exact).await? {
        return Ok(Some(document));
    }
    member.ensure_reached(time).await?;
    let (uuid, database) = (member.to_bson(uuid)?, namespace.database().full_name());
    let listing = member.listing(&database, &uuid).await?;
    let name = match &listing {
        Listing::Named(name) => Namespace::parse(name.as_bytes()),
        Listing::Absent => return Ok(None),
        Listing::Denied => return Err(may_not_list(member, namespace, time)),
    };
    let current = doc! { "level": "majority", "afterClusterTime": time };
    let document = member.find_by_id(name, id, current).await?;
    if member.listing(&database, &uuid).await? != listing {
        return Err(Failure::transient(
            Code::CollectionChanged,
            format!("{name} was renamed while it was read"),
            "try again",
        ));
    }
    Ok(document)
}

impl Server {
    async fn ensure_reached(&self, time: Timestamp) -> Result<()> {
        if self.newest_committed().await? < time {
            return Err(member_behind(self.address(), time));
        }
        Ok(())
    }

    fn to_bson(&self, uuid: Value<'_>) -> Result<Bson> {
        let holder = Document::from_reader(DocumentBuf::of("ui", uuid).view().bytes());
        Ok(holder.map_err(|error| self.unexpected_reply(error))?.remove("ui").unwrap_or_default())
    }

    async fn listing(&self, database: &str, uuid: &Bson) -> Result<Listing> {
        let (name, filter) = (database.to_owned(), doc! { "info.uuid": uuid });
        let list = async move |client: Client| {
            let first =
                async { client.database(&name).list_collections().filter(filter).await?.try_next().await };
            refused(first.await, &[UNAUTHORIZED])
        };
        Ok(match self.call(REPLY_LIMIT, list).await? {
            Ok(Some(collection)) => Listing::Named(format!("{database}.{}", collection.name)),
            Ok(None) => Listing::Absent,
            Err(_) => Listing::Denied,
        })
    }

    async fn name_in_any_database(&self, uuid: &Bson) -> Result<Option<String>> {
        let list = async |client: Client| client.list_database_names().authorized_databases(true).await;
        for database in self.call(REPLY_LIMIT, list).await? {
            if let Listing::Named(name) = self.listing(&database, uuid).await? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// The name that the collection loses in its first rename or drop after `time`.
    async fn name_before_next_change(&self, uuid: &Bson, time: Timestamp) -> Result<Option<String>> {
        let changes = [
            doc! { "ui": uuid, "o.renameCollection": { "$exists": true } },
            doc! { "ui": uuid, "o.drop": { "$exists": true } },
            doc! { "o.dropTarget": uuid },
        ];
        let find = doc! { "filter": { "ts": { "$gt": time }, "op": "c", "$or": changes.to_vec() } };
        let Some(entry) = self.find_entry(SCAN_LIMIT, find).await? else { return Ok(None) };
        let name = Document::try_from(entry).and_then(|entry| {
            let (command, database) =
                (entry.get_document("o")?, entry.get_str("ns")?.trim_end_matches("$cmd"));
            Ok(match command.get_str("drop") {
                Ok(collection) => format!("{database}{collection}"),
                Err(_) if entry.get("ui") == Some(uuid) => command.get_str("renameCollection")?.to_owned(),
                Err(_) => command.get_str("to")?.to_owned(),
            })
        });
        name.map(Some).map_err(|error| self.unexpected_reply(error))
    }

    /// `None` also if the collection cannot be read as of the time in `concern`, or if a view has taken its name.
    async fn find_by_id(
        &self,
        namespace: Namespace<'_>,
        id: Value<'_>,
        concern: Document,
    ) -> Result<Option<DocumentBuf>> {
        let unexpected = |error| self.unexpected_reply(error);
        let filter = DocumentBuf::of("_id", DocumentBuf::of("$eq", id).view());
        let mut find = rawdoc! {
            "find": String::from_utf8_lossy(namespace.coll.unwrap_or_default()).as_ref(),
            "filter": RawDocumentBuf::from_bytes(filter.view().bytes().to_vec()).map_err(unexpected)?,
            "limit": 1,
            "singleBatch": true,
            "readConcern": RawDocumentBuf::try_from(&concern).map_err(unexpected)?,
            "maxTimeMS": max_time_ms(REPLY_LIMIT),
        };
        find.append(self.view_guard(), true);
        let database = namespace.database().full_name();
        let read = async move |client: Client| {
            let refusals = [UNAUTHORIZED, INVALID_PIPELINE_OPERATOR, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE];
            refused(client.database(&database).run_raw_command(find).as_raw().await, &refusals)
        };
        match self.call(REPLY_LIMIT, read).await? {
            Ok(reply) => {
                let first = first_batch(reply.as_bytes()).next().transpose();
                Ok(first.map_err(|error| self.unexpected_reply(error))?.map(DocumentBuf::from))
            }
            Err(UNAUTHORIZED) => Err(may_not_read(self.address(), namespace)),
            Err(_) => Ok(None),
        }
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
