//! A borrowed view of BSON, for the hot path.
//!
//! The `bson` crate's raw types stop at the first field name or regular expression that is not UTF-8, yet
//! MongoDB stores both. Here names and strings stay bytes, and a value is looked at only when asked for.

mod builder;
mod decimal;
mod framing;
mod value;

pub use self::builder::DocumentBuf;
pub use self::decimal::Decimal;
pub use self::framing::{MAX_DEPTH, Malformed, STACK_BYTES};
pub use self::value::{Decoded, Document, Fields, Kind, Value};
