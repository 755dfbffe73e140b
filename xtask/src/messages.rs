//! What optail reports, found by code, so that a message can be reworded without a change to any test.
//!
//! A lookup takes a code from docs/codes.md, and the facts that the same message must contain: names, flags, numbers.
//! Where either of two codes is right, as when timing decides, write `"one|other"`.

use std::fmt;

use anyhow::{Result, ensure};
use serde_json::Value;

const DOCUMENTED_CODES: &str = include_str!("../../docs/codes.md");
/// What precedes the code in a log line, in the final error, and in a line of `optail check`.
const CODE_MARKERS: [&str; 3] = [" code=", "\n  code: ", "; code: "];
const LOG_LEVELS: [&str; 5] = ["ERROR ", "WARN ", "INFO ", "DEBUG ", "TRACE "];
const OTHER_LEVELS: [&str; 4] = ["error: ", "ok ", "warning ", "failure "];

/// A line of the log or of `optail check`, or all the lines of the error that ends the process.
pub struct Message {
    /// It begins with the level, and has neither the time nor the code.
    pub text: String,
    /// Debug lines, and the `ok` lines of `optail check`, have none.
    code: Option<String>,
}

impl Message {
    /// A code that is not documented is an error, or a mistyped one would let a negative check pass for ever.
    pub fn is(&self, code: &str) -> Result<bool> {
        ensure_documented(code)?;
        Ok(code.split('|').any(|code| self.code.as_deref() == Some(code)))
    }

    pub fn has(&self, facts: &[&str]) -> bool {
        facts.iter().all(|fact| self.text.contains(fact))
    }

    fn of_json(line: &str) -> Option<Self> {
        let line: Value = serde_json::from_str(line).ok()?;
        let text = format!("{} {}", line["level"].as_str()?.to_uppercase(), line["message"].as_str()?);
        Some(Self { text, code: line["code"].as_str().map(str::to_owned) })
    }

    fn take_code(&mut self) {
        let is_code = |word: &str| word.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'-');
        let mut splits = CODE_MARKERS.iter().filter_map(|marker| self.text.rsplit_once(marker));
        if let Some((text, code)) = splits.find(|(_, code)| is_code(code)) {
            *self = Self { text: text.to_owned(), code: Some(code.to_owned()) };
        }
    }
}

pub struct Messages(Vec<Message>);

impl Messages {
    pub fn parse(printed: &str) -> Self {
        let mut messages = Vec::<Message>::new();
        for line in printed.lines() {
            if let Some(message) = Message::of_json(line) {
                messages.push(message);
                continue;
            }
            let start = start_of_message(line);
            match messages.last_mut().filter(|last| start.is_none() && last.code.is_none()) {
                Some(unfinished) => unfinished.text.extend(["\n", line]),
                None => messages.push(Message { text: start.unwrap_or(line).to_owned(), code: None }),
            }
            messages.last_mut().into_iter().for_each(Message::take_code);
        }
        Self(messages)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Message> {
        self.0.iter()
    }

    /// Those whose text begins with this level, such as `WARN`, `error:` or `failure`.
    pub fn at_level(mut self, level: &str) -> Self {
        self.0.retain(|message| message.text.starts_with(level));
        self
    }

    /// Those that have this code and all these facts.
    pub fn matching(self, code: &str, facts: &[&str]) -> Result<Vec<Message>> {
        ensure_documented(code)?;
        let is_match = |message: &Message| message.has(facts) && message.is(code).is_ok_and(|is| is);
        Ok(self.0.into_iter().filter(is_match).collect())
    }

    pub fn require(self, code: &str, facts: &[&str]) -> Result<()> {
        ensure!(!self.matching(code, facts)?.is_empty(), "expected {}", Wanted(code, facts));
        Ok(())
    }
}

/// A code and its facts, as a failed test shows them.
pub(crate) struct Wanted<'a>(pub &'a str, pub &'a [&'a str]);

impl fmt::Display for Wanted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the code {} with {:?}", self.0, self.1)
    }
}

/// The line from its level on, unless it continues a message.
fn start_of_message(line: &str) -> Option<&str> {
    let opens_with = |text: &str, levels: &[&str]| levels.iter().any(|level| text.starts_with(level));
    let after_time = line.split_once(' ').map(|(_, rest)| rest.trim_start());
    after_time
        .filter(|rest| opens_with(rest, &LOG_LEVELS))
        .or(opens_with(line, &OTHER_LEVELS).then_some(line))
}

fn ensure_documented(codes: &str) -> Result<()> {
    for code in codes.split('|') {
        ensure!(DOCUMENTED_CODES.contains(&format!("\n| `{code}` |")), "docs/codes.md has no code {code:?}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    const PRINTED: &str = "\
2026-01-01T00:00:00Z  WARN no member of rs0 answers code=mongodb-unreachable
2026-01-01T00:00:01Z DEBUG about shop.orders
{\"level\":\"info\",\"message\":\"created crm\",\"code\":\"topic-created\"}
failure  no topic shop; fix: create it; code: topic-missing
error: the oplog starts at 7:1
  fix: use --on-history-lost
  code: history-lost
";

    fn count(code: &str, facts: &[&str]) -> usize {
        Messages::parse(PRINTED).matching(code, facts).unwrap().len()
    }

    #[test]
    fn each_form_of_message_is_found_by_its_code() {
        assert_eq!(count("mongodb-unreachable", &["WARN", "rs0"]), 1);
        assert_eq!(count("topic-missing", &["shop"]), 1);
        assert_eq!(count("topic-created", &["INFO", "crm"]), 1);
        assert_eq!(count("history-lost", &["7:1", "--on-history-lost"]), 1);
        assert_eq!(count("history-lost|topic-missing|stopped", &[]), 2);
    }

    #[test]
    fn a_fact_counts_only_in_the_text_of_the_same_message() {
        for fact in ["shop.orders", "7:1", "unreachable", "2026"] {
            assert_eq!(count("mongodb-unreachable", &[fact]), 0, "{fact}");
        }
    }

    #[test]
    fn an_undocumented_code_is_an_error_even_in_an_empty_log() {
        for code in ["history-lots", "history", "stopped|stoped", ""] {
            assert!(Messages::parse("").matching(code, &[]).is_err(), "{code}");
        }
    }
}
