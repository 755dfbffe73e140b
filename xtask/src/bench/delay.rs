//! How long an event takes from its write's majority acknowledgement to stdout.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::Client;
use xtask::Wait;
use xtask::daemon::{Optail, Run};

const PAUSE: Duration = Duration::from_millis(7);

/// When each line of a run came.
pub struct Arrivals {
    times: mpsc::Receiver<Instant>,
    _run: Run,
}

impl Arrivals {
    pub fn of(optail: &Optail, flags: &[&str]) -> Result<Self> {
        let mut run = optail.on_another_host()?.spawn_into(Stdio::piped(), flags)?;
        let output = BufReader::new(run.process.take_stdout().context("stdout is piped")?);
        let (arrived, times) = mpsc::channel();
        std::thread::spawn(move || output.lines().try_for_each(|_| arrived.send(Instant::now())));
        run.wait_until_streaming()?;
        Ok(Self { times, _run: run })
    }

    /// Inserts into `shop.orders` at a steady pace. Returns the delays in milliseconds, in ascending order.
    pub fn delays(&self, client: &Client, writes: usize, document: &Document) -> Result<Vec<f64>> {
        let mut acknowledged = Vec::new();
        for _ in 0..writes {
            let insert =
                doc! { "insert": "orders", "documents": [document], "writeConcern": { "w": "majority" } };
            client.database("shop").run_command(insert).wait()?;
            acknowledged.push(Instant::now());
            std::thread::sleep(PAUSE);
        }
        let delay =
            |since| Ok(self.times.recv_timeout(Duration::from_secs(60))?.saturating_duration_since(since));
        let mut delays = acknowledged.into_iter().map(delay).collect::<Result<Vec<_>>>()?;
        delays.sort();
        Ok(delays.iter().map(|delay| delay.as_secs_f64() * 1000.0).collect())
    }
}
