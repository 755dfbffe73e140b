//! The programs that optail must be able to stand in for, or to feed.

mod debezium;
mod sink_connector;

pub use debezium::{Debezium, PeerRecord};
pub use sink_connector::SinkConnector;
