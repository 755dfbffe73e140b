use std::time::Duration;

use tokio::time::Instant;

const READS_A_SECOND: u32 = 10;

/// Holds all snapshots and sweeps together to `--snapshot-rate`.
pub struct RateLimiter {
    rate: Option<u32>,
    due: Instant,
}

impl RateLimiter {
    pub fn new(rate: Option<u32>) -> Self {
        Self { rate, due: Instant::now() }
    }

    /// How many documents may be read now.
    pub fn allowance(&self) -> u32 {
        match self.rate {
            None => u32::MAX,
            Some(_) if Instant::now() < self.due => 0,
            Some(rate) => rate.div_ceil(READS_A_SECOND),
        }
    }

    pub fn spend(&mut self, documents: u32) {
        let Some(rate) = self.rate else { return };
        // Time lost in a pause is not made up for with a burst.
        let unspent = self.due.elapsed().saturating_sub(Duration::from_secs(1) / READS_A_SECOND);
        self.due += unspent + Duration::from_secs(documents.into()) / rate;
    }
}
