//! Threads, background work, retries, round trips and shutdown, in a form that also runs on the simulator's single thread.

mod background;
mod clock;
mod retry;
mod round_trip;
mod shutdown;
mod threads;

pub use self::background::BackgroundWork;
#[cfg(test)]
pub use self::clock::SIMULATED_CLOCK;
pub use self::clock::unix_millis;
pub use self::retry::{Backoff, Fault, Faults, LogThrottle, Retries, retrying, until_accepted};
pub use self::round_trip::{QuickestAnswer, RoundTrip};
pub use self::shutdown::{Shutdown, ShutdownHandle, listen_for};
pub use self::threads::{blocking, locked, named, on_own_thread, outcome_of};
