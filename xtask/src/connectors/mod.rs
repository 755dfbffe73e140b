//! Third-party connectors, which optail must be able to replace or to feed.

mod connect;
mod debezium;
mod engine;
mod properties;

pub use connect::Connect;
pub use debezium::{ConnectorRecord, Debezium};
pub use engine::Engine;
pub use properties::Properties;

pub use crate::servers::install::Jvm;

/// Fetches the JDBC sink, which a quick test runs.
pub fn install_jdbc_sink() -> anyhow::Result<()> {
    connect::jdbc_sink_libs().map(drop)
}

/// Fetches Debezium and MongoDB's connector, which no quick test needs.
pub fn install_all() -> anyhow::Result<()> {
    debezium::libs()?;
    connect::mongodb_libs().map(drop)
}
