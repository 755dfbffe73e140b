//! Estimates how much cluster time holds so many bytes of events, from the batches that were read last.
//!
//! A cluster time is a second and a count of the writes within it. Counts start anew each second, so a time is placed
//! within its second by how far the counts of recent seconds went. A bad estimate costs speed and nothing else.

use std::collections::VecDeque;

use crate::event::Timestamp;

const SAMPLES: usize = 8;
/// Fewer batches are a burst, which is over before further cursors could help.
const LEAST_SAMPLES: usize = 3;
const UNSEEN_WRITES: f64 = 65_536.0;

#[derive(Default)]
pub struct Density {
    /// Of consecutive batches.
    samples: VecDeque<Sample>,
    /// The latest second seen, and the highest count in it and in the one seen before.
    second: u32,
    counts: [u32; 2],
}

struct Sample {
    first: Timestamp,
    last: Timestamp,
    bytes: usize,
}

impl Density {
    /// Takes the time and the size of each event in the next batch of a backlog.
    pub fn observe(&mut self, events: impl Iterator<Item = (Timestamp, usize)>) {
        let mut sample = None;
        for (time, bytes) in events {
            if time.seconds != self.second {
                (self.second, self.counts) = (time.seconds, [0, self.counts[0]]);
            }
            self.counts[0] = time.increment;
            let sample = sample.get_or_insert(Sample { first: time, last: time, bytes: 0 });
            (sample.last, sample.bytes) = (time, sample.bytes + bytes);
        }
        self.samples.extend(sample);
        self.samples.drain(..self.samples.len().saturating_sub(SAMPLES));
    }

    /// For a pause in the writes, which would make all that follows it seem sparse.
    pub fn forget_batches(&mut self) {
        self.samples.clear();
    }

    /// A time after `start` by about so many bytes. `None` until enough has been observed, and while all of it has one
    /// time, as in a large transaction.
    pub fn time_after(&self, start: Timestamp, bytes: usize) -> Option<Timestamp> {
        let (first, last) = (self.samples.front()?.first, self.samples.back()?.last);
        let per_second = self.count_of_a_second();
        let place = |time: Timestamp| {
            f64::from(time.seconds - first.seconds) + (f64::from(time.increment) / per_second).min(1.0)
        };
        let observed: usize = self.samples.iter().map(|sample| sample.bytes).sum();
        let end = place(start.max(last)) + (place(last) - place(first)) * bytes as f64 / observed as f64;
        let end = Timestamp::new(first.seconds.saturating_add(end as u32), (end.fract() * per_second) as u32);
        (self.samples.len() >= LEAST_SAMPLES && first < last && end > start.max(last)).then_some(end)
    }

    /// A slice that begins beyond the last write of its second costs one batch. One that runs far longer than it was
    /// meant to is read by one cursor alone, which costs more. So a second that has outgrown the last is taken to go on.
    fn count_of_a_second(&self) -> f64 {
        let [latest, earlier] = self.counts.map(f64::from);
        if latest > 1.5 * earlier { latest + UNSEEN_WRITES } else { latest.max(earlier) + 1.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slice_ends_about_so_many_bytes_on_within_a_second_or_across_many() {
        let observed = |times: Vec<Timestamp>| {
            let mut density = Density::default();
            times.chunks(100).for_each(|batch| density.observe(batch.iter().map(|&time| (time, 10))));
            density
        };
        let at_rate = |per_second: u32, events: u32| {
            observed(Vec::from_iter(
                (0..events).map(|n| Timestamp::new(100 + n / per_second, 1 + n % per_second)),
            ))
        };
        let events_to = |per_second: u32, time: Timestamp| (time.seconds - 100) * per_second + time.increment;
        for (per_second, start) in [(10_000, Timestamp::new(101, 9000)), (2, Timestamp::new(10_000, 1))] {
            let end = at_rate(per_second, 15_000).time_after(start, 50_000).unwrap();
            let events = events_to(per_second, end) - events_to(per_second, start);
            assert!((4900..5100).contains(&events), "{events} at {per_second} a second");
        }
        assert_eq!(at_rate(10, 200).time_after(Timestamp::ZERO, 50_000), None, "a burst");
        assert_eq!(observed(vec![Timestamp::new(100, 1); 900]).time_after(Timestamp::ZERO, 50_000), None);
    }
}
