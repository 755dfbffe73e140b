use std::rc::Rc;
use std::time::Duration;

use bson::{RawDocumentBuf, doc, rawdoc};
use mongodb::action::Action;

use super::error::{
    INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR, UNAUTHORIZED, may_not_read, member_behind, refused,
};
use super::member::Found;
use super::reply::first_batch;
use super::server::{Server, max_time_ms};
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::raw::{DocumentBuf, Malformed};

const REPLY_LIMIT: Duration = Duration::from_secs(60);

/// The first batch of the documents that match, once the server has majority-committed `time`. The command and the
/// reply stay raw BSON, because an `_id` need not be UTF-8.
pub async fn find_after(
    server: &Server,
    namespace: Namespace<'_>,
    filter: &DocumentBuf,
    time: Timestamp,
) -> Result<Found> {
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
    let preference = server.read_preference();
    let answer = server.call(REPLY_LIMIT, |client| async move {
        let database = client.database(&database);
        let find =
            database.run_raw_command(command).optional(preference, |it, all| it.selection_criteria(all));
        let reply = find.as_raw().await;
        let reply = match refused(reply, &[UNAUTHORIZED, INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR])? {
            Ok(reply) => reply,
            Err(code) => return Ok(Err(code)),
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
            Ok(Found { documents, has_more })
        }
        Err(INVALID_PIPELINE_OPERATOR) => Ok(Found { documents: Vec::new(), has_more: false }),
        Err(UNAUTHORIZED) => Err(may_not_read(server.address(), namespace)),
        Err(_) => Err(member_behind(server.address(), time)),
    }
}
