//! Findings, one to a line, and what they add up to.

use crate::code::Code;
use crate::failure::{Failure, Result, Severity};

const NAMES_SHOWN: usize = 5;

pub struct Report {
    print: Box<dyn FnMut(&str)>,
    failures: Vec<Failure>,
    warnings: Vec<(Code, String)>,
}

impl Report {
    /// Each line is printed as soon as it is known.
    pub fn new(print: impl FnMut(&str) + 'static) -> Self {
        Self { print: Box::new(print), failures: Vec::new(), warnings: Vec::new() }
    }

    pub fn verdict(self) -> Result<()> {
        let Some(first) = self.failures.first() else { return Ok(()) };
        Err(Failure::new(
            Code::CheckFailed,
            first.severity,
            format!("`optail run` would not work: {}", counted(self.failures.len(), "failure")),
            "fix each line that starts with `failure`, from the top",
        ))
    }

    pub fn first_failure(self) -> Option<Failure> {
        self.failures.into_iter().next()
    }

    /// Each with its fix.
    pub fn warnings(&self, wanted: Code) -> impl Iterator<Item = &str> {
        self.warnings.iter().filter(move |(code, _)| *code == wanted).map(|(_, text)| text.as_str())
    }

    pub(super) fn ok(&mut self, fact: &str) {
        self.line("ok", fact);
    }

    pub(super) fn warn(&mut self, code: Code, cause: &str, fix: &str) {
        self.line("warning", &format!("{cause}; fix: {fix}; code: {code}"));
        self.warnings.push((code, format!("{cause}; {fix}")));
    }

    /// Several steps can meet the same failure, which is reported once.
    pub(super) fn fail(&mut self, failure: Failure) {
        if !self.failures.contains(&failure) {
            self.line("failure", &format!("{}; fix: {}; code: {}", failure.cause, failure.fix, failure.code));
            self.failures.push(failure);
        }
    }

    pub(super) fn require<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|failure| self.fail(failure)).ok()
    }

    /// For what stops the stream only under some settings.
    pub(super) fn fail_if(&mut self, stops: bool, failure: Failure) {
        if stops { self.fail(failure) } else { self.warn(failure.code, &failure.cause, &failure.fix) }
    }

    pub(super) fn has_failed_with(&self, severity: Severity) -> bool {
        self.failures.iter().any(|failure| failure.severity == severity)
    }

    /// A path or a server's message must not be able to pose as another finding.
    fn line(&mut self, level: &str, text: &str) {
        let mut line = format!("{level:<8} ");
        for character in text.chars() {
            if character.is_control() { line.extend(character.escape_debug()) } else { line.push(character) }
        }
        (self.print)(&line);
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few, quoted.
pub fn listed(names: &[impl AsRef<str>]) -> String {
    let shown = Vec::from_iter(names.iter().take(NAMES_SHOWN).map(|name| format!("{:?}", name.as_ref())));
    match names.len() - shown.len() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
