//! What a run has found: which targets it missed, and the rates for the chart.

use anyhow::{Result, ensure};

use super::chart::Panel;
use super::race::Row;

/// What is allowed for noise, where a figure should not grow.
pub const LEEWAY: f64 = 1.25;

#[derive(Default)]
pub struct Report {
    pub missed: Vec<String>,
    pub panels: Vec<Panel>,
}

impl Report {
    pub fn verdict(&self) -> Result<()> {
        ensure!(self.missed.is_empty(), "missed: {}", self.missed.join("; "));
        Ok(())
    }

    pub fn at_least(&mut self, what: &str, measured: f64, target: f64) {
        self.judge(format!("{what}: {measured:.2} (target: at least {target:.2})"), measured >= target);
    }

    pub fn at_most(&mut self, what: &str, measured: f64, target: f64) {
        self.judge(format!("{what}: {measured:.2} (target: at most {target:.2})"), measured <= target);
    }

    pub fn draw(&mut self, title: &'static str, rows: impl Into<Vec<Row>>) {
        self.panels.push(Panel { title, rows: rows.into() });
    }

    fn judge(&mut self, line: String, met: bool) {
        println!("{line}{}", if met { "" } else { " MISSED" });
        if !met {
            self.missed.push(line);
        }
    }
}
