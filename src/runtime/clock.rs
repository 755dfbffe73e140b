use std::time::{SystemTime, UNIX_EPOCH};

/// The wall clock, for what is published or stored. No decision in the pipeline depends on it.
pub fn unix_millis() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}
