//! From the events of the server's change stream to optail's own. Bytes in, events out: no I/O, and no panic whatever
//! the bytes.

mod decode;
mod description;
mod fragments;
mod moves;
mod tenant;
#[cfg(test)]
mod tests;
mod token;

pub use self::decode::ServerEvent;
pub use self::description::{DescribedUpdate, Edit};
pub use self::fragments::Fragments;
pub use self::moves::{Fate, TransactionWrite, TransactionWrites};
pub use self::tenant::without_tenant_prefix;
pub use self::token::ResumeToken;
