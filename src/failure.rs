//! The one error type that reaches the operator: what went wrong, and what to do about it.

use std::fmt;
use std::io::ErrorKind;

use serde::{Deserialize, Serialize};

use crate::code::Code;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// What follows from a failure. It is decided once, where the cause is known.
///
/// A daemon sends failures to commands that may be of another version, so the serialized names must not change.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Severity {
    /// A new session resumes from the durable checkpoint.
    #[serde(rename = "Passing")]
    Transient,
    /// Retrying would not help, so the process exits.
    #[serde(rename = "Lasting")]
    Fatal,
    /// MongoDB does not know the account, or it lacks a privilege.
    Denied,
    /// An oplog entry has a form that this release does not know. The change stream can get past it.
    UnknownEntry,
    /// A stored checkpoint cannot be read. Setting one by hand replaces it.
    #[serde(rename = "Damage")]
    Corrupt,
    /// The command line or the settings are wrong.
    Usage,
    /// The stream cannot go on without a gap: its history is gone, or is another deployment's.
    Gap,
    /// Whoever read stdout has gone, as `head` does. That is an end, not an error.
    OutputClosed,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    #[serde(default = "Code::of_another_version")]
    pub code: Code,
    pub severity: Severity,
    pub cause: String,
    pub fix: String,
    /// The subject is boxed to keep every `Result` small.
    pub subject: Option<Box<Subject>>,
}

/// What a failure is about, for the fields of the JSON log.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subject {
    pub ns: Option<String>,
    pub topic: Option<String>,
    pub member: Option<String>,
    pub pattern: Option<String>,
    pub event: Option<String>,
}

impl Failure {
    pub fn new(code: Code, severity: Severity, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { code, severity, cause: cause.into(), fix: fix.into(), subject: None }
    }

    pub fn transient(code: Code, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(code, Severity::Transient, cause, fix)
    }

    pub fn fatal(code: Code, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(code, Severity::Fatal, cause, fix)
    }

    pub fn denied(code: Code, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(code, Severity::Denied, cause, fix)
    }

    pub fn usage(code: Code, cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(code, Severity::Usage, cause, fix)
    }

    pub fn of_stdout(error: std::io::Error) -> Self {
        let severity =
            if error.kind() == ErrorKind::BrokenPipe { Severity::OutputClosed } else { Severity::Fatal };
        Self::new(
            Code::StdoutFailed,
            severity,
            format!("cannot write to stdout: {error}"),
            "make room there and start again; nothing is lost",
        )
    }

    pub fn with_ns(mut self, ns: impl Into<String>) -> Self {
        self.subject.get_or_insert_default().ns = Some(ns.into());
        self
    }

    pub fn with_topic(mut self, topic: impl Into<String>) -> Self {
        self.subject.get_or_insert_default().topic = Some(topic.into());
        self
    }

    pub fn with_member(mut self, member: impl Into<String>) -> Self {
        self.subject.get_or_insert_default().member = Some(member.into());
        self
    }

    pub fn with_pattern(mut self, pattern: impl Into<String>) -> Self {
        self.subject.get_or_insert_default().pattern = Some(pattern.into());
        self
    }

    pub fn with_event(mut self, event: impl Into<String>) -> Self {
        self.subject.get_or_insert_default().event = Some(event.into());
        self
    }

    pub fn subject(&self) -> Subject {
        self.subject.as_deref().cloned().unwrap_or_default()
    }

    pub fn is_transient(&self) -> bool {
        self.severity == Severity::Transient
    }

    pub fn exit_code(&self) -> u8 {
        match self.severity {
            Severity::OutputClosed => 0,
            Severity::Transient
            | Severity::Fatal
            | Severity::Denied
            | Severity::UnknownEntry
            | Severity::Corrupt => 1,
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

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn a_failure_passes_between_versions() {
        let failure = Failure::fatal(Code::TopicMissing, "cause", "fix").with_topic("orders");
        let mut sent = to_value(&failure).unwrap();
        assert_eq!((&sent["severity"], &sent["code"]), (&json!("Lasting"), &json!("topic-missing")));
        assert_eq!(from_value::<Failure>(sent.clone()).unwrap(), failure);

        sent["code"] = json!("yet-to-come");
        for other in [sent, json!({ "severity": "Lasting", "cause": "cause", "fix": "fix" })] {
            assert_eq!(from_value::<Failure>(other).unwrap().code, Code::RequestRejected);
        }
    }
}
