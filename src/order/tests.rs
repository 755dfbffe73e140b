use proptest::prelude::*;

use super::*;
use crate::testing::seeded;

impl SortedBatch for Vec<u32> {
    type Time = u32;

    fn times(&self) -> &[u32] {
        self
    }

    fn bytes(&self) -> usize {
        self.len()
    }
}

/// Each step changes a document where it is, or moves it. Returns what each of three shards logs.
fn transaction(steps: &[(u64, Option<usize>)]) -> [Vec<Write>; 3] {
    let (mut parts, mut homes) = ([const { Vec::new() }; 3], [0, 1]);
    for &(document, destination) in steps {
        let home = &mut homes[document as usize];
        let mut log = |shard: usize, effect| {
            parts[shard].push(Write { document, ordinal: parts[shard].len() as u32, effect })
        };
        match destination.filter(|destination| destination != home) {
            Some(destination) => {
                log(std::mem::replace(home, destination), Effect::Delete);
                log(destination, Effect::Insert);
            }
            None => log(*home, Effect::Change),
        }
    }
    parts
}

/// With the part that logged each.
fn published(parts: &[&[Write]]) -> Vec<(usize, Write)> {
    let mut published = Vec::new();
    for (turn, writes) in parts.iter().enumerate() {
        let Moves { already_published, hoisted } = moves(parts, turn);
        for write in writes.iter().filter(|write| !already_published.contains(&write.ordinal)) {
            let pulled = hoisted.iter().filter(|pull| pull.before == write.ordinal);
            published.extend(pulled.map(|pull| (pull.part, parts[pull.part][pull.ordinal as usize])));
            published.push((turn, *write));
        }
    }
    published
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn the_merge_gives_each_entry_once_in_order_however_replies_arrive(
        oplogs in prop::collection::vec(prop::collection::btree_set(1..60u32, 0..40), 1..5),
        replies in prop::collection::vec((0..5usize, 0..3u32, 0..9u32), 0..80),
    ) {
        let (mut merge, mut merged) = (Merge::<Vec<u32>>::new(vec![0; oplogs.len()]), Vec::new());
        for (shard, overlap, reach) in replies.into_iter().chain((0..5).map(|shard| (shard, 0, 60))) {
            let Some(oplog) = oplogs.get(shard) else { continue };
            let (from, through) = (merge.through(shard), merge.through(shard) + reach);
            merge.push(shard, Vec::from_iter(oplog.range(from.saturating_sub(overlap)..=through).copied()), through);
            merged.extend(merge.entries(merge.watermark()).map(|(shard, batch, place)| (batch[place], shard)));
            merge.release(merge.watermark());
        }
        let mut all = Vec::from_iter(oplogs.iter().zip(0..).flat_map(|(oplog, shard)| oplog.iter().map(move |&ts| (ts, shard))));
        all.sort_unstable();
        prop_assert_eq!(merged, all);
        prop_assert!((0..oplogs.len()).all(|shard| merge.buffered_bytes(shard) == 0));
    }

    #[test]
    fn a_moved_document_survives_whichever_shard_commits_first(
        steps in prop::collection::vec((0..2u64, prop::option::of(0..3usize)), 0..12),
        order in Just(vec![0, 1, 2]).prop_shuffle(),
    ) {
        let parts = transaction(&steps);
        let parts = Vec::from_iter(order.into_iter().map(|shard| parts[shard].as_slice()));
        let published = published(&parts);
        for document in 0..2 {
            let own = published.iter().filter(|(_, write)| write.document == document);
            for (part, logged) in parts.iter().enumerate() {
                let from_part = own.clone().filter(|(by, _)| *by == part).map(|(_, write)| write);
                prop_assert!(from_part.eq(logged.iter().filter(|write| write.document == document)));
            }
            // A consumer keyed by `_id` has the document for every change, and at the end.
            let mut exists = true;
            for (_, write) in own {
                prop_assert!(exists || write.effect == Effect::Insert, "{:?}", published);
                exists = write.effect != Effect::Delete;
            }
            prop_assert!(exists);
        }
    }
}

#[test]
fn a_budget_follows_the_size_of_entries_and_truncates_an_oversized_reply() {
    let reply = |entries: usize, bytes_each: usize| Vec::from_iter((1..=entries).map(|n| n * bytes_each));
    let alone = BatchBudget::among(1);
    assert_eq!((alone.entries, alone.after(&reply(4096, 2048))), (4096, alone));
    assert_eq!((alone.keeps(&reply(4096, 4096)), alone.after(&reply(4096, 4096)).entries), (4096, 1024));
    assert_eq!(alone.after(&[100, 16 << 20, (16 << 20) + 100]), alone);

    let shared = BatchBudget::among(128);
    assert_eq!((shared.entries, shared.after(&reply(128, 600))), (128, shared));
    assert_eq!(shared.after(&reply(128, 128)).entries, 1024);
    assert_eq!(shared.after(&reply(5, 128)), shared, "a short reply says nothing of what would fit");
    assert_eq!((shared.keeps(&reply(128, 1 << 15)), shared.after(&reply(128, 1 << 15)).entries), (8, 4));
    assert_eq!((shared.keeps(&reply(4, 1 << 22)), shared.after(&reply(4, 1 << 22)).entries), (2, 2));
}
