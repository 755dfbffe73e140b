//! Merges the entries of several shards into one stream, ordered by time and then by shard.
//!
//! Each shard reports the time up to which it has been read. The earliest of those times is the watermark. No entry at
//! or before the watermark can still arrive, so the buffered entries up to the watermark are in their final order.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};

/// Entries of one shard, in order.
pub trait SortedBatch {
    type Time: Ord + Copy;

    fn times(&self) -> &[Self::Time];

    fn bytes(&self) -> usize;
}

pub struct Merge<B: SortedBatch> {
    inputs: Vec<Input<B>>,
}

struct Input<B: SortedBatch> {
    /// Each batch, with the index of its first entry that has not been released.
    batches: VecDeque<(B, usize)>,
    bytes: usize,
    through: B::Time,
}

impl<B: SortedBatch> Merge<B> {
    /// `starts` has, for each shard, the time up to which its entries are not wanted. There must be at least one shard.
    pub fn new(starts: impl IntoIterator<Item = B::Time>) -> Self {
        let input = |through| Input { batches: VecDeque::new(), bytes: 0, through };
        Self { inputs: starts.into_iter().map(input).collect() }
    }

    /// `batch` must have all of the shard's new entries up to `through`. It may begin with entries that were pushed
    /// before.
    pub fn push(&mut self, shard: usize, batch: B, through: B::Time) {
        let input = &mut self.inputs[shard];
        let first = batch.times().partition_point(|&time| time <= input.through);
        input.through = input.through.max(through);
        if first < batch.times().len() {
            input.bytes += batch.bytes();
            input.batches.push_back((batch, first));
        }
    }

    pub fn through(&self, shard: usize) -> B::Time {
        self.inputs[shard].through
    }

    pub fn buffered_bytes(&self, shard: usize) -> usize {
        self.inputs[shard].bytes
    }

    pub fn has_any_after(&self, shard: usize, time: B::Time) -> bool {
        self.inputs[shard]
            .batches
            .back()
            .and_then(|(batch, _)| batch.times().last())
            .is_some_and(|&last| last > time)
    }

    /// The time that all shards have reached.
    pub fn watermark(&self) -> B::Time {
        self.inputs.iter().map(|input| input.through).min().expect("there is a shard")
    }

    /// The entries up to `through` in merged order, each as its shard, its batch and its index in that batch. `through`
    /// must not be later than the watermark.
    pub fn entries(&self, through: B::Time) -> impl Iterator<Item = (usize, &B, usize)> {
        let mut queues = Vec::from_iter(self.inputs.iter().map(|input| input.entries(through).peekable()));
        let heads =
            queues.iter_mut().zip(0..).filter_map(|(queue, shard)| Some(Reverse((queue.peek()?.0, shard))));
        let mut heads = BinaryHeap::from_iter(heads);
        std::iter::from_fn(move || {
            let mut head = heads.peek_mut()?;
            let Reverse((_, shard)) = *head;
            let (_, batch, index) = queues[shard].next()?;
            match queues[shard].peek() {
                Some(&(time, ..)) => *head = Reverse((time, shard)),
                None => drop(PeekMut::pop(head)),
            }
            Some((shard, batch, index))
        })
    }

    /// Frees the entries up to this time.
    pub fn release(&mut self, through: B::Time) {
        for input in &mut self.inputs {
            while let Some((batch, first)) = input.batches.front_mut() {
                *first += batch.times()[*first..].partition_point(|&time| time <= through);
                if *first < batch.times().len() {
                    break;
                }
                input.bytes -= batch.bytes();
                input.batches.pop_front();
            }
        }
    }
}

impl<B: SortedBatch> Input<B> {
    fn entries(&self, through: B::Time) -> impl Iterator<Item = (B::Time, &B, usize)> {
        let all = self.batches.iter().flat_map(|(batch, first)| {
            batch.times().iter().enumerate().skip(*first).map(move |(index, &time)| (time, batch, index))
        });
        all.take_while(move |&(time, ..)| time <= through)
    }
}
