//! The command line.

mod check;
mod checkpoint;
mod command;
mod completions;
mod help;
mod json_log;
mod logging;
mod run;
mod schema;
mod snapshot;
mod status;
mod verify;

pub use self::command::main;
