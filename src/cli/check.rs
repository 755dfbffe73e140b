//! `optail check`.

use std::io::Write;

use tracing::Level;

use crate::check::{self, Report};
use crate::config::Settings;
use crate::failure::Result;

pub async fn print_findings(mut settings: Settings) -> Result<()> {
    // If stdout is closed, the exit code still gives the result.
    let mut report = Report::new(|line| drop(writeln!(std::io::stdout(), "{line}")));
    check::examine(&mut settings, &mut report).await;
    report.verdict()
}

/// The log would repeat the findings, so it is quiet unless more than usual is asked for.
pub fn log_level(asked: Level) -> Level {
    if asked > Level::INFO { asked } else { Level::ERROR }
}
