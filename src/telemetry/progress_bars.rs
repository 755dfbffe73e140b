//! Shows the durable progress of each snapshot: as bars on a terminal, and otherwise as a log line now and then.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{
    HumanDuration, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle,
};
use tokio::time::Instant;
use tracing::info;

use super::Progress;
use crate::code::Code;
use crate::state::CollectionSnapshot;

const REFRESH_INTERVAL: Duration = Duration::from_millis(200);
const LOG_INTERVAL: Duration = Duration::from_secs(10);
const TEMPLATE: &str = "{prefix} {wide_bar} {human_pos}/{human_len} {msg}";

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// stderr, for a log whose lines go above the bars.
pub struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BARS.suspend(|| io::stderr().write(line))
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

pub fn hide_bars() {
    BARS.set_draw_target(ProgressDrawTarget::hidden());
}

pub async fn show_snapshots(progress: &Progress, prints_events: bool) -> Infallible {
    let events_fill_the_screen = prints_events && io::stdout().is_terminal();
    let draws = !(BARS.is_hidden() || events_fill_the_screen);
    let mut bars = BTreeMap::new();
    loop {
        if bars.is_empty() {
            progress.saved(|checkpoint| checkpoint.snapshots.is_busy()).await;
        }
        let snapshots = progress.checkpoint().unwrap_or_default().snapshots;
        bars.retain(|&key, _| {
            snapshots.running().iter().any(|snapshot| key == (snapshot.number, snapshot.fell_back))
        });
        for snapshot in snapshots.running().iter().filter(|snapshot| snapshot.scan.is_some()) {
            bars.entry((snapshot.number, snapshot.fell_back))
                .or_insert_with(|| SnapshotBar::new(snapshot, draws))
                .show(snapshot);
        }
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
}

struct SnapshotBar {
    bar: ProgressBar,
    logged_at: Instant,
}

impl SnapshotBar {
    fn new(snapshot: &CollectionSnapshot, draws: bool) -> Self {
        let bar = ProgressBar::hidden()
            .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
            .with_prefix(snapshot.namespace().to_string())
            .with_finish(ProgressFinish::AndClear);
        // The documents that an earlier run has read must not count towards the rate.
        bar.set_position(snapshot.documents);
        bar.reset_eta();
        Self { bar: if draws { BARS.add(bar) } else { bar }, logged_at: Instant::now() }
    }

    fn show(&mut self, snapshot: &CollectionSnapshot) {
        let (bar, expected) = (&self.bar, snapshot.expected.max(snapshot.documents));
        bar.set_length(expected);
        bar.set_position(snapshot.documents);
        bar.set_message(match bar.per_sec() {
            rate if rate >= 0.5 => format!("{rate:.0} a second, {} left", HumanDuration(bar.eta())),
            _ => "waiting".to_owned(),
        });
        if bar.is_hidden() && self.logged_at.elapsed() >= LOG_INTERVAL {
            self.logged_at = Instant::now();
            info!(
                code = %Code::SnapshotProgress,
                ns = snapshot.namespace().full_name(),
                documents = snapshot.documents,
                expected,
                "the snapshot has read {} of about {expected} documents of {}; {}",
                snapshot.documents,
                snapshot.namespace(),
                bar.message()
            );
        }
    }
}
