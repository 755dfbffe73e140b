//! The `find`s that read the oplog, with as much of the filter as the server can safely apply.
//!
//! The server may send too much but never too little, and the decoder filters again. Names are compared as
//! ranges of bytes, because a regular expression silently fails on a name that is not UTF-8.

use std::ops::RangeInclusive;
use std::time::Duration;

use bson::{Document, doc};

use crate::event::{Pattern, Timestamp};
use crate::mongo::max_time_ms;
use crate::oplog::Decoder;

const IDLE_WAIT: Duration = Duration::from_secs(1);
/// Unwatched writes do not end the server's wait, but other shards' events are held until this shard reports its
/// progress. So a filtered shard reports more often.
const IDLE_WAIT_OF_A_FILTERED_SHARD: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub struct OplogQuery {
    /// `None` sends all, which costs the server least.
    wanted: Option<Wanted>,
    /// How long the server holds an idle `getMore`, and so how often the position moves past unwatched writes.
    pub idle_wait: Duration,
    /// Whether the entries will need lookups or pre-images, for which each batch waits one round trip.
    pub needs_images: bool,
}

/// An entry is sent if it meets any of these conditions.
#[derive(Debug, Clone)]
struct Wanted {
    writes: Document,
    others: Vec<Document>,
}

impl OplogQuery {
    /// `also` are the namespaces in which a config server records changes to its cluster. It is empty for a replica
    /// set.
    pub fn new(decoder: &Decoder, until: Option<Timestamp>, also: &[&str]) -> Self {
        let is_cluster = !also.is_empty();
        let wanted = writes(decoder).map(|mut write| {
            // A noop advances the watermark, and may record a change of sharding.
            let mut noops = doc! { "op": "n" };
            if !is_cluster && !decoder.ddl {
                // The tail needs the first entry of each election term, to tell which term a cursor is in.
                noops.insert("o.msg", "new primary");
            }
            let mut others = vec![noops];
            if is_cluster {
                write = doc! { "$or": [write, { "ns": { "$in": also } }] };
                // Every part of a transaction counts for the ids of the others, whatever is watched.
                others.push(doc! { "op": "c", "o.prepare": true });
            }
            others.push(commands(write.clone()));
            // The first entry from `until` on is sent even if unwatched, so that the stream sees its end at once.
            others.extend(until.map(|until| doc! { "ts": { "$gte": until } }));
            Wanted { writes: write, others }
        });
        let idle_wait =
            if is_cluster && wanted.is_some() { IDLE_WAIT_OF_A_FILTERED_SHARD } else { IDLE_WAIT };
        Self { wanted, idle_wait, needs_images: false }
    }

    /// For a config server whose user data, if it has any, another task publishes.
    pub fn of_only(namespaces: &[&str]) -> Self {
        let write = doc! { "ns": { "$in": namespaces } };
        let wanted = Wanted { others: vec![doc! { "op": "n" }, commands(write.clone())], writes: write };
        Self { wanted: Some(wanted), idle_wait: IDLE_WAIT_OF_A_FILTERED_SHARD, needs_images: false }
    }

    pub(super) fn command(&self, from: Timestamp, batch_size: u32, limit: Duration) -> Document {
        doc! {
            "find": "oplog.rs",
            "filter": self.filter(from, doc! { "$gte": from }),
            "tailable": true,
            "awaitData": true,
            "batchSize": batch_size,
            "maxTimeMS": max_time_ms(limit),
            "readConcern": { "level": "majority" },
            // These two make each reply say how far it scanned, even when nothing matched.
            "hint": { "$natural": 1 },
            "$_requestResumeToken": true,
        }
    }

    /// For the entries of a span of time, which the member waits to have committed.
    pub(super) fn span_command(
        &self,
        span: RangeInclusive<Timestamp>,
        batch_size: u32,
        limit: Duration,
    ) -> Document {
        let (from, through) = span.into_inner();
        doc! {
            "find": "oplog.rs",
            "filter": self.filter(from, doc! { "$gte": from, "$lte": through }),
            "batchSize": batch_size,
            "maxTimeMS": max_time_ms(limit),
            "readConcern": { "level": "majority", "afterClusterTime": through },
            "hint": { "$natural": 1 },
        }
    }

