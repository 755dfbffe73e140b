//! Times several ways of doing the same work, side by side.

use std::process::Stdio;
use std::time::Instant;

use anyhow::Result;
use xtask::daemon::Optail;

use super::watch_to_end;

const ROUNDS: usize = 5;

pub struct Sample {
    seconds: f64,
    megabytes: Option<f64>,
}

pub struct Row {
    pub per_second: f64,
    pub megabytes: f64,
}

/// A name, and what it does in a round with this number.
pub type Contender<'a> = (&'a str, &'a dyn Fn(usize) -> Result<Sample>);

impl Sample {
    pub fn of(work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let started = Instant::now();
        work().map(|()| Self { seconds: started.elapsed().as_secs_f64(), megabytes: None })
    }

    /// From the start of the process to its exit, which must come with this many events.
    pub fn of_run(optail: &Optail, flags: &[&str], events: i64) -> Result<Self> {
        let started = Instant::now();
        let (ended, megabytes) = watch_to_end(optail.spawn_into(Stdio::null(), flags)?, events)?;
        Ok(Self { seconds: (ended - started).as_secs_f64(), megabytes: Some(megabytes) })
    }
}

/// The contenders take turns, so that a noisy moment hits them alike. The first round only warms the servers.
pub fn race<const N: usize>(events: i64, contenders: [Contender; N]) -> Result<[Row; N]> {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..=ROUNDS {
        for ((_, contend), samples) in contenders.iter().zip(&mut samples) {
            samples.extend(Some(contend(round)?).filter(|_| round > 0));
        }
    }
    Ok(std::array::from_fn(|index| {
        let samples = &mut samples[index];
        samples.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let [slowest, median, fastest] =
            [0, ROUNDS / 2, ROUNDS - 1].map(|at| events as f64 / samples[at].seconds);
        let megabytes = samples.iter().filter_map(|sample| sample.megabytes).reduce(f64::max);
        let memory = megabytes.map(|peak| format!(", {peak:.0} MB")).unwrap_or_default();
        println!("{}: {median:.0} events/s ({slowest:.0} to {fastest:.0}){memory}", contenders[index].0);
        Row { per_second: median, megabytes: megabytes.unwrap_or_default() }
    }))
}
