//! Where an output keeps the schemas of its rows. `kafka/checkpoint/schemas.rs` provides it.

use super::records::Destination;
use crate::failure::Result;
use crate::format::row::RowSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// For a command that must change nothing.
    ReadOnly,
    ReadWrite,
}

/// A log of additions to schemas, which any number of daemons append to. Each reads the same additions in the same order,
/// and [`RowSchema::extend`] lets the earlier of two win, so they agree without a lock. The methods block.
///
/// A schema goes by the [unique name](Destination::unique_name) of its topic.
pub trait SchemaLog: Send {
    /// Reads to the end of the log.
    fn catch_up(&mut self) -> Result<()>;

    /// As of the last [`catch_up`](Self::catch_up).
    fn schema(&self, name: &str) -> Option<&RowSchema>;

    /// Returns once the additions are durable.
    fn append(&mut self, additions: &[(&str, RowSchema)]) -> Result<()>;

    /// The topic that the sink writes to. With write access, one that is missing is created, which settles its name.
    fn topic_of(&mut self, destination: &Destination) -> Result<String>;
}
