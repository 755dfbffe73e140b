//! The consumer group through which the daemons of a pool share slots.

mod members;
mod membership;

pub use self::members::{GroupMember, list_members};
pub use self::membership::{Group, Lease};
