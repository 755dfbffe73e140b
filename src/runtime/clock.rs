use std::time::{SystemTime, UNIX_EPOCH};

/// The wall clock, for what is published or stored, and for the ages of topics.
pub fn unix_millis() -> u64 {
    let now = SystemTime::now();
    // The simulator runs several sessions in one real millisecond, and the ids of their sweeps must still ascend.
    #[cfg(test)]
    let now =
        now + tokio::time::Instant::now().into_std().saturating_duration_since(std::time::Instant::now());
    now.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}
