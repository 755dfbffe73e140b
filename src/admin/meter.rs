//! Shows how far each copy has durably come: as bars on a terminal, and otherwise as a log line now and then.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{
    HumanDuration, MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle,
};
use tracing::info;

use super::Progress;
use crate::code::Code;
use crate::snapshot::CollectionCopy;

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
    let mut meters = BTreeMap::new();
    loop {
        if meters.is_empty() {
            progress.saved(|checkpoint| checkpoint.snapshots.is_busy()).await;
        }
        let snapshots = progress.checkpoint().unwrap_or_default().snapshots;
        meters.retain(|&key, _| snapshots.copies().iter().any(|copy| key == (copy.number, copy.fell_back)));
        for copy in snapshots.copies().iter().filter(|copy| copy.scan.is_some()) {
            meters.entry((copy.number, copy.fell_back)).or_insert_with(|| Meter::new(copy, draws)).show(copy);
        }
        tokio::time::sleep(REFRESH_INTERVAL).await;
    }
}

struct Meter {
    bar: ProgressBar,
    logged_at: Instant,
}

impl Meter {
    fn new(copy: &CollectionCopy, draws: bool) -> Self {
        let bar = ProgressBar::hidden()
            .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
            .with_prefix(copy.namespace().to_string())
            .with_finish(ProgressFinish::AndClear);
        // What an earlier run copied says nothing of the rate.
        bar.set_position(copy.copied);
        bar.reset_eta();
        Self { bar: if draws { BARS.add(bar) } else { bar }, logged_at: Instant::now() }
    }

    fn show(&mut self, copy: &CollectionCopy) {
        let (bar, expected) = (&self.bar, copy.expected.max(copy.copied));
        bar.set_length(expected);
        bar.set_position(copy.copied);
        bar.set_message(match bar.per_sec() {
            rate if rate >= 0.5 => format!("{rate:.0} a second, {} left", HumanDuration(bar.eta())),
            _ => "waiting".to_owned(),
        });
        if bar.is_hidden() && self.logged_at.elapsed() >= LOG_INTERVAL {
            self.logged_at = Instant::now();
            info!(
                code = %Code::SnapshotProgress,
                ns = copy.namespace().full_name(),
                documents = copy.copied,
                expected,
                "copied {} of about {expected} documents of {}; {}",
                copy.copied,
                copy.namespace(),
                bar.message()
            );
        }
    }
}