    fn filter(&self, from: Timestamp, times: Document) -> Document {
        // The server seeks only by a condition on `ts` at the top level.
        let mut filter = doc! { "ts": times };
        if let Some(Wanted { writes, others }) = &self.wanted {
            // The entry at `from` proves that no history is missing, so it is sent even if unwatched.
            let others = [&[doc! { "ts": from }], others.as_slice()].concat();
            // The server sorts the branches of an `$or` by their kind, and would try all the others on each plain write,
            // which doubles its work. Two `$nor`s mean the same as one `$or`, and are sorted last.
            filter.insert("$or", vec![writes.clone(), doc! { "$nor": [{ "$nor": others }] }]);
        }
        filter
    }
}

/// A condition on `ns` that every watched write meets, or `None` if there is no useful one.
fn writes(decoder: &Decoder) -> Option<Document> {
    let included: Option<Vec<_>> = decoder.filter.include.iter().map(at_least).collect();
    let excluded: Vec<_> = decoder.filter.exclude.iter().filter_map(exactly).collect();
    let mut condition = Document::new();
    if let Some(included) = included.filter(|included| !included.is_empty()) {
        condition.insert("$or", included);
    }
    if !excluded.is_empty() {
        condition.insert("$nor", excluded);
    }
    match condition {
        _ if condition.is_empty() => None,
        _ if decoder.ddl => Some(doc! { "$or": [condition, { "ns": { "$regex": r"\.system\.views$" } }] }),
        _ => Some(condition),
    }
}

/// Every command but a self-contained `applyOps` with nothing of interest in it.
fn commands(write: Document) -> Document {
    doc! {
        "op": "c",
        "$or": [
            { "o.applyOps": { "$exists": false } },
            // A client's own `applyOps` before 7.0. Its operations go by `ui`, whatever their `ns` says.
            { "o.$db": { "$exists": true } },
            { "prevOpTime.ts": { "$gt": Timestamp::ZERO }, "multiOpType": { "$ne": 1 } },
            { "o.applyOps": { "$elemMatch": { "$or": [{ "op": "c" }, write] } } },
        ],
    }
}

/// A condition for all namespaces that the pattern matches, and maybe more.
fn at_least(pattern: &Pattern) -> Option<Document> {
    match pattern.as_str().split_once('*') {
        None => Some(doc! { "ns": pattern.as_str() }),
        Some((prefix, _)) => {
            let mut end = prefix.to_owned();
            let last = end.pop()?;
            end.push((last..=char::MAX).nth(1)?);
            Some(doc! { "ns": { "$gte": prefix, "$lt": end } })
        }
    }
}

/// A condition for exactly the namespaces that the pattern matches, if there is one.
fn exactly(pattern: &Pattern) -> Option<Document> {
    let is_prefix = !pattern.as_str().trim_end_matches('*').contains('*');
    is_prefix.then(|| at_least(pattern)).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::filter;

    fn condition(include: &[&str], exclude: &[&str]) -> Option<Document> {
        writes(&Decoder { filter: filter(include, exclude), ddl: false })
    }

    #[test]
    fn an_include_is_widened_and_an_exclude_is_pushed_only_if_exact() {
        assert_eq!(
            condition(&["a.b", "c*.d"], &["c1", "c*.x", "a.*.y"]),
            Some(doc! {
                "$or": [{ "ns": "a.b" }, { "ns": { "$gte": "c", "$lt": "d" } }],
                "$nor": [{ "ns": { "$gte": "c1.", "$lt": "c1/" } }],
            })
        );
    }

    #[test]
    fn one_include_without_a_prefix_disables_them_all() {
        assert_eq!(condition(&["a.b", "*.d"], &[]), None);
        assert_eq!(condition(&[], &[]), None);
    }
}
