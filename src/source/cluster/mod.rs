//! What a sharded cluster has besides replica sets.

mod clock;
mod news;
mod nudge;
mod router;
pub mod start;

pub use news::News;
pub use nudge::Nudger;
pub use router::Router;
