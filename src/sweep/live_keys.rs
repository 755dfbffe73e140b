//! Sorts a topic's records by key on disk, and works out in which partitions each key is live.

use std::collections::{BTreeMap, HashMap};

use crate::failure::Result;
use crate::sink::ConsumedRecord;
use crate::store::{DiskSorter, SortedEntries, take_field};

const MEMORY_BYTES: usize = 24 << 20;

/// What a record does to its key, as far as a sweep cares.
#[derive(Clone, Copy)]
pub enum Effect<'a> {
    /// A record of one of the stream's collections, which has a number for that.
    Put {
        collection: u32,
        put: Put<&'a [u8]>,
    },
    Delete {
        collection: u32,
    },
    /// A record that holds anything else.
    OtherPut,
    /// Any other collection's or stream's delete.
    OtherDelete,
    /// A tombstone that does not say which collection it is for.
    Tombstone,
}

impl Effect<'_> {
    pub fn of_other_writer(record: &ConsumedRecord<'_>) -> Self {
        if record.is_delete() { Self::OtherDelete } else { Self::OtherPut }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Put<Bytes> {
    /// It follows the time that the sweep is for, and so needs no lookup.
    pub is_fresh: bool,
    /// It does not name its stream.
    pub is_unnamed: bool,
    /// As JSON. Empty if the record key says as much.
    pub document_key: Bytes,
}

/// The last record of one collection with one key in one partition, where that is no delete.
#[derive(Debug, PartialEq, Eq)]
pub struct LivePut {
    pub collection: u32,
    pub partition: i32,
    pub put: Put<Vec<u8>>,
    pub last_record: LastRecord,
}

/// What a consumer who goes by the key alone has last seen of it in a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LastRecord {
    Own,
    OthersPut,
    OthersDelete,
}

pub struct RecordSorter {
    sorter: DiskSorter,
    /// By collection and partition, the offset of the last record that has told consumers to forget all documents.
    resets: HashMap<(u32, i32), i64>,
    sort_key: Vec<u8>,
    value: Vec<u8>,
}

pub struct LiveKeys {
    entries: SortedEntries,
    resets: HashMap<(u32, i32), i64>,
    /// The key whose records are being read, and its copies so far by collection and partition.
    key: Vec<u8>,
    copies: BTreeMap<(u32, i32), LivePut>,
}

const PUT: u8 = 0;
const DELETE: u8 = 1;
const OTHER_PUT: u8 = 2;
const OTHER_DELETE: u8 = 3;
const TOMBSTONE: u8 = 4;

impl RecordSorter {
    pub fn new() -> Result<Self> {
        let (resets, sort_key, value) = Default::default();
        Ok(Self { sorter: DiskSorter::new(MEMORY_BYTES)?, resets, sort_key, value })
    }

    pub fn add(&mut self, record: &ConsumedRecord<'_>, effect: Effect<'_>) -> Result<()> {
        let Self { sort_key, value, .. } = self;
        sort_key.clear();
        sort_key.extend((record.key.len() as u32).to_be_bytes());
        sort_key.extend_from_slice(record.key);
        sort_key.extend(record.partition.to_be_bytes());
        sort_key.extend(record.offset.to_be_bytes());
        value.clear();
        match effect {
            Effect::Put { collection, put } => {
                value.push(PUT);
                value.extend(collection.to_be_bytes());
                value.extend([put.is_fresh, put.is_unnamed].map(u8::from));
                value.extend_from_slice(put.document_key);
            }
            Effect::Delete { collection } => {
                value.push(DELETE);
                value.extend(collection.to_be_bytes());
            }
            Effect::OtherPut => value.push(OTHER_PUT),
            Effect::OtherDelete => value.push(OTHER_DELETE),
            Effect::Tombstone => value.push(TOMBSTONE),
        }
        self.sorter.insert(sort_key, value)
    }

    pub fn add_reset(&mut self, record: &ConsumedRecord<'_>, collection: u32) {
        self.resets.insert((collection, record.partition), record.offset);
    }

    pub fn sorted(self) -> Result<LiveKeys> {
        let (key, copies) = Default::default();
        Ok(LiveKeys { entries: self.sorter.sorted()?, resets: self.resets, key, copies })
    }
}

