//! Where changes come from: the `Source` seam, and its implementations for a live oplog, for the server's change stream
//! and for a dump.

pub mod change_stream;
mod connector;
pub mod dump;
mod item;
pub mod live;
mod lookup;
mod lost;
pub mod oplog;
mod reader;

pub use self::connector::{Connector, Located, OpenedSource, SourceOptions};
pub use self::item::{ChangeBatch, Gap, Item, Ready, Source};
pub use self::lost::{LostHistory, RolledBack};

// For the models in the simulator.
#[cfg(test)]
pub use self::reader::ClientWrite;
