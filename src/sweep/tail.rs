//! Follows a shared topic from where its reading ended, to learn which keys have been written since.
//!
//! A lookup shows whether the swept collection has a key, but not whether another collection or stream has meanwhile put
//! a document of its own under that key. A tombstone would delete that document.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tracing::debug;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::failure::Result;
use crate::runtime::{on_own_thread, unix_millis};
use crate::sink::{EndOffsets, ReadBack};

/// The tail is also read when nobody asks, so that the stream never waits for a long one.
const INTERVAL: Duration = Duration::from_millis(500);
/// With a million keys in 8 MB, about one other key in 10,000 seems to be among them.
const FILTER_WORDS: usize = 1 << 20;

/// The following ends when the last clone is dropped.
#[derive(Clone)]
pub struct TopicTail {
    written: Arc<BloomFilter>,
    /// Each is answered once the topic has been read to an end that it had after the request.
    requests: mpsc::Sender<oneshot::Sender<()>>,
}

impl TopicTail {
    /// Returns once it has caught up.
    pub async fn follow(read_back: Arc<dyn ReadBack>, topic: String, mut offsets: EndOffsets) -> Self {
        let (requests, mut received) = mpsc::channel(1);
        let tail = Self { written: Arc::new(BloomFilter::new(unix_millis())), requests };
        let written = Arc::clone(&tail.written);
        on_own_thread(move || async move {
            let follow = async {
                let topics = read_back.reader()?;
                while let Some(request) = timeout(INTERVAL, received.recv()).await.transpose() {
                    topics.read_tail(&topic, &mut offsets, &mut |record| {
                        if !record.value.is_empty() {
                            written.insert(record.partition, record.key);
                        }
                        Ok(())
                    })?;
                    request.into_iter().for_each(|caught_up: oneshot::Sender<()>| _ = caught_up.send(()));
                }
                Result::<()>::Ok(())
            };
            if let Err(failure) = follow.await {
                debug!("cannot follow topic {topic}, so it will be read again: {}", failure.cause);
            }
        });
        tail.catch_up().await;
        tail
    }

    /// For each record key, whether it may have been written to one of its partitions. All may, if the tail cannot be
    /// read.
    pub async fn may_have(&self, keys: impl Iterator<Item = (&[u8], &[i32])>) -> Vec<bool> {
        let has_caught_up = self.catch_up().await;
        let is_written =
            |key, partitions: &[i32]| partitions.iter().any(|&it| self.written.may_have(it, key));
        keys.map(|(key, partitions)| !has_caught_up || is_written(key, partitions)).collect()
    }

    async fn catch_up(&self) -> bool {
        let (request, caught_up) = oneshot::channel();
        self.requests.send(request).await.is_ok() && caught_up.await.is_ok()
    }
}

/// A set of keys in fixed memory. A false hit only costs another reading of the topic, whose filter has another seed.
struct BloomFilter {
    words: Box<[AtomicU64]>,
    seed: u64,
}

impl BloomFilter {
    fn new(seed: u64) -> Self {
        Self { words: std::iter::repeat_with(AtomicU64::default).take(FILTER_WORDS).collect(), seed }
    }

    fn insert(&self, partition: i32, key: &[u8]) {
        self.bits(partition, key).iter().for_each(|(word, bit)| _ = word.fetch_or(*bit, Relaxed));
    }

    fn may_have(&self, partition: i32, key: &[u8]) -> bool {
        self.bits(partition, key).iter().all(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    fn bits(&self, partition: i32, key: &[u8]) -> [(&AtomicU64, u64); 3] {
        let hash = xxh3_128_with_seed(key, self.seed.wrapping_add_signed(partition.into()));
        [0, 32, 64].map(|shift| {
            let place = (hash >> shift) as u32 as usize;
            (&self.words[place / 64 % FILTER_WORDS], 1 << (place % 64))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_misses_no_key_and_tells_partitions_apart() {
        let (filter, keys) = (BloomFilter::new(7), || (0..100_000_u32).map(u32::to_be_bytes));
        keys().for_each(|key| filter.insert(1, &key));
        assert!(keys().all(|key| filter.may_have(1, &key)));
        assert!(keys().filter(|key| filter.may_have(2, key)).count() < 3);
    }
}
