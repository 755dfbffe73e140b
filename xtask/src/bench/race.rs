//! Times several ways of doing the same work, side by side.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use xtask::daemon::{Optail, Run};
use xtask::servers::Mongod;

use super::MEGABYTE;
use super::spread::Spread;

/// The rounds that count. One more comes first, to warm up.
pub const ROUNDS: usize = 5;
/// A longer round evens out its own noise, so such a contender runs only in the three odd ones.
const LONG_ROUND_SECONDS: f64 = 5.0;

pub struct Sample {
    pub events: i64,
    pub seconds: f64,
    /// Known only of optail.
    pub usage: Option<Usage>,
}

/// What a process has used by its end.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub peak_megabytes: f64,
    pub cpu_time: Duration,
}

pub struct Row {
    pub name: String,
    pub per_second: Spread,
    pub megabytes: Spread,
    /// optail's CPU time for an event, and the server's.
    pub own_micros: Spread,
    pub server_micros: Spread,
}

/// A name, and what it does in a round with this number. Round 0 is not counted.
pub type Contender<'a> = (&'a str, &'a dyn Fn(usize) -> Result<Sample>);

impl Sample {
    pub fn of(events: i64, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let started = Instant::now();
        work().map(|()| Self { events, seconds: started.elapsed().as_secs_f64(), usage: None })
    }

    pub fn per_second(&self) -> f64 {
        self.events as f64 / self.seconds
    }

    pub fn megabytes(&self) -> Option<f64> {
        Some(self.usage?.peak_megabytes)
    }

    fn micros_each(&self, time: Duration) -> f64 {
        time.as_secs_f64() * 1e6 / self.events as f64
    }

    /// From the start of the process to its exit, which must come with this many events. In round 0 they are counted
    /// on its stdout too.
    pub fn of_run(optail: &Optail, round: usize, flags: &[&str], events: i64) -> Result<Self> {
        let started = Instant::now();
        let mut run = optail.spawn_into(if round == 0 { Stdio::piped() } else { Stdio::null() }, flags)?;
        let lines = run.process.take_stdout().map(|output| BufReader::new(output).split(b'\n'));
        let counter =
            lines.map(|lines| std::thread::spawn(|| lines.map_while(Result::ok).map(|_| 1).sum::<i64>()));
        let (ended, usage) = watch_to_end(run, events)?;
        if let Some(lines) = counter.map(|counter| counter.join().expect("counting does not panic")) {
            ensure!(lines == events, "optail printed {lines} events, not {events}");
        }
        Ok(Self { events, seconds: (ended - started).as_secs_f64(), usage: Some(usage) })
    }
}

impl Row {
    pub fn times(&self, other: &Self) -> f64 {
        self.per_second.median / other.per_second.median
    }

    pub fn or_if_faster(self, other: Self) -> Self {
        if other.times(&self) > 1.0 { other } else { self }
    }
}

/// The contenders take turns, so that noise on the machine affects them alike.
pub fn race<const N: usize>(servers: &[Mongod], contenders: [Contender; N]) -> Result<[Row; N]> {
    let server_time = || servers.iter().map(Mongod::cpu_time).sum::<Result<Duration>>();
    let mut samples = [const { Vec::<(Sample, Duration)>::new() }; N];
    for round in 0..=ROUNDS {
        for ((name, contend), samples) in contenders.iter().zip(&mut samples) {
            if round % 2 == 0 && samples.first().is_some_and(|(first, _)| first.seconds > LONG_ROUND_SECONDS)
            {
                continue;
            }
            let before = server_time()?;
            let sample = (contend(round).with_context(|| name.to_string())?, server_time()? - before);
            samples.extend((round > 0).then_some(sample));
        }
    }
    Ok(std::array::from_fn(|index| {
        let samples = || samples[index].iter();
        let row = Row {
            name: contenders[index].0.to_owned(),
            per_second: samples().map(|(sample, _)| sample.per_second()).collect(),
            megabytes: samples().filter_map(|(sample, _)| sample.megabytes()).collect(),
            own_micros: samples().filter_map(|(it, _)| Some(it.micros_each(it.usage?.cpu_time))).collect(),
            server_micros: samples().map(|(sample, time)| sample.micros_each(*time)).collect(),
        };
        print!("{}: {} events/s", row.name, row.per_second);
        if row.megabytes.high > 0.0 {
            print!(", {} MB, {:.2} µs of its CPU each", row.megabytes, row.own_micros.median);
        }
        if !servers.is_empty() {
            print!(", {:.2} µs of mongod's CPU each", row.server_micros.median);
        }
        println!();
        row
    }))
}

/// Follows a run to its end, which must come with this many events. Returns that moment, and what it used.
pub fn watch_to_end(mut run: Run, events: i64) -> Result<(Instant, Usage)> {
    let deadline = Instant::now() + Duration::from_secs(600);
    let (mut peak, mut cpu_time) = (0, Duration::ZERO);
    while run.process.exit_status()?.is_none() {
        ensure!(Instant::now() < deadline, "optail does not finish:\n{}", run.log()?);
        peak = run.process.peak_rss().unwrap_or(peak);
        cpu_time = run.process.cpu_time().unwrap_or(cpu_time);
        std::thread::sleep(Duration::from_millis(4));
    }
    let ended = Instant::now();
    ensure!(peak > 0, "cannot read the memory of a process; the benchmark needs Linux");
    let log = run.exits_with(0)?.log()?;
    ensure!(log.contains(&format!("events: {events};")), "optail did not deliver {events} events:\n{log}");
    Ok((ended, Usage { peak_megabytes: peak as f64 / MEGABYTE, cpu_time }))
}
