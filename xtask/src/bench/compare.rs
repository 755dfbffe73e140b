//! This build beside another, such as that of an earlier commit, on the catch-up and snapshot workloads.

use anyhow::Result;
use xtask::daemon::Optail;
use xtask::servers::ReplicaSet;

use super::backlog::Backlog;
use super::catch_up::{MEGABYTES_TO_KAFKA, MEGABYTES_TO_STDOUT};
use super::mix::Mix;
use super::race::Sample;
use super::report::Report;
use super::snapshot;
use super::spread::Spread;
use super::topics::Topics;

/// A machine's speed drifts by more than two builds differ. So there are many rounds, the builds take turns at going
/// first, and each round gives a ratio of its own. One more round comes first, to warm up.
const ROUNDS: usize = 15;

/// A smaller difference is taken for noise.
const NOISE: f64 = 0.05;

/// What a build does in a round with this number.
type Case<'a> = &'a dyn Fn(&Optail, usize) -> Result<Sample>;

struct Comparison<'a> {
    /// This build, and the other.
    builds: [&'a Optail; 2],
    report: &'a mut Report,
}

pub fn run(this: &Optail, other: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let mut comparison = Comparison { builds: [this, other], report };
    comparison.catch_up(changes)?;
    comparison.snapshot(changes)
}

impl Comparison<'_> {
    fn catch_up(&mut self, changes: i64) -> Result<()> {
        let (replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, changes)?;
        for (name, flags) in [("stdout", &[][..]), ("stdout, lookups", &["--full-document", "lookup"])] {
            let case: Case = &|optail, round| backlog.deliver(optail, round, flags);
            self.race(name, &replica_set, MEGABYTES_TO_STDOUT, case)?;
        }
        let topics = Topics::start()?;
        for (name, flags) in [("Kafka", &[][..]), ("Kafka, exactly once", &["--delivery", "exactly-once"])] {
            let case: Case = &|optail, _| topics.deliver(backlog, optail, flags);
            self.race(name, &replica_set, MEGABYTES_TO_KAFKA, case)?;
        }
        Ok(())
    }

    fn snapshot(&mut self, documents: i64) -> Result<()> {
        let replica_set = snapshot::on_one_member(documents)?;
        for scan in ["natural", "ranges"] {
            let case: Case =
                &|optail, round| snapshot::take(optail, round, documents, &["--snapshot-scan", scan]);
            self.race(&format!("snapshot, {scan}"), &replica_set, snapshot::TARGET_MEGABYTES, case)?;
        }
        Ok(())
    }

    fn race(&mut self, name: &str, replica_set: &ReplicaSet, megabytes: f64, case: Case) -> Result<()> {
        let builds = self.builds.map(|build| build.clone().with(&["--uri", &replica_set.uri()]));
        let mut samples = [Vec::new(), Vec::new()];
        for round in 0..=ROUNDS {
            for build in if round % 2 == 0 { [0, 1] } else { [1, 0] } {
                let sample = case(&builds[build], round)?;
                samples[build].extend((round > 0).then_some(sample));
            }
        }
        let memory = samples.each_ref().map(|it| Spread::from_iter(it.iter().filter_map(Sample::megabytes)));
        for (build, which) in ["this build", "the other"].into_iter().enumerate() {
            let rate = Spread::from_iter(samples[build].iter().map(Sample::per_second));
            println!("{name}, {which}: {rate} events/s, {} MB", memory[build]);
        }
        let ratios = Spread::from_iter(
            samples[0].iter().zip(&samples[1]).map(|(this, other)| other.seconds / this.seconds),
        );
        println!("{name}, the ratio in each round: {ratios:.2}");
        self.report.at_least(&format!("{name}, against the other build"), ratios.median, 1.0 - NOISE);
        self.report.at_most(&format!("{name}, peak RSS in MB"), memory[0].high, megabytes);
        Ok(())
    }
}
