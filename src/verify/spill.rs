//! Sorts all that is known of each key together, on disk.

use super::finding::LiveCopy;
use crate::event::{EventId, Timestamp};
use crate::failure::Result;
use crate::route::KeyHash;
use crate::store::{DiskSorter, SortedEntries, take_field as take};

const MEMORY_BYTES: usize = 64 << 20;

const DOCUMENT_READ: u8 = 0;
const INSERT: u8 = 1;
const OVERWRITTEN: u8 = 2;
const TOPIC_RECORD: u8 = 3;

/// The entries of one key come in this order, and then by their fields.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Entry {
    /// With the redacted document, if its digest depends on a column that is yet to be chosen. Otherwise that is empty.
    DocumentRead(DocumentRead, Vec<u8>),
    /// The oplog has an insert of this key at this time.
    Insert(Timestamp),
    Overwritten(Overwritten),
    TopicRecord(TopicRecord),
}

/// Another collection or writer has since used the same key in the same partition.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Overwritten {
    pub copy: LiveCopy,
    /// The last of those records is a delete.
    pub is_deleted: bool,
}

/// A document as MongoDB had it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DocumentRead {
    pub time: Timestamp,
    pub digest: u128,
    /// What picks its partition. `None` for a broadcast.
    pub placed_by: Option<KeyHash>,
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
    /// It does not name its stream, as in the first release.
    pub is_unnamed: bool,
    /// Its key, if the stream would now write that with other bytes, as after a change of `--schemas`.
    pub other_key: Vec<u8>,
    pub value: Vec<u8>,
}

pub struct Keyed {
    pub target: u32,
    pub key: Vec<u8>,
    pub entry: Entry,
}

pub struct Spill(DiskSorter);

impl Spill {
    pub fn new() -> Result<Self> {
        Self::within(MEMORY_BYTES)
    }

    pub(super) fn within(bytes: usize) -> Result<Self> {
        DiskSorter::new(bytes).map(Self)
    }

    pub fn add(&mut self, target: u32, key: &[u8], entry: &Entry) -> Result<()> {
        let mut order = [&target.to_be_bytes(), &(key.len() as u32).to_be_bytes(), key].concat();
        let value: &[u8] = match entry {
            Entry::DocumentRead(DocumentRead { time, digest, placed_by }, document) => {
                order.push(DOCUMENT_READ);
                order.extend(time.to_bits().to_be_bytes());
                order.extend(digest.to_be_bytes());
                order.extend(placed_by.iter().flat_map(|hash| hash.0.to_be_bytes()));
                document
            }
            Entry::Insert(time) => {
                order.push(INSERT);
                order.extend(time.to_bits().to_be_bytes());
                &[]
            }
            Entry::Overwritten(Overwritten { copy: LiveCopy { partition, other_key }, is_deleted }) => {
                order.extend([OVERWRITTEN, u8::from(*is_deleted)]);
                order.extend(partition.to_be_bytes());
                order.extend(other_key);
                &[]
            }
            Entry::TopicRecord(TopicRecord {
                fold_group,
                id,
                is_old_partition_tombstone,
                partition,
                offset,
                is_unnamed,
                other_key,
                value,
            }) => {
                order.push(TOPIC_RECORD);
                order.extend(fold_group.to_be_bytes());
                order.extend(&*id.text());
                order.extend([0, u8::from(*is_old_partition_tombstone)]);
                order.extend(partition.to_be_bytes());
                order.extend((!offset).to_be_bytes());
                order.push(u8::from(*is_unnamed));
                order.extend(other_key);
                value
            }
        };
        self.0.insert(&order, value)
    }

    pub fn sorted(self) -> Result<Sorted> {
        let mut sorted = Sorted { rest: self.0.sorted()?, next: None };
        sorted.advance()?;
        Ok(sorted)
    }
}

pub struct Sorted {
    rest: SortedEntries,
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
        self.next = self.rest.next(decode)?;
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
        [DOCUMENT_READ] => Entry::DocumentRead(
            DocumentRead {
                time: time(rest)?,
                digest: u128::from_be_bytes(take(rest)?),
                placed_by: take(rest).map(|hash| KeyHash(u32::from_be_bytes(hash))),
            },
            value.to_vec(),
        ),
        [INSERT] => Entry::Insert(time(rest)?),
        [OVERWRITTEN] => Entry::Overwritten(Overwritten {
            is_deleted: take(rest)? == [1],
            copy: LiveCopy { partition: i32::from_be_bytes(take(rest)?), other_key: rest.to_vec() },
        }),
        _ => {
            let fold_group = i32::from_be_bytes(take(rest)?);
            let id = rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?;
            Entry::TopicRecord(TopicRecord {
                fold_group,
                id: EventId::parse(str::from_utf8(id).ok()?)?,
                is_old_partition_tombstone: take(rest)? == [0, 1],
                partition: i32::from_be_bytes(take(rest)?),
                offset: !i64::from_be_bytes(take(rest)?),
                is_unnamed: take(rest)? == [1],
                other_key: rest.to_vec(),
                value: value.to_vec(),
            })
        }
    };
    Some(Keyed { target, key, entry })
}
