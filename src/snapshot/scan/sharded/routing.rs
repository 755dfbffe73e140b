//! What the config server says of a collection's chunks, as of the time of a read.

use bson::{RawArrayBuf, RawDocumentBuf, cstr, rawdoc};

use super::keys::{literal, raw};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Failure;
use crate::mongo::Mongos;
use crate::raw::{Document, DocumentBuf, Value};
use crate::snapshot::collections::ScanError;
use crate::snapshot::scan::scanner::{ServerScanner, Target};
use crate::state::{Key, KeyRange, Layout, PlannedChunks, Sharding};

/// A migration is dated a moment before it commits, so one that commits after the plan can be dated before the plan.
const LONGEST_COMMIT_SECONDS: u32 = 60;

#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub router: &'a Mongos,
    pub target: Target<'a>,
    /// In a pool's task, the one shard whose documents are read.
    pub task_shard: Option<&'a str>,
}

impl<'a> Routing<'a> {
    pub fn new(scanner: &'a ServerScanner, router: &'a Mongos, target: Target<'a>) -> Self {
        Self { router, target, task_shard: scanner.task_shard.as_deref() }
    }

    /// `None` if the collection is not sharded.
    pub async fn sharding(self) -> Result<Option<Sharding>, ScanError> {
        let wanted = rawdoc! { "$match": { "_id": self.target.name, "unsplittable": { "$ne": true } } };
        let found = self.aggregate("collections", [wanted], |found| {
            Some(Sharding {
                chunks: Key(DocumentBuf::of("uuid", found.at(b"uuid")?)),
                key: key(found, "key")?,
            })
        });
        Ok(found.await?.pop())
    }

