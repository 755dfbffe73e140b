//! What a sharded cluster has besides replica sets.

mod clock;
mod nudge;
mod router;
pub mod start;

pub use nudge::Nudger;
pub use router::Router;
