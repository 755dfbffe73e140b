//! Connections to MongoDB: clients, the members of replica sets, the shards of a cluster, and small commands.

mod added_shard;
mod apply_ops;
mod catalog;
mod client;
mod clock;
mod collection_uuid;
mod deployment;
mod driver;
mod error;
mod find;
mod heartbeat;
mod hedged;
mod hello;
mod inserts;
mod inventory;
mod lag;
mod majority;
mod member;
mod mongos;
mod monitor;
mod oplog_reads;
mod replica_set;
mod reply;
mod restore;
mod server;
mod sign_in;
mod topology;
mod unsupported;

pub use self::apply_ops::{document_at, name_at};
pub use self::deployment::Deployment;
pub use self::error::{
    CHECK_ADDRESS, INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE,
    UNAUTHORIZED, may_not_read, member_behind, of_shard, refused, unexpected_reply,
};
pub use self::hedged::HedgedReader;
pub use self::hello::{HelloResponse, untested};
pub use self::inserts::logged_inserts;
pub use self::inventory::{Inventory, warn_of_idle_includes};
pub use self::lag::{LagPosition, LagProbe, LagSample, OplogHead, watched_entries};
pub use self::member::{Found, Member, Query, Router, UuidMismatch};
pub use self::mongos::Mongos;
pub use self::oplog_reads::Oldest;
pub use self::replica_set::{ReplicaSet, ServerDescription, no_readable_member};
pub use self::reply::Reply;
pub use self::restore::{has_replaced, reinitiated};
pub use self::server::{Server, max_time_ms};
pub use self::topology::{Shard, Topology};
pub use self::unsupported::{is_of_other_service, other_service};

// For the models in the simulator.
#[cfg(test)]
pub use self::heartbeat::Heartbeat;
