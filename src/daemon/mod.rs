//! Chooses the source, the output and the coordinator for `optail run` and `optail replay`, and connects them.

mod connect;
mod preflight;
mod reload;
mod replay;
mod rolling;

pub use self::connect::Daemon;
pub use self::preflight::check_rules;
pub use self::reload::Reloader;
pub use self::replay::replay;
