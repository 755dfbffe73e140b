//! The public library, for programs that read the `change-event` format.

mod apply;
mod event;

pub use apply::{ApplyError, apply_update};
pub use event::{Change, ChangeEvent, Namespace, TransactionPlace, TruncatedArray, UpdateDescription};
