//! One stream from its source to its sink: the loop that owns its state, the stages that the loop calls, and the
//! recovery that every session begins with. It knows its surroundings only through `Source`, `Output` and `Coordinator`.

mod added_shards;
mod changes;
mod collation;
mod coordinator;
mod encode;
mod enriched;
mod fields;
mod filter;
mod gap;
mod heartbeat;
mod images;
mod local_checkpoint;
mod parallel;
mod printed;
mod queue;
mod recovery;
mod resolve;
mod route;
mod scope_change;
mod session;
mod stream_loop;
mod sweeps;
mod transactions;
mod writer;

pub use self::collation::CollationCheck;
pub use self::coordinator::{Coordinator, RepairRequest, Request, Standalone};
pub use self::local_checkpoint::LocalCheckpoint;
pub use self::recovery::unless_corrupt;
pub use self::resolve::SchemaResolver;
pub use self::scope_change::{checkpoint_to_resume, fresh_start};
pub use self::session::{Pipeline, run_session};
pub use self::stream_loop::{Exit, SessionStart};
pub use self::writer::{Checkpoints, SinkWriter};
