//! The one error type that reaches the operator: what went wrong, and what to do about it.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// What follows from a failure. It is decided once, where the cause is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Severity {
    /// It may pass: try again from the durable checkpoint.
    Passing,
    /// Nothing is wrong, but the pipeline must be built again.
    Routine,
    Lasting,
    /// MongoDB does not know the account, or it lacks a privilege.
    Denied,
    /// A stored checkpoint cannot be read. Setting one by hand replaces it.
    Damage,
    /// The command line or the settings are wrong.
    Usage,
    /// The stream cannot go on without a gap: its history is gone, or is another deployment's.
    Gap,
    /// Whoever read stdout has gone, as `head` does. That is an end, not an error.
    OutputClosed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub severity: Severity,
    pub cause: String,
    pub fix: String,
}

impl Failure {
    pub fn new(severity: Severity, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { severity, cause: cause.into(), fix: fix.into() }
    }

    pub fn passing(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Severity::Passing, cause, fix)
    }

    pub fn lasting(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Severity::Lasting, cause, fix)
    }

    pub fn denied(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Severity::Denied, cause, fix)
    }

    pub fn usage(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Severity::Usage, cause, fix)
    }

    pub fn of_stdout(error: io::Error) -> Self {
        let severity = if error.kind() == io::ErrorKind::BrokenPipe {
            Severity::OutputClosed
        } else {
            Severity::Lasting
        };
        Self::new(
            severity,
            format!("cannot write to stdout: {error}"),
            "make room there and start again; nothing is lost",
        )
    }

    pub fn may_pass(&self) -> bool {
        matches!(self.severity, Severity::Passing | Severity::Routine)
    }

    pub fn exit_code(&self) -> u8 {
        match self.severity {
            Severity::OutputClosed => 0,
            Severity::Passing
            | Severity::Routine
            | Severity::Lasting
            | Severity::Denied
            | Severity::Damage => 1,
            Severity::Usage => 2,
            Severity::Gap => 3,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  fix: {}", self.cause, self.fix)
    }
}

impl std::error::Error for Failure {}
