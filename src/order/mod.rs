//! One stream out of several members, each of which offers the same majority-committed entries.

mod choice;
mod race;

pub use choice::{Candidate, Follow, Role, choose};
pub use race::{Offer, Race};
