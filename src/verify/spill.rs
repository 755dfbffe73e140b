//! Sorts all that is known of each key together, in temporary files that have no name and so cannot be left behind.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fmt::Display;
use std::fs::File;

use grenad::{CompressionType, MergeFunction, MergerIter, SortAlgorithm, Sorter};

use crate::code::Code;
use crate::event::{EventId, Timestamp};
use crate::failure::{Failure, Result};

const MEMORY_BYTES: usize = 64 << 20;
/// When there are this many files, they are merged into one. The number is well within the usual limit on open files.
const MAX_FILES: usize = 512;
/// With fewer levels, the whole index of each file is held in memory.
const INDEX_LEVELS: u8 = 2;

const DOCUMENT_READ: u8 = 0;
const INSERT: u8 = 1;
const TOPIC_RECORD: u8 = 2;

/// The entries of one key come in this order, and then by their fields.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    DocumentRead(DocumentRead),
    /// The oplog has an insert of this key at this time.
    Insert(Timestamp),
    TopicRecord(TopicRecord),
}

/// A document as MongoDB had it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DocumentRead {
    pub time: Timestamp,
    pub digest: u128,
}

/// A record in the topic.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicRecord {
    /// Records of one group are folded together. Each partition of a broadcast is a group, and otherwise there is only
    /// one.
    pub fold_group: i32,
    pub id: EventId,
    /// The record is the tombstone in a partition that the document has left.
    pub is_old_partition_tombstone: bool,
    pub partition: i32,
    /// Among duplicates, the highest offset sorts first.
    pub offset: i64,
    pub value: Vec<u8>,
}

pub struct Keyed {
    pub target: u32,
    pub key: Vec<u8>,
    pub entry: Entry,
}

pub struct Spill(Sorter<KeepFirst>);

impl Spill {
    pub fn new() -> Result<Self> {
        // An unusable temporary directory is better found now than after the first pages.
        tempfile::tempfile().map_err(unusable)?;
        Ok(Self::within(MEMORY_BYTES))
    }

    pub(super) fn within(bytes: usize) -> Self {
        let mut builder = Sorter::builder(KeepFirst);
        builder
            .dump_threshold(bytes)
            .allow_realloc(false)
            .max_nb_chunks(MAX_FILES)
            .index_levels(INDEX_LEVELS)
            .sort_algorithm(SortAlgorithm::Unstable)
            .chunk_compression_type(CompressionType::Snappy);
        Self(builder.build())
    }

    pub fn add(&mut self, target: u32, key: &[u8], entry: &Entry) -> Result<()> {
        let mut order = [&target.to_be_bytes(), &(key.len() as u32).to_be_bytes(), key].concat();
        let value: &[u8] = match entry {
            Entry::DocumentRead(DocumentRead { time, digest }) => {
                order.push(DOCUMENT_READ);
                order.extend(time.to_bits().to_be_bytes());
                order.extend(digest.to_be_bytes());
                &[]
            }
            Entry::Insert(time) => {
                order.push(INSERT);
                order.extend(time.to_bits().to_be_bytes());
                &[]
            }
            Entry::TopicRecord(TopicRecord {
                fold_group,
                id,
                is_old_partition_tombstone,
                partition,
                offset,
                value,
            }) => {
                order.push(TOPIC_RECORD);
                order.extend(fold_group.to_be_bytes());
                order.extend(&*id.text());
                order.extend([0, u8::from(*is_old_partition_tombstone)]);
                order.extend(partition.to_be_bytes());
                order.extend((!offset).to_be_bytes());
                value
            }
        };
        self.0.insert(order, value).map_err(unusable)
    }

    pub fn sorted(self) -> Result<Sorted> {
        let mut sorted = Sorted { rest: self.0.into_stream_merger_iter().map_err(unusable)?, next: None };
        sorted.advance()?;
        Ok(sorted)
    }
}

pub struct Sorted {
    rest: MergerIter<File, KeepFirst>,
    next: Option<Keyed>,
}

impl Sorted {
    pub fn peek(&self) -> Option<&Keyed> {
        self.next.as_ref()
    }

    pub fn next_if(&mut self, is_wanted: impl FnOnce(&Keyed) -> bool) -> Result<Option<Entry>> {
        let Some(taken) = self.next.take_if(|next| is_wanted(next)) else { return Ok(None) };
        self.advance()?;
        Ok(Some(taken.entry))
    }

    fn advance(&mut self) -> Result<()> {
        let next = self.rest.next().map_err(unusable)?;
        let decoded =
            next.map(|(order, value)| decode(order, value).ok_or_else(|| unusable("one is corrupt")));
        self.next = decoded.transpose()?;
        Ok(())
    }
}

fn decode(mut order: &[u8], value: &[u8]) -> Option<Keyed> {
    let rest = &mut order;
    let target = u32::from_be_bytes(take(rest)?);
    let length = u32::from_be_bytes(take(rest)?);
    let key = rest.split_off(..length as usize)?.to_vec();
    let time = |rest: &mut &[u8]| Some(Timestamp::from_bits(u64::from_be_bytes(take(rest)?)));
    let entry = match take(rest)? {
        [DOCUMENT_READ] => {
            Entry::DocumentRead(DocumentRead { time: time(rest)?, digest: u128::from_be_bytes(take(rest)?) })
        }
        [INSERT] => Entry::Insert(time(rest)?),
        _ => {
            let fold_group = i32::from_be_bytes(take(rest)?);
            let id = rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?;
            Entry::TopicRecord(TopicRecord {
                fold_group,
                id: EventId::parse(str::from_utf8(id).ok()?)?,
                is_old_partition_tombstone: take(rest)? == [0, 1],
                partition: i32::from_be_bytes(take(rest)?),
                offset: !i64::from_be_bytes(take(rest)?),
                value: value.to_vec(),
            })
        }
    };
    Some(Keyed { target, key, entry })
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn unusable(error: impl Display) -> Failure {
    Failure::fatal(
        Code::TemporaryFileFailed,
        format!("cannot use temporary files in {:?}: {error}", std::env::temp_dir()),
        "set TMPDIR to a directory on a disk with room for the topics, or verify fewer collections at a time",
    )
}

/// Entries with equal sort keys are equal, so one of them is enough.
pub struct KeepFirst;

impl MergeFunction for KeepFirst {
    type Error = Infallible;

    fn merge<'a>(&self, _: &[u8], values: &[Cow<'a, [u8]>]) -> Result<Cow<'a, [u8]>, Infallible> {
        Ok(values.first().cloned().unwrap_or_default())
    }
}
