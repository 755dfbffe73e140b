//! Everything that talks to MongoDB.

mod chain;
mod cursor;
mod error;
mod lane;
mod majority;
mod member;
mod query;
mod roster;
mod sighting;
mod start;
mod tail;

pub use chain::Chain;
pub use cursor::Span;
pub use error::{LostHistory, TailError};
pub use query::OplogQuery;
pub use roster::Roster;
pub use start::{check_history, last_write, resolve_start};
pub use tail::Tail;
