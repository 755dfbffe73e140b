use std::time::{SystemTime, UNIX_EPOCH};

#[cfg(test)]
tokio::task_local! {
    /// The simulator's wall clock: a time in Unix milliseconds, and the virtual instant at which it was that time.
    /// By the real one, several of its sessions would share a millisecond, and their sweeps the same ids.
    pub static SIMULATED_CLOCK: (u64, tokio::time::Instant);
}

/// The wall clock, for what is published or stored, and for the ages of topics.
pub fn unix_millis() -> u64 {
    #[cfg(test)]
    if let Ok((millis, then)) = SIMULATED_CLOCK.try_get() {
        return millis + then.elapsed().as_millis() as u64;
    }
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}
