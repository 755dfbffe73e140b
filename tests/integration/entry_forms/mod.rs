//! Forms of oplog entries: each is known, or stops the stream.

mod client_apply_ops;
mod equal_paths;
mod feature_flags;
mod unreleased;
