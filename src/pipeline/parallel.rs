//! Shares the encoding of a backlog among threads, with its order kept.
//!
//! The work is cut into slices. The slices of one round are done side by side, and the caller takes all their results
//! before the next round begins. So a round bounds the memory that the results take.

use std::num::NonZero;
use std::sync::LazyLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::raw::STACK_BYTES;

/// Small enough for a slice's result to be still in the CPU's cache when the sink takes it.
const SLICE_BYTES: usize = 256 << 10;
const ROUND_BYTES: usize = 8 * SLICE_BYTES;

/// With more, the threads would only wait for the one that decodes.
const MAX_THREADS: usize = 4;

/// Started by the first backlog. Without it, the caller does all the work.
static THREADS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let count = std::thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let builder = ThreadPoolBuilder::new().num_threads(count).stack_size(STACK_BYTES);
    (count > 1).then(|| builder.thread_name(|_| "encode".to_owned()).build().ok()).flatten()
});

/// `work` is given each slice and its size in bytes. A round is done only when its first result is asked for.
pub fn map_slices<'a, T: Sync, R: Send>(
    mut items: &'a [T],
    size: impl Fn(&T) -> usize,
    work: impl Fn(&'a [T], usize) -> R + Sync,
) -> impl Iterator<Item = R> {
    let rounds = std::iter::from_fn(move || {
        let (mut slices, mut round_bytes) = (Vec::new(), 0);
        while !items.is_empty() && round_bytes < ROUND_BYTES {
            let (slice, bytes) = next_slice(&mut items, &size);
            round_bytes += bytes;
            slices.push((slice, bytes));
        }
        let work = |(slice, bytes)| work(slice, bytes);
        let results: Vec<_> = match (slices.len() > 1).then(|| THREADS.as_ref()).flatten() {
            Some(threads) => threads.install(|| slices.into_par_iter().map(work).collect()),
            None => slices.into_iter().map(work).collect(),
        };
        Some(results).filter(|results| !results.is_empty())
    });
    rounds.flatten()
}

fn next_slice<'a, T>(items: &mut &'a [T], size: impl Fn(&T) -> usize) -> (&'a [T], usize) {
    let (mut count, mut bytes) = (0, 0);
    for size in items.iter().map(size) {
        if count > 0 && bytes + size > SLICE_BYTES {
            break;
        }
        (count, bytes) = (count + 1, bytes + size);
    }
    let slice;
    (slice, *items) = items.split_at(count);
    (slice, bytes)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn results_keep_their_order_and_only_one_round_is_done_ahead() {
        let (items, done) = (Vec::from_iter(0..1000), AtomicUsize::new(0));
        let mut results = map_slices(
            &items,
            |_| 10_000,
            |slice, bytes| (done.fetch_add(bytes, Ordering::Relaxed), slice).1,
        );
        let first = results.next().unwrap();
        assert!((ROUND_BYTES..ROUND_BYTES + SLICE_BYTES).contains(&done.load(Ordering::Relaxed)));
        assert!([first].into_iter().chain(results).flatten().eq(&items));
    }
}