    /// Whether an unsharded collection is on the task's shard. It is always true outside a pool.
    pub async fn is_wanted(self) -> Result<bool, ScanError> {
        let Some(task_shard) = self.task_shard else { return Ok(true) };
        let named = |name: &str| [rawdoc! { "$match": { "_id": name } }];
        let is_task_shard = |field: &'static [u8]| {
            move |found: Document<'_>| Some(found.at(field)?.as_text()? == task_shard.as_bytes())
        };
        let uuid = |found: Document<'_>| Some(DocumentBuf::of("uuid", found.at(b"uuid")?));
        // A collection that has been moved has a chunk of its own. Any other is on its database's primary shard.
        let owners = match self.aggregate("collections", named(self.target.name), uuid).await?.pop() {
            Some(uuid) => {
                self.aggregate("chunks", [rawdoc! { "$match": raw(&uuid) }], is_task_shard(b"shard")).await?
            }
            None => {
                self.aggregate("databases", named(self.target.database()), is_task_shard(b"primary")).await?
            }
        };
        Ok(owners.contains(&true))
    }

    /// The bounds of up to this many ranges, which have about as many chunks each.
    pub async fn even_bounds(self, sharding: &Sharding, ranges: usize) -> Result<Vec<Key>, ScanError> {
        let output = rawdoc! { "min": { "$min": "$min" }, "max": { "$max": "$max" } };
        let buckets =
            rawdoc! { "$bucketAuto": { "groupBy": "$min", "buckets": ranges as i32, "output": output } };
        let buckets = self.aggregate("chunks", [chunks_of(sharding), buckets], bounds).await?;
        let least = buckets.first().map(|[min, _]| min.clone()).ok_or(ScanError::Unavailable)?;
        Ok([least].into_iter().chain(buckets.into_iter().map(|[_, max]| max)).collect())
    }

    /// Returns the shards that have chunks, and the versions by which later migrations are recognised.
    pub async fn owners(self, sharding: &Sharding) -> Result<(Vec<String>, PlannedChunks), ScanError> {
        let by_shard = rawdoc! { "$group": { "_id": "$shard", "version": { "$max": "$lastmod" } } };
        let owners = self.aggregate("chunks", [chunks_of(sharding), by_shard], |owner| {
            let name = String::from_utf8_lossy(owner.at(b"_id")?.as_text()?).into_owned();
            Some((name, Timestamp::from_bits(owner.at(b"version")?.as_timestamp()?)))
        });
        let (names, versions): (_, Vec<_>) = owners.await?.into_iter().unzip();
        let since = Timestamp::new(self.target.time.seconds.saturating_sub(LONGEST_COMMIT_SECONDS), 0);
        Ok((names, PlannedChunks { version: versions.into_iter().max().unwrap_or_default(), since }))
    }

    /// The bounds of the key ranges that have stayed on this shard since the plan.
    pub async fn unmoved_bounds(self, layout: &Layout, shard: &str) -> Result<Vec<Key>, ScanError> {
        self.joined_bounds(layout, rawdoc! { "shard": shard, "$nor": [moved(layout)] }).await
    }

    /// The bounds of the key ranges on the task's shard, or `None` outside a pool.
    pub async fn wanted_bounds(self, layout: &Layout) -> Result<Option<Vec<Key>>, ScanError> {
        let Some(task_shard) = self.task_shard else { return Ok(None) };
        self.joined_bounds(layout, rawdoc! { "shard": task_shard }).await.map(Some)
    }

    async fn joined_bounds(self, layout: &Layout, condition: RawDocumentBuf) -> Result<Vec<Key>, ScanError> {
        let stages = [
            chunks_of(&layout.sharding),
            rawdoc! { "$match": condition },
            rawdoc! { "$sort": { "min": 1 } },
            rawdoc! { "$project": { "_id": 0, "min": 1, "max": 1 } },
        ];
        let mut joined = Vec::new();
        for [min, max] in self.aggregate("chunks", stages, bounds).await? {
            if joined.pop_if(|last| *last == min).is_none() {
                joined.push(min);
            }
            joined.push(max);
        }
        Ok(joined)
    }

    /// The bounds of the first chunk in `range` that is to be read through `mongos`, clipped to `range`.
    pub async fn next_chunk(self, layout: &Layout, range: &KeyRange) -> Result<Option<[Key; 2]>, ScanError> {
        let [from, to] = [&range.from, &range.to].map(|bound| literal(bound.0.view()));
        let mut wanted =
            self.task_shard.map_or_else(RawDocumentBuf::new, |task_shard| rawdoc! { "shard": task_shard });
        if let Some(since) = layout.since {
            wanted.append(cstr!("history.0.validAfter"), rawdoc! { "$gte": bson::Timestamp::from(since) });
        }
        let stages = [
            chunks_of(&layout.sharding),
            rawdoc! { "$match": { "$and": [wanted, moved(layout)] } },
            rawdoc! { "$match": { "max": { "$gt": raw(&range.from.0) } } },
            rawdoc! { "$sort": { "min": 1 } },
            rawdoc! { "$limit": 1 },
            rawdoc! { "$project": { "min": { "$max": ["$min", from] }, "max": { "$min": ["$max", to] } } },
            rawdoc! { "$match": { "$expr": { "$lt": ["$min", "$max"] } } },
        ];
        Ok(self.aggregate("chunks", stages, bounds).await?.pop())
    }

    async fn aggregate<T>(
        self,
        collection: &str,
        stages: impl IntoIterator<Item = RawDocumentBuf>,
        read: impl Fn(Document<'_>) -> Option<T>,
    ) -> Result<Vec<T>, ScanError> {
        let command = rawdoc! {
            "aggregate": collection,
            "pipeline": RawArrayBuf::from_iter(stages),
            "allowDiskUse": true,
            "cursor": {},
            "readConcern": { "level": "snapshot", "atClusterTime": bson::Timestamp::from(self.target.time) },
        };
        let found = self
            .router
            .read_config(command)
            .await
            .map_err(ScanError::NoRouting)?
            .ok_or(ScanError::Unavailable)?;
        let read = found.iter().map(|found| read(Document::new(found.as_bytes()).ok()?));
        read.collect::<Option<_>>().ok_or_else(|| {
            let cause = format!("config.{collection} has a document that is not understood");
            Failure::fatal(Code::MongodbReplyInvalid, cause, "use a newer optail; nothing is lost").into()
        })
    }
}

fn chunks_of(sharding: &Sharding) -> RawDocumentBuf {
    rawdoc! { "$match": raw(&sharding.chunks.0) }
}

/// A filter for the chunks that have migrated since the plan. Without a direct scan, it matches every chunk. Once a
/// chunk matches, so does every chunk that a split or merge makes of it.
fn moved(layout: &Layout) -> RawDocumentBuf {
    layout.unmoved.map_or_else(RawDocumentBuf::new, |PlannedChunks { version, since }| {
        let [version, since] = [version, since].map(bson::Timestamp::from);
        rawdoc! { "lastmod": { "$gt": version }, "history.0.validAfter": { "$gt": since } }
    })
}

fn key(holder: Document<'_>, name: &str) -> Option<Key> {
    holder.at(name.as_bytes()).and_then(Value::as_document).map(|key| Key(key.into()))
}

fn bounds(chunk: Document<'_>) -> Option<[Key; 2]> {
    Some([key(chunk, "min")?, key(chunk, "max")?])
}
