//! `optail check`.

use std::io::Write;

use tracing::{Level, warn};

use crate::check::{self, Report};
use crate::code::Code;
use crate::config::Settings;
use crate::failure::Result;

pub async fn print_findings(mut settings: Settings) -> Result<()> {
    // If stdout is closed, the exit code still gives the result.
    let mut report = Report::new(|line| drop(writeln!(std::io::stdout(), "{line}")));
    check::examine(&mut settings, &mut report).await;
    report.verdict()
}

/// A daemon's stdout is for events, so it logs the warnings about its rules, and leaves out the other findings.
pub async fn before_reload(mut settings: Settings) -> Result<()> {
    let mut report = Report::new(|_| ());
    check::examine(&mut settings, &mut report).await;
    for warning in report.warnings(Code::RuleFieldUnmatched) {
        warn!(code = %Code::RuleFieldUnmatched, "{warning}");
    }
    report.first_failure().map_or(Ok(()), Err)
}

/// The log would repeat the findings, so it is quiet unless more than usual is asked for.
pub fn log_level(asked: Level) -> Level {
    if asked > Level::INFO { asked } else { Level::ERROR }
}
