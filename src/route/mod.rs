//! Which events are wanted, and where they go.

mod filter;
mod topic;

pub use filter::{Filter, Pattern};
pub use topic::{TopicTemplate, Topics, is_legal_topic, with_suffix};
