//! Finds chunk migrations and other changes of placement in the config server's oplog.
//!
//! The donor stops writing before the config server logs a migration, and the recipient starts writing only after it
//! has read that entry. So the entry's time lies between the last change on the donor and the first change on the
//! recipient.

use super::entry::owned_text;
use super::{DecodeError, Entry, Operation};
use crate::event::{Filter, Namespace, Timestamp};
use crate::raw::{Document, DocumentBuf, Value};

const CHUNKS: &str = "config.chunks";
const COLLECTIONS: &str = "config.collections";
const DATABASES: &str = "config.databases";
pub const PLACEMENT_NAMESPACES: [&str; 3] = [CHUNKS, COLLECTIONS, DATABASES];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Migration {
    Chunk(ChunkMigration),
    /// The collection is resharded or moved.
    Collection(String),
    /// The database has a new primary shard.
    Database(String),
    /// No document moves, but a namespace is created, dropped or sharded, so its next changes may be on another shard.
    Name,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChunkMigration {
    /// `{uuid: ...}`
    pub collection: DocumentBuf,
    /// `None` if the chunk's history does not say.
    pub donor: Option<String>,
    pub recipient: String,
    pub since: Timestamp,
    pub max: DocumentBuf,
    is_new: bool,
}

impl Migration {
    /// `None` if the donor can be any shard.
    pub fn donor(&self) -> Option<&str> {
        if let Self::Chunk(chunk) = self { chunk.donor.as_deref() } else { None }
    }

    pub fn may_go_to(&self, shard: &str) -> bool {
        if let Self::Chunk(chunk) = self { chunk.recipient == shard } else { true }
    }

    pub fn concerns(&self, shard: &str) -> bool {
        self.may_go_to(shard) || self.donor().is_none_or(|donor| donor == shard)
    }
}

impl Entry<'_> {
    /// The migrations that this entry commits. A chunk names its collection only by UUID, so the chunks of unwatched
    /// collections are included.
    pub fn migrations(&self, filter: &Filter) -> Result<Vec<Migration>, DecodeError> {
        let (mut migrations, mut chunks) = (Vec::new(), Vec::<ChunkMigration>::new());
        let (mut operations, mut is_merge) = (self.operations(), false);
        while let Some(operation) = operations.next()? {
            match str::from_utf8(operation.ns) {
                Ok(CHUNKS) if operation.op == b"d" => is_merge = true,
                Ok(CHUNKS) => chunks.extend(operation.chunk_move()?),
                Ok(COLLECTIONS | DATABASES) => migrations.extend(operation.change_of_name(filter)?),
                _ => {}
            }
        }
        let is_split =
            matches!(&chunks[..], [first, _, ..] if chunks.iter().all(|it| it.recipient == first.recipient));
        // A merge or a split moves no documents, and the chunks of a new collection have no donor.
        chunks.retain(|chunk| !is_merge && !is_split && !chunk.is_new);
        // A move also rewrites some chunks that stay on its donor, with their older history.
        let latest = chunks.iter().map(|chunk| chunk.since).max();
        migrations
            .extend(chunks.into_iter().filter(|chunk| Some(chunk.since) == latest).map(Migration::Chunk));
        Ok(migrations)
    }
}

impl Operation<'_> {
    fn chunk_move(&self) -> Result<Option<ChunkMigration>, DecodeError> {
        let chunk = self.o.ok_or(DecodeError::Field("o"))?;
        let field = |name: &'static str| chunk.get(name)?.ok_or(DecodeError::Field(name));
        if field("_id").is_err() {
            // No known server moves a chunk by a diff.
            return if self.sets("shard") { Err(DecodeError::Field("history")) } else { Ok(None) };
        }
        let history = chunk.get("history")?.and_then(Value::as_array).unwrap_or(Document::EMPTY);
        let since = chunk.get("onCurrentShardSince")?.or(history.at(b"0.validAfter"));
        Ok(Some(ChunkMigration {
            is_new: self.op == b"i" && history.at(b"1").is_none(),
            collection: DocumentBuf::of("uuid", field("uuid")?),
            donor: history.at(b"1.shard").and_then(owned_text),
            recipient: owned_text(field("shard")?).ok_or(DecodeError::Field("shard"))?,
            since: since.and_then(Value::as_timestamp).map(Timestamp::from_bits).unwrap_or_default(),
            max: field("max")?.as_document().ok_or(DecodeError::Field("max"))?.into(),
        }))
    }

    fn change_of_name(&self, filter: &Filter) -> Result<Option<Migration>, DecodeError> {
        let name = self.o2.or(self.o).and_then(|key| key.at(b"_id")).and_then(owned_text);
        let name = name.ok_or(DecodeError::Field("_id"))?;
        let is_replacement = self.o.is_some_and(|body| body.at(b"_id").is_some());
        Ok(match self.op {
            _ if !filter.watches(Namespace::parse(name.as_bytes())) => None,
            b"i" | b"d" => Some(Migration::Name),
            _ if self.ns == DATABASES.as_bytes() => {
                (is_replacement || self.sets("primary")).then_some(Migration::Database(name))
            }
            _ if is_replacement || self.sets("uuid") => Some(Migration::Collection(name)),
            _ => self.sets("lastmodEpoch").then_some(Migration::Name),
        })
    }

    fn sets(&self, field: &str) -> bool {
        let paths = ["diff.u", "diff.i", "$set"].map(|section| format!("{section}.{field}"));
        self.o.is_some_and(|update| paths.iter().any(|path| update.at(path.as_bytes()).is_some()))
    }
}
