//! How much to read, and when.

use std::time::{Duration, Instant};

use crate::event::Timestamp;
use crate::retry::{Backoff, Fault, LogThrottle};
use crate::source::snapshot::Chunk;

/// A chunk is one batch. This bounds it both as read and as formatted.
const CHUNK_BYTES: usize = 4 << 20;
const FIRST_CHUNK_DOCUMENTS: u32 = 64;
const MAX_CHUNK_DOCUMENTS: u32 = 5000;
/// Changes wait for each chunk, so reads from a slow disk are kept short.
const CHUNK_TIME: Duration = Duration::from_millis(200);

/// To start a copy again takes about this long for each document so far, so its member is worth as long a wait.
const TIME_A_DOCUMENT: Duration = Duration::from_micros(5);
const SHORTEST_WAIT_FOR_A_MEMBER: Duration = Duration::from_secs(10);
/// A member that lags is absent on and off. After this long without that, an absence is a new one.
const TIME_BETWEEN_ABSENCES: Duration = Duration::from_secs(60);

const ROUNDS_A_SECOND_WHEN_PACED: u32 = 10;

/// How one copy has been going in this attempt.
#[derive(Default)]
pub struct Effort {
    pub is_planning: bool,
    pub formatted_bytes_each: usize,
    limit: Option<u32>,
    /// The time as of which it was last read.
    pub read_at: Option<Timestamp>,
    /// At this time, its next document is in a transaction that is still open.
    blocked_at: Option<Timestamp>,
    pub trouble: Trouble,
}

/// Since the last read that went well.
#[derive(Default)]
pub struct Trouble {
    pub misses: u32,
    pub reminder: LogThrottle,
    /// Keeps the daemon from being ready, once the misses are more than a hiccup.
    pub fault: Option<Fault>,
    backoff: Backoff,
    rests_until: Option<Instant>,
    /// When the member of a natural scan was first and last found absent.
    absence: Option<(Instant, Instant)>,
    /// Each time that the collection was not found, the member's last write.
    not_found_at: Vec<Timestamp>,
}

impl Effort {
    pub fn limit(&self) -> u32 {
        self.limit.unwrap_or(FIRST_CHUNK_DOCUMENTS)
    }

    pub fn is_ready_at(&self, time: Timestamp) -> bool {
        !self.is_planning
            && self.blocked_at != Some(time)
            && self.trouble.rests_until.is_none_or(|until| until <= Instant::now())
            && self.trouble.not_found_at.last().is_none_or(|&by| by <= time)
    }

    /// A read as of `time` could not be used beyond this many documents.
    pub fn stop_short(&mut self, usable: u32, time: Timestamp) {
        self.blocked_at = (usable == 0 || usable >= self.limit()).then_some(time).or(self.blocked_at);
        self.limit = Some(usable.clamp(1, self.limit()));
    }

    pub fn learn_from(&mut self, chunk: &Chunk) {
        self.trouble = Trouble::default();
        let Some(bytes_each) = chunk.bytes().checked_div(chunk.count as usize) else { return };
        let by_size = (CHUNK_BYTES / bytes_each.max(self.formatted_bytes_each)).max(1) as u32;
        let by_time = (f64::from(chunk.count) * CHUNK_TIME.div_duration_f64(chunk.took)) as u32;
        let by_growth = MAX_CHUNK_DOCUMENTS.min(4 * self.limit());
        self.limit = Some(by_size.min(by_growth).min(by_time.max(FIRST_CHUNK_DOCUMENTS)));
    }
}

impl Trouble {
    pub fn rest(&mut self) {
        self.misses += 1;
        self.rests_until = Some(Instant::now() + self.backoff.next_pause());
    }

    pub fn not_found(&mut self, by: Timestamp) {
        self.not_found_at.push(by);
    }

    /// Usually the stream brings the drop or the rename first. A second look is for one that was rolled back.
    pub fn is_gone_at(&self, time: Timestamp) -> bool {
        matches!(self.not_found_at[..], [_, .., by] if by <= time)
    }

    pub fn member_has_answered(&mut self) {
        self.absence = None;
    }

    pub fn has_waited_enough_for_member(&mut self, copied: u64, now: Instant) -> bool {
        let worth = SHORTEST_WAIT_FOR_A_MEMBER + TIME_A_DOCUMENT.mul_f64(copied as f64);
        let ongoing = self.absence.filter(|&(_, last)| now - last < TIME_BETWEEN_ABSENCES);
        let first = ongoing.map_or(now, |(first, _)| first);
        self.absence = Some((first, now));
        now - first > worth
    }
}

/// Holds all copies together to `--snapshot-rate`.
pub struct Pace {
    rate: Option<u32>,
    due: Instant,
}

impl Pace {
    pub fn new(rate: Option<u32>) -> Self {
        Self { rate, due: Instant::now() }
    }

    /// How many documents a round may read now.
    pub fn allowance(&self) -> u32 {
        match self.rate {
            None => u32::MAX,
            Some(_) if Instant::now() < self.due => 0,
            Some(rate) => rate.div_ceil(ROUNDS_A_SECOND_WHEN_PACED),
        }
    }

    pub fn spend(&mut self, documents: u32) {
        let Some(rate) = self.rate else { return };
        // Time lost in a pause is not made up for with a burst.
        let unspent = self.due.elapsed().saturating_sub(Duration::from_secs(1) / ROUNDS_A_SECOND_WHEN_PACED);
        self.due += unspent + Duration::from_secs(documents.into()) / rate;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_for_a_member_starts_again_once_it_has_been_back_for_long() {
        let (mut trouble, start) = (Trouble::default(), Instant::now());
        let gives_up = [0, 9, 100, 109, 111]
            .map(|second| trouble.has_waited_enough_for_member(0, start + Duration::from_secs(second)));
        assert_eq!(gives_up, [false, false, false, false, true]);
    }
}
