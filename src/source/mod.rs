//! Everything that talks to MongoDB.

mod catalog;
mod chain;
mod cursor;
mod error;
mod images;
mod lane;
mod majority;
mod member;
mod panel;
mod query;
mod reply;
mod roster;
mod sighting;
pub mod snapshot;
mod start;
mod tail;

pub use catalog::{Collection, visible_collections};
pub use chain::Chain;
pub use cursor::Span;
pub use error::{LostHistory, TailError};
pub use images::Origin;
pub use panel::Panel;
pub use query::OplogQuery;
pub use roster::Roster;
pub use start::{check_history, last_write, resolve_start};
pub use tail::Tail;
