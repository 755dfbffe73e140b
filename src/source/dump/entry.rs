//! The size limit and the read errors that BSON and JSON dumps share.

use std::io;

/// A document of 16 MiB, and what the server adds to it.
pub const MAX_ENTRY_BYTES: usize = 17 << 20;

/// The text follows "the entry" in a message.
pub fn unreadable(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "is cut off, or this is neither BSON nor UTF-8".to_owned(),
        _ => format!("cannot be read: {error}"),
    }
}
