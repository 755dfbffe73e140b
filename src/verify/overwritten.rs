//! Finds the keys of a shared topic whose last record is another collection's or stream's. Such a key no longer holds
//! this collection's document, and a tombstone for it could delete the other's.

use std::collections::{BTreeSet, HashMap};

use super::finding::LiveCopy;
use super::spill::{Entry, Overwritten, Spill};
use super::target::Target;
use crate::config::Settings;
use crate::failure::Result;
use crate::sink::PublishedTopics;
use crate::sweep::{Effect, LastRecord, Put, RecordSorter, Writer};

/// Reads the topic once more, since only the first reading shows that it is shared. `numbers` has the targets in it.
pub fn spill_overwritten_keys(
    settings: &Settings,
    topics: &dyn PublishedTopics,
    topic: &str,
    numbers: &HashMap<Vec<u8>, Option<usize>>,
    targets: &[Target],
    spill: &mut Spill,
) -> Result<()> {
    // Another program's records count toward every target, so they get a number of their own.
    let (mut sorter, of_program) = (RecordSorter::new()?, targets.len());
    topics.read_all(topic, &mut |record| {
        let writer = Writer::of(&record, settings);
        let number = match writer.own_collection() {
            Some(name) => numbers.get(name).copied().flatten(),
            None => (writer == Writer::Unknown).then_some(of_program),
        };
        let effect = match number.map(|number| number as u32) {
            Some(_) if writer == Writer::Unknown && record.is_delete() => Effect::Tombstone,
            Some(collection) if record.is_delete() => Effect::Delete { collection },
            Some(collection) => Effect::Put { collection, put: Put::default() },
            None => Effect::of_other_writer(&record),
        };
        sorter.add(&record, effect)
    })?;

    let (mut keys, all) = (sorter.sorted()?, BTreeSet::from_iter(numbers.values().flatten().copied()));
    while let Some((record_key, copies)) = keys.next()? {
        for copy in copies.iter().filter(|copy| copy.last_record != LastRecord::Own) {
            let is_last_writer = |number: usize| {
                let mut here = copies.iter().filter(|other| other.partition == copy.partition);
                here.any(|other| other.collection as usize == number && other.last_record == LastRecord::Own)
            };
            let own = copy.collection as usize;
            let losers = if own == of_program { all.range(..) } else { all.range(own..=own) };
            for target in losers.filter(|&&number| !is_last_writer(number)).map(|&number| &targets[number]) {
                let (key, other_key) = target.codec.split_key(&record_key);
                let is_deleted = copy.last_record == LastRecord::OthersDelete;
                let copy = LiveCopy { partition: copy.partition, other_key };
                spill.add(target.number, &key, &Entry::Overwritten(Overwritten { copy, is_deleted }))?;
            }
        }
    }
    Ok(())
}
