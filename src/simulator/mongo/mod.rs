//! The model of MongoDB: replica sets with elections and rollbacks, and a sharded cluster of them.

mod collection;
mod collections;
mod ddl;
mod member;
mod model;
mod replica_set;
mod router;
mod writes;

pub use self::collection::{DATABASE, LATEST, Version};
pub use self::collections::{READ_LIMIT, SimCollections};
pub use self::ddl::{
    add_shard, create_collection, drop_collection, migrate_chunk, reload_collection, remove_shard,
    rename_collection,
};
pub use self::model::{ExpectedChange, MongoModel};
pub use self::replica_set::{MemberModel, MemberStatus, ReplicaSetModel};
pub use self::router::discover;
pub use self::writes::Writer;
