//! The programs that optail must be able to stand in for, or to feed.

mod connect;
mod debezium;
mod engine;
mod properties;

pub use connect::Connect;
pub use debezium::{Debezium, PeerRecord};
pub use engine::Engine;
pub use properties::Properties;

pub use crate::servers::install::Jvm;

/// Fetches Debezium and MongoDB's connector, which no quick test needs.
pub fn install_all() -> anyhow::Result<()> {
    debezium::libs()?;
    connect::mongodb_libs().map(drop)
}
