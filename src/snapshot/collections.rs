//! What a snapshot needs of MongoDB. `scan/` provides it from real servers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::event::{Collection, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::DocumentBuf;
use crate::runtime::RoundTrip;
use crate::state::{Advance, CollectionSelector, Id, Job, Key, Scan, ScanChoice, Step};

/// The collections of a replica set or a cluster. For a pool's task, only the documents on its shard.
pub trait Collections: Send + Sync {
    fn is_sharded(&self) -> bool;

    /// How many shards can be read side by side.
    fn shard_count(&self) -> usize;

    fn round_trip(&self) -> RoundTrip;

    /// The latest write that any member has reported, which may be a second or so old.
    fn last_write(&self) -> Timestamp;

    /// The collections of a job, as of `position` or later. It returns only once no rollback can change the list.
    /// Without a job it finds only the time.
    fn list<'a>(&'a self, job: Option<&'a Job>, position: Timestamp) -> BoxFuture<'a, Result<Listing>>;

    /// What matches at this moment, which a rollback may yet change.
    fn list_uncommitted<'a>(
        &'a self,
        selector: &'a CollectionSelector,
    ) -> BoxFuture<'a, Result<Vec<Collection>>>;

    /// The collection's validator as it is now, if it has one that the account may see.
    fn validator<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<DocumentBuf>>>;

    /// Its documents with the highest ids, from the top, and then those with the lowest, as they are now.
    fn sample<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Vec<DocumentBuf>>>;

    /// The server that is best to read now. On a cluster that is its `mongos`.
    fn scanner(&self) -> Option<Arc<dyn Scanner>>;

    /// The member that runs as this `mongod` process, which alone can go on with a scan in natural order.
    fn scanner_of(&self, process: &str) -> Result<Arc<dyn Scanner>, Unavailable>;

    /// Prefers other members for a time. One that `has_failed` is not read at all until it is heard from again.
    fn avoid(&self, address: &str, has_failed: bool);
}

/// One server. Each read is one command with one reply, so no cursor stays open to time out or be killed.
pub trait Scanner: Send + Sync {
    fn address(&self) -> &str;

    /// The scan takes in every document that exists at `time`.
    fn plan<'a>(
        &'a self,
        name: &'a str,
        time: Timestamp,
        options: ScanOptions,
    ) -> BoxFuture<'a, Result<ScanPlan, ScanError>>;

    /// Up to `limit` documents, exactly as they stood at `time`.
    fn read<'a>(
        &'a self,
        name: &'a str,
        step: Step,
        time: Timestamp,
        limit: u32,
    ) -> BoxFuture<'a, Result<Page, ScanError>>;

    /// The documents with these ids as they stood at `time`, on whichever shard they were, also for a pool's task.
    fn look_up<'a>(
        &'a self,
        name: &'a str,
        ids: &'a [Id],
        time: Timestamp,
    ) -> BoxFuture<'a, Result<FoundDocuments, ScanError>>;
}

pub struct Listing {
    /// In order of name, views included. The account may read each that holds documents.
    pub collections: Vec<Collection>,
    /// The deployment's last write when the list was complete. Whatever has been published came no later.
    pub time: Timestamp,
}

#[derive(Clone, Copy)]
pub struct ScanOptions {
    pub choice: ScanChoice,
    /// How many ranges to cut the collection into.
    pub ranges: usize,
    /// Otherwise the sink, a rate limit or the network does. Ranges, which any member can finish and which are read side by
    /// side, then cost no time, though they are more work for the server.
    pub server_sets_the_pace: bool,
}

pub struct ScanPlan {
    pub scan: Scan,
    /// The server's estimate of the number of documents.
    pub expected: u64,
    /// The size of one of them, if the planning has seen any.
    pub document_bytes: Option<usize>,
}

/// The documents of one read.
pub struct Page {
    pub documents: Vec<Bytes>,
    pub advance: Advance,
    /// How long the server worked on it, roughly.
    pub took: Duration,
}

#[derive(Default)]
pub struct FoundDocuments {
    pub documents: Vec<Bytes>,
    /// How many of the ids were looked up. The documents of the others did not fit the reply.
    pub ids: usize,
    /// The shard key pattern, if the collection is sharded and any document was found.
    pub shard_key: Option<Key>,
}

impl Page {
    pub fn count(&self) -> u32 {
        self.documents.len() as u32
    }

    pub fn bytes(&self) -> usize {
        self.documents.iter().map(Bytes::len).sum()
    }
}

/// Why a `mongod` process cannot be read.
#[derive(PartialEq, Eq)]
pub enum Unavailable {
    ForNow,
    /// Every member answers, and none is that process.
    ForGood,
}

#[derive(Debug)]
pub enum ScanError {
    /// The collection was dropped or renamed, no later than this.
    Gone {
        by: Timestamp,
    },
    /// The member no longer has the collection as it was then.
    Expired,
    /// The collection's definition has changed since, or it is capped and the server is too old.
    Unavailable,
    /// The record to resume after has been deleted.
    RecordDeleted,
    /// The collection is no longer sharded as it was when the scan was planned.
    Outdated,
    /// `mongos` or the config server could not say where the chunks are. The member that is read has no part in that.
    NoRouting(Failure),
    Failed(Failure),
}

impl From<Failure> for ScanError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
