//! A checkpoint is trusted only as far as it covers the stream.

mod pool_takeover;
mod scopes;
mod state_directory;
mod takeover;
