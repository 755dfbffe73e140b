//! optail's own merge and its memory budget for each shard, on more shards than one machine can run.

// Neither is public, and neither uses the rest of optail.
#[path = "../../../src/order/budget.rs"]
mod budget;
#[expect(dead_code, reason = "the benchmark has no use for positions")]
#[path = "../../../src/order/merge.rs"]
mod order;

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use self::budget::BatchBudget;
use self::order::{Merge, SortedBatch};
use super::MEGABYTE;
use super::race::{Sample, race};
use super::report::Report;

const ENTRIES: i64 = 20_000_000;
/// Of each entry, for a million at a time. Every shard's entries grow or shrink at once, which is the worst case.
const ENTRY_BYTES: [usize; 4] = [600, 100, 16_000, 600];

/// Two replies from each shard, and half of one gathered.
const BUDGET_MEGABYTES: f64 = 84.0;

/// The times of a reply's entries, and its size.
struct Reply(Vec<u64>, usize);

impl SortedBatch for Reply {
    type Time = u64;

    fn times(&self) -> &[u64] {
        &self.0
    }

    fn bytes(&self) -> usize {
        self.1
    }
}

/// A shard with an endless backlog. Like a tail, it has its next reply ready.
struct Shard {
    budget: BatchBudget,
    next: Reply,
}

impl Shard {
    fn fetch(&mut self, rng: &mut StdRng, entry_bytes: usize) -> Reply {
        let ends = Vec::from_iter((1..=self.budget.entries).map(|count| count * entry_bytes));
        let kept = self.budget.keeps(&ends);
        self.budget = self.budget.after(&ends);
        let step = |time: &mut u64, _| {
            *time += rng.random_range(1..200);
            Some(*time)
        };
        let times = (0..kept).scan(self.next.0[self.next.0.len() - 1], step).collect();
        std::mem::replace(&mut self.next, Reply(times, ends[kept - 1]))
    }
}

/// Returns the most bytes of replies that were held at once.
fn simulate(count: usize) -> Result<usize> {
    let (mut rng, mut merge) = (StdRng::seed_from_u64(1), Merge::<Reply>::new(vec![0; count]));
    let mut shards = Vec::from_iter(
        (0..count).map(|_| Shard { budget: BatchBudget::among(count), next: Reply(vec![0], 0) }),
    );
    let (mut merged, mut last, mut peak) = (0, (0, 0), 0);
    while merged < ENTRIES {
        let entry_bytes = ENTRY_BYTES[merged as usize / 1_000_000 % ENTRY_BYTES.len()];
        let mut held = 0;
        for (number, shard) in shards.iter_mut().enumerate() {
            while shard.budget.has_room_beside(merge.buffered_bytes(number)) {
                let reply = shard.fetch(&mut rng, entry_bytes);
                let through = reply.0[reply.0.len() - 1];
                merge.push(number, reply, through);
            }
            held += merge.buffered_bytes(number) + shard.next.1;
        }
        peak = peak.max(held);
        for (shard, reply, place) in merge.entries(merge.watermark()) {
            ensure!(std::mem::replace(&mut last, (reply.0[place], shard)) < last, "an entry is out of order");
            merged += 1;
        }
        merge.release(merge.watermark());
    }
    Ok(peak)
}

pub fn run(report: &mut Report) -> Result<()> {
    for count in [2, 100, 1000] {
        let name = format!("the merge of {count} simulated shards");
        race(&[], [(&name, &|_| Sample::of(ENTRIES, || simulate(count).map(drop)))])?;
        report.at_most(
            "and the MB of replies that it holds",
            simulate(count)? as f64 / MEGABYTE,
            BUDGET_MEGABYTES,
        );
    }
    Ok(())
}
