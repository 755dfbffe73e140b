//! Has a producer wait for its first record in a partition to be confirmed, before it sends a second one there.
//!
//! A broker that knows nothing of a producer in a partition takes any sequence number from it. So if the first batch
//! fails, as it does while the partition is still being created, the second is written all the same, and librdkafka
//! concludes that both were. To send the first again would be too late for consumers who drop repeats by their ids.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

/// A broker forgets a producer that is silent in a partition, by default after a day.
const MAX_SILENCE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct FirstRecords {
    by_topic: HashMap<String, HashMap<i32, PartitionUse>>,
    /// The number of topics at which the silent ones are next removed.
    prune_at: usize,
    flushes: u64,
}

struct PartitionUse {
    /// How many flushes there had been when its first record was sent.
    flushes_before: u64,
    last_sent: Instant,
}

impl FirstRecords {
    /// Call this before each record. Returns whether the producer must flush first.
    pub fn note_record(&mut self, topic: &str, partition: i32, now: Instant) -> bool {
        let known = self.by_topic.get_mut(topic).and_then(|partitions| partitions.get_mut(&partition));
        if let Some(known) = known.filter(|known| now - known.last_sent < MAX_SILENCE) {
            known.last_sent = now;
            return known.flushes_before == self.flushes;
        }
        // The silent ones count as unknown anyway, and topics with ever new names must not fill the memory.
        if self.by_topic.len() >= self.prune_at {
            let is_in_use = |it: &PartitionUse| now - it.last_sent < MAX_SILENCE;
            self.by_topic.retain(|_, partitions| partitions.values().any(is_in_use));
            self.prune_at = 2 * self.by_topic.len() + 1;
        }
        let first = PartitionUse { flushes_before: self.flushes, last_sent: now };
        self.by_topic.entry(topic.to_owned()).or_default().insert(partition, first);
        false
    }

    pub fn note_flush(&mut self) {
        self.flushes += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_flush_serves_all_partitions_until_one_has_long_been_silent() {
        let (mut first, now) = (FirstRecords::default(), Instant::now());
        let places = [("a", 0), ("a", 1), ("b", 0), ("a", 0)];
        assert_eq!(places.map(|(topic, at)| first.note_record(topic, at, now)), [false, false, false, true]);
        first.note_flush();
        assert_eq!(places.map(|(topic, at)| first.note_record(topic, at, now)), [false; 4]);
        assert_eq!([(); 2].map(|()| first.note_record("a", 1, now + MAX_SILENCE)), [false, true]);
        for minute in 20..1000 {
            first.note_record(&minute.to_string(), 0, now + Duration::from_secs(60 * minute));
        }
        assert!(first.by_topic.len() < 25);
    }
}
