//! Fetches documents as they are now, for any live source.
//!
//! Every read waits until the member has majority-committed the last change that it is for. So a document is never
//! older than its change, and never one that could be rolled back.

mod by_key;
mod by_uuid;
mod grouped;

pub use self::by_key::look_up;
pub use self::by_uuid::{DocumentReader, KnownDrops};
pub use self::grouped::{aligned, by_group, by_id, id_of};
