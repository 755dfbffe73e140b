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

pub struct Merge<R: SortedBatch> {
    inlets: Vec<Inlet<R>>,
}

struct Inlet<R: SortedBatch> {
    /// Each with the first of its entries that has yet to go.
    runs: VecDeque<(R, usize)>,
    bytes: usize,
    through: R::Time,
}

impl<R: SortedBatch> Merge<R> {
    /// For each shard, the time up to which its entries are not wanted. There must be a shard.
    pub fn new(starts: impl IntoIterator<Item = R::Time>) -> Self {
        let inlet = |through| Inlet { runs: VecDeque::new(), bytes: 0, through };
        Self { inlets: starts.into_iter().map(inlet).collect() }
    }

    /// `run` has all the shard's entries that are new, up to `through`. It may begin with some that are not.
    pub fn push(&mut self, shard: usize, run: R, through: R::Time) {
        let inlet = &mut self.inlets[shard];
        let first = run.times().partition_point(|&time| time <= inlet.through);
        inlet.through = inlet.through.max(through);
        if first < run.times().len() {
            inlet.bytes += run.bytes();
            inlet.runs.push_back((run, first));
        }
    }

    pub fn through(&self, shard: usize) -> R::Time {
        self.inlets[shard].through
    }

    pub fn buffered_bytes(&self, shard: usize) -> usize {
        self.inlets[shard].bytes
    }

    pub fn has_any_after(&self, shard: usize, time: R::Time) -> bool {
        self.inlets[shard]
            .runs
            .back()
            .and_then(|(run, _)| run.times().last())
            .is_some_and(|&last| last > time)
    }

    /// How far the stream can go.
    pub fn watermark(&self) -> R::Time {
        self.inlets.iter().map(|inlet| inlet.through).min().expect("there is a shard")
    }

    /// Each with its shard, its run and its place there. `through` must not lie beyond the horizon.
    pub fn entries(&self, through: R::Time) -> impl Iterator<Item = (usize, &R, usize)> {
        let mut queues = Vec::from_iter(self.inlets.iter().map(|inlet| inlet.entries(through).peekable()));
        let heads =
            queues.iter_mut().zip(0..).filter_map(|(queue, shard)| Some(Reverse((queue.peek()?.0, shard))));
        let mut heads = BinaryHeap::from_iter(heads);
        std::iter::from_fn(move || {
            let mut head = heads.peek_mut()?;
            let Reverse((_, shard)) = *head;
            let (_, run, place) = queues[shard].next()?;
            match queues[shard].peek() {
                Some(&(time, ..)) => *head = Reverse((time, shard)),
                None => drop(PeekMut::pop(head)),
            }
            Some((shard, run, place))
        })
    }

    /// Lets go of the entries up to this time.
    pub fn release(&mut self, through: R::Time) {
        for inlet in &mut self.inlets {
            while let Some((run, first)) = inlet.runs.front_mut() {
                *first += run.times()[*first..].partition_point(|&time| time <= through);
                if *first < run.times().len() {
                    break;
                }
                inlet.bytes -= run.bytes();
                inlet.runs.pop_front();
            }
        }
    }
}

impl<R: SortedBatch> Inlet<R> {
    fn entries(&self, through: R::Time) -> impl Iterator<Item = (R::Time, &R, usize)> {
        let all = self.runs.iter().flat_map(|(run, first)| {
            run.times().iter().enumerate().skip(*first).map(move |(place, &time)| (time, run, place))
        });
        all.take_while(move |&(time, ..)| time <= through)
    }
}
