//! How far away a server is. Every request to a distant server waits long, so there requests are larger, and more of them
//! are under way at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Up to here, as within a cloud's region, the wait is short beside the server's own work on a request.
const NEAR: Duration = Duration::from_millis(3);
/// From here on, the wait is longer than a server's work on a few thousand documents.
const LONGER_THAN_A_BATCH: Duration = Duration::from_millis(10);
/// From here on, sizes stay at what memory allows.
const FAR: Duration = Duration::from_millis(30);

/// The default is that of a near server.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct RoundTrip(pub Duration);

impl RoundTrip {
    pub fn is_near(self) -> bool {
        self.0 <= NEAR
    }

    pub fn is_far(self) -> bool {
        self.0 >= LONGER_THAN_A_BATCH
    }

    /// A size that grows with the round trip, from the one for a near server to the one for a far server.
    pub fn scale(self, [near, far]: [usize; 2]) -> usize {
        let share = (self.0.clamp(NEAR, FAR) - NEAR).div_duration_f64(FAR - NEAR);
        near + (far.saturating_sub(near) as f64 * share) as usize
    }
}

/// The quickest answer so far. Any other may also have waited for a new connection, or for a busy server or CPU.
pub struct QuickestAnswer {
    micros: AtomicU64,
}

impl Default for QuickestAnswer {
    fn default() -> Self {
        Self { micros: u64::MAX.into() }
    }
}

impl QuickestAnswer {
    pub fn note(&self, took: Duration) {
        self.micros.fetch_min(took.as_micros() as u64, Ordering::Relaxed);
    }

    /// A server that has yet to answer counts as near.
    pub fn round_trip(&self) -> RoundTrip {
        match self.micros.load(Ordering::Relaxed) {
            u64::MAX => RoundTrip::default(),
            micros => RoundTrip(Duration::from_micros(micros)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_the_quickest_answer_between_their_two_bounds() {
        let answers = QuickestAnswer::default();
        assert_eq!(answers.round_trip().scale([4, 31]), 4);
        let sizes = [500, 12, 90, 1].map(|millis| {
            answers.note(Duration::from_millis(millis));
            answers.round_trip().scale([40, 315])
        });
        assert_eq!(sizes, [315, 131, 131, 40]);
    }
}
