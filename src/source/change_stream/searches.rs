//! Questions about the history that other commands ask of the oplog where they may read it.

use bson::doc;

use super::merge::MergedEvents;
use super::request::StreamError;
use super::streams::ChangeStreams;
use crate::change_stream::ServerEvent;
use crate::event::{DocumentKey, Namespace, Timestamp};
use crate::failure::Result;
use crate::oplog::Decoder;

impl ChangeStreams {
    /// The time of the first event after `after` that the `decoder` would publish, up to `through`.
    pub(super) async fn first_event(
        &self,
        decoder: &Decoder,
        after: Timestamp,
        through: Timestamp,
    ) -> Result<Option<Timestamp>, StreamError> {
        let mut events = MergedEvents::with_small_batches(self.searching(None), after);
        while let Some(event) = events.next(through).await? {
            if !matches!(
                ServerEvent::parse(&event.bytes).and_then(|it| it.decode(decoder, self.are_expanded())),
                Ok(None)
            ) {
                return Ok(Some(event.time));
            }
        }
        Ok(None)
    }

    /// Visits the collection, key and time of each insert from `since` to `through`, as far as the history reaches back.
    pub async fn for_each_insert(
        &self,
        since: Timestamp,
        through: Timestamp,
        mut visit: impl FnMut(&[u8], DocumentKey<'_>, Timestamp) -> Result<()>,
    ) -> Result<()> {
        let since = if self.reaches_back_to(since).await? { since } else { self.earliest().await? };
        let mut inserts =
            MergedEvents::new(self.searching(Some(doc! { "operationType": "insert" })), since.previous());
        while let Some(insert) = inserts.next(through).await? {
            let event = ServerEvent::parse(&insert.bytes).map_err(|it| self.server().unexpected_reply(it))?;
            if let Some((namespace, key)) = event.namespace().ok().zip(event.key) {
                visit(namespace.full_name().as_bytes(), DocumentKey::Fields(key), insert.time)?;
            }
        }
        Ok(())
    }

    /// Whether a client has dropped the collection of this name, or renamed another over it, from `since` to `through`.
    pub(super) async fn has_dropped(
        &self,
        namespace: Namespace<'_>,
        since: Timestamp,
        through: Timestamp,
    ) -> Result<bool> {
        let Some(mut request) = self.around(namespace) else { return Ok(false) };
        let [database, name] =
            [Some(namespace.db), namespace.coll].map(|it| String::from_utf8_lossy(it.unwrap_or_default()));
        let ends =
            ["ns", "to"].map(|end| doc! { format!("{end}.db"): &*database, format!("{end}.coll"): &*name });
        request.conditions =
            vec![doc! { "operationType": { "$in": ["drop", "rename"] }, "$or": ends.to_vec() }];
        Ok(MergedEvents::new(vec![request], since.previous()).next(through).await?.is_some())
    }
}
