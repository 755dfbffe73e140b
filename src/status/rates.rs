//! How fast the totals have grown of late.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::model::{Rates, Totals};

const WINDOW: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct RateWindow(VecDeque<(Instant, Totals)>);

impl RateWindow {
    pub fn note(&mut self, now: Instant, totals: Totals) -> Rates {
        while self.0.get(1).is_some_and(|(next, _)| now - *next >= WINDOW) {
            self.0.pop_front();
        }
        let (then, earlier) = self.0.front().copied().unwrap_or((now, totals));
        self.0.push_back((now, totals));
        let seconds = (now - then).as_secs_f64().max(1.0);
        let rate =
            |of: fn(&Totals) -> u64| ((of(&totals) - of(&earlier)) as f64 / seconds * 10.0).round() / 10.0;
        Rates {
            events_per_second: rate(|totals| totals.events),
            bytes_per_second: rate(|totals| totals.bytes),
            snapshot_events_per_second: rate(|totals| totals.snapshot_events),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_counts_for_the_length_of_the_window() {
        let (start, mut rate_window) = (Instant::now(), RateWindow::default());
        let rates = [(0, 0), (5, 100), (10, 100), (15, 100)].map(|(second, events)| {
            let totals = Totals { events, ..Totals::default() };
            rate_window.note(start + Duration::from_secs(second), totals).events_per_second
        });
        assert_eq!(rates, [0.0, 20.0, 10.0, 0.0]);
    }
}
