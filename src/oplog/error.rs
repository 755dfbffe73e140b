//! Why an oplog entry cannot be decoded.

use crate::raw::Malformed;

/// Every path repeats the names above it, so a small diff can describe gigabytes of them.
pub const MAX_PATH_BYTES: usize = 64 << 20;

/// Why an entry was not understood. It never holds a document's contents.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("its `{0}` is missing or has an unexpected type")]
    Field(&'static str),
    #[error("it has the field {0:?}, which is unknown or has an unknown value")]
    UnknownField(String),
    #[error("it has the unknown op type {0:?}")]
    UnknownOp(String),
    #[error("it has the unknown command {0:?}")]
    UnknownCommand(String),
    #[error("its command {0:?} adds or removes documents without naming them")]
    UnnamedDocuments(String),
    #[error("its update has an unknown form, at {0:?}")]
    UnknownUpdate(String),
    #[error("the paths that it updates add up to more than {} MiB", MAX_PATH_BYTES >> 20)]
    PathsTooLong,
    #[error("its update does not fit the document's pre-image")]
    DiffDoesNotFit,
}

impl DecodeError {
    /// Whether a later server may mean something by the entry, which its change stream would then show.
    pub fn is_of_unknown_form(&self) -> bool {
        use DecodeError::{Field, UnknownCommand, UnknownField, UnknownOp, UnknownUpdate};
        matches!(self, Field(_) | UnknownField(_) | UnknownOp(_) | UnknownCommand(_) | UnknownUpdate(_))
    }
}

/// The start of a name, for an error message.
pub fn excerpt(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(40)]).into_owned()
}
