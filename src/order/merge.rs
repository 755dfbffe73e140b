//! The entries of several shards as one stream, by time and then by shard.
//!
//! Each shard says how far it has been read. Up to the least of those times nothing can still come, so all that is in
//! hand up to there can go.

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
    /// Each with the first of its entries that has yet to go.
    batches: VecDeque<(B, usize)>,
    bytes: usize,
    through: B::Time,
}

impl<B: SortedBatch> Merge<B> {
    /// For each shard, the time up to which its entries are not wanted. There must be a shard.
    pub fn new(starts: impl IntoIterator<Item = B::Time>) -> Self {
        let input = |through| Input { batches: VecDeque::new(), bytes: 0, through };
        Self { inputs: starts.into_iter().map(input).collect() }
    }

    /// `run` has all the shard's entries that are new, up to `through`. It may begin with some that are not.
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

    /// How far the stream can go.
    pub fn watermark(&self) -> B::Time {
        self.inputs.iter().map(|input| input.through).min().expect("there is a shard")
    }

    /// Each with its shard, its run and its place there. `through` must not lie beyond the horizon.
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

    /// Lets go of the entries up to this time.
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