impl LiveKeys {
    /// The next key that is live anywhere, with its copies in order of collection and partition.
    pub fn next(&mut self) -> Result<Option<(Vec<u8>, Vec<LivePut>)>> {
        let Self { entries, resets, key, copies } = self;
        loop {
            let entry = entries.next(decode)?;
            let is_key_finished = entry.as_ref().is_none_or(|entry| entry.key != *key);
            let finished = (is_key_finished && !copies.is_empty())
                .then(|| (key.clone(), std::mem::take(copies).into_values().collect()));
            let Some(entry) = entry else { return Ok(finished) };
            if is_key_finished {
                entry.key.clone_into(key);
            }
            apply(&entry, copies, resets);
            if finished.is_some() {
                return Ok(finished);
            }
        }
    }
}

struct Entry<'a> {
    key: &'a [u8],
    partition: i32,
    offset: i64,
    effect: Effect<'a>,
}

fn apply(
    &Entry { partition, offset, effect, .. }: &Entry<'_>,
    copies: &mut BTreeMap<(u32, i32), LivePut>,
    resets: &HashMap<(u32, i32), i64>,
) {
    let last_record = match effect {
        Effect::Put { .. } | Effect::OtherPut => LastRecord::OthersPut,
        Effect::Delete { .. } | Effect::OtherDelete | Effect::Tombstone => LastRecord::OthersDelete,
    };
    copies.values_mut().filter(|it| it.partition == partition).for_each(|it| it.last_record = last_record);
    match effect {
        Effect::Put { collection, .. } if resets.get(&(collection, partition)) > Some(&offset) => {}
        Effect::Put { collection, put: Put { is_fresh, is_unnamed, document_key } } => {
            let put = Put { is_fresh, is_unnamed, document_key: document_key.to_vec() };
            copies.insert(
                (collection, partition),
                LivePut { collection, partition, put, last_record: LastRecord::Own },
            );
        }
        Effect::Delete { collection } => drop(copies.remove(&(collection, partition))),
        Effect::OtherPut | Effect::OtherDelete => {}
        Effect::Tombstone => copies.retain(|_, copy| copy.partition != partition),
    }
}

fn decode<'a>(mut sort_key: &'a [u8], mut value: &'a [u8]) -> Option<Entry<'a>> {
    let length = u32::from_be_bytes(take_field(&mut sort_key)?);
    let key = sort_key.split_off(..length as usize)?;
    let partition = i32::from_be_bytes(take_field(&mut sort_key)?);
    let offset = i64::from_be_bytes(take_field(&mut sort_key)?);
    let effect = match take_field(&mut value)? {
        [PUT] => {
            let collection = u32::from_be_bytes(take_field(&mut value)?);
            let [is_fresh, is_unnamed] = take_field(&mut value)?.map(|flag| flag != 0);
            Effect::Put { collection, put: Put { is_fresh, is_unnamed, document_key: value } }
        }
        [DELETE] => Effect::Delete { collection: u32::from_be_bytes(take_field(&mut value)?) },
        [OTHER_PUT] => Effect::OtherPut,
        [OTHER_DELETE] => Effect::OtherDelete,
        _ => Effect::Tombstone,
    };
    Some(Entry { key, partition, offset, effect })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_live_in_each_partition_where_its_last_record_is_no_delete() {
        let put = |collection| Effect::Put {
            collection,
            put: Put { is_fresh: false, is_unnamed: false, document_key: b"" },
        };
        let records = [
            ("deleted elsewhere", 0, put(0)),
            ("reset", 2, put(0)),
            ("deleted", 0, put(0)),
            ("shared", 1, put(0)),
            ("back", 0, Effect::Delete { collection: 0 }),
            ("tombstoned", 0, put(0)),
            ("deleted elsewhere", 1, Effect::Delete { collection: 0 }),
            ("deleted", 0, Effect::Delete { collection: 0 }),
            ("shared", 1, put(1)),
            ("back", 0, put(0)),
            ("tombstoned", 0, Effect::Tombstone),
        ];
        let mut sorter = RecordSorter::new().unwrap();
        for (offset, (key, partition, effect)) in (0..).zip(records) {
            sorter
                .add(&ConsumedRecord { key: key.as_bytes(), partition, offset, ..Default::default() }, effect)
                .unwrap();
        }
        sorter.add_reset(&ConsumedRecord { partition: 2, offset: 99, ..Default::default() }, 0);

        let (mut keys, mut live) = (sorter.sorted().unwrap(), Vec::new());
        while let Some((key, copies)) = keys.next().unwrap() {
            let key = String::from_utf8(key).unwrap();
            live.extend(
                copies
                    .iter()
                    .map(|it| format!("{key} {} {} {:?}", it.collection, it.partition, it.last_record)),
            );
        }
        assert_eq!(
            live,
            ["back 0 0 Own", "shared 0 1 OthersPut", "shared 1 1 Own", "deleted elsewhere 0 0 Own"]
        );
    }
}
