//! Everything that talks to MongoDB.

mod archive;
mod catalog;
mod chain;
mod cluster;
mod cursor;
mod deployment;
mod error;
mod feeds;
mod images;
mod lane;
mod majority;
mod member;
mod panel;
mod query;
mod reply;
mod roster;
mod sighting;
pub mod snapshot;
mod span;
mod start;
mod tail;
mod topology;

pub use archive::Archive;
pub use catalog::Collection;
pub use chain::Chain;
pub use cluster::News;
pub use cluster::start::last_removal;
pub use deployment::Deployment;
pub use error::{LostHistory, TailError};
pub use feeds::{Feeds, Turn};
pub use images::Origin;
pub use panel::Panel;
use query::OplogQuery;
pub use roster::Roster;
pub use start::{check_history, resolve_start};
pub use topology::{Shard, Topology};
