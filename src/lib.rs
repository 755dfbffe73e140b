//! Change data capture for MongoDB: optail follows the oplog and publishes change events to Kafka or stdout.
//!
//! The product is the `optail` binary. This library is for programs that consume its events: [`ChangeEvent`] reads
//! one with serde, and [`apply_update`] keeps a copy of a document up to date.
//!
//! ```
//! use optail::{ChangeEvent, apply_update, bson::doc};
//!
//! let line = r#"{
//!     "_id": "697deec000000004-00000000-00000000", "operationType": "update",
//!     "clusterTime": {"$timestamp": {"t": 1769860800, "i": 4}},
//!     "ns": {"db": "shop", "coll": "orders"}, "documentKey": {"_id": 1},
//!     "updateDescription": {"updatedFields": {"items.0.count": 2}, "removedFields": ["note"]}
//! }"#;
//! let mut order = doc! { "_id": 1, "items": [{ "count": 1 }], "note": "urgent" };
//! if let ChangeEvent::Update(_, update) = serde_json::from_str(line)? {
//!     apply_update(&mut order, &update)?;
//! }
//! assert_eq!(order, doc! { "_id": 1, "items": [{ "count": 2 }] });
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![warn(missing_docs)]

#[cfg(test)]
mod architecture;
mod auth;
mod change_stream;
mod check;
mod cli;
mod code;
mod config;
mod consumer;
mod control;
mod daemon;
mod event;
mod failure;
mod format;
mod kafka;
mod matcher;
mod mongo;
mod oplog;
mod order;
mod outbox;
mod pipeline;
mod pool;
mod raw;
mod route;
mod runtime;
mod schema;
#[cfg(test)]
mod simulator;
mod sink;
mod snapshot;
mod source;
mod state;
mod status;
mod store;
mod sweep;
mod telemetry;
#[cfg(test)]
mod testing;
mod verify;

/// The version of `bson` whose types the events hold.
pub use bson;
#[doc(hidden)]
pub use cli::main;
pub use consumer::{
    ApplyError, Change, ChangeEvent, Namespace, TransactionPlace, TruncatedArray, UpdateDescription,
    apply_update,
};
