//! How long an event takes from its write's majority acknowledgement to whoever consumes it.

use std::cell::Cell;
use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::{Document, doc};
use futures_util::future::try_join_all;
use mongodb::Client;
use rdkafka::Message;
use xtask::Wait;
use xtask::daemon::{Optail, Run};
use xtask::records::follow_topic;
use xtask::servers::Broker;

/// Each write holds this and then its number, which can be found in any format without parsing it.
const TAG: &str = "probe-";
const DIGITS: usize = 9;

pub const GENTLE_PACE: Duration = Duration::from_millis(7);

/// Notes when each write is seen.
#[derive(Clone)]
pub struct Observer(mpsc::Sender<(u32, Instant)>);

impl Observer {
    /// Returns false once nobody listens.
    pub fn see(&self, bytes: &[u8]) -> bool {
        let now = Instant::now();
        let tagged = bytes.windows(TAG.len() + DIGITS).filter_map(|text| text.strip_prefix(TAG.as_bytes()));
        let mut numbers = tagged.filter_map(|digits| str::from_utf8(digits).ok()?.parse().ok());
        numbers.all(|number| self.0.send((number, now)).is_ok())
    }
}

/// Writes into `shop.orders`, and notes when each write appears in the outputs that it watches.
pub struct Probes {
    client: Client,
    document: Document,
    written: Cell<u32>,
    observer: Observer,
    seen: mpsc::Receiver<(u32, Instant)>,
}

/// In milliseconds, in ascending order. One is negative if the event came before the writer had its answer.
pub struct Delays(Vec<f64>);

impl Delays {
    pub fn percentile(&self, percent: usize) -> f64 {
        self.0[(self.0.len() - 1) * percent / 100]
    }
}

impl Probes {
    pub fn new(client: Client, document: Document) -> Self {
        let (sender, seen) = mpsc::channel();
        Self { client, document, written: Cell::new(0), observer: Observer(sender), seen }
    }

    pub fn observer(&self) -> Observer {
        self.observer.clone()
    }

    pub fn watch_lines(&self, output: impl Read + Send + 'static) {
        let (observer, lines) = (self.observer(), BufReader::new(output).split(b'\n'));
        std::thread::spawn(move || lines.map_while(Result::ok).all(|line| observer.see(&line)));
    }

    /// As a `read_committed` consumer.
    pub fn watch_topic(&self, broker: &Broker, topic: &str) -> Result<()> {
        let (observer, consumer) = (self.observer(), follow_topic(broker, topic)?);
        std::thread::spawn(move || {
            consumer.iter().flatten().all(|record| observer.see(record.payload().unwrap_or_default()))
        });
        Ok(())
    }

    /// Starts the daemon, and watches its stdout.
    pub fn spawn(&self, optail: &Optail, flags: &[&str]) -> Result<Run> {
        let mut run = optail.spawn_into(Stdio::piped(), flags)?;
        self.watch_lines(run.process.take_stdout().context("stdout is piped")?);
        Ok(run)
    }

    /// Writes at a steady pace, however long each write takes. Returns when each was acknowledged.
    pub fn write(&self, writes: u32, interval: Duration) -> Result<HashMap<u32, Instant>> {
        let (first, began) = (self.written.replace(self.written.get() + writes), Instant::now());
        let insert = |index| {
            std::thread::sleep((interval * index).saturating_sub(began.elapsed()));
            let (number, mut document, shop) =
                (first + index, self.document.clone(), self.client.database("shop"));
            document.insert("_id", bson::oid::ObjectId::new());
            document.insert("tag", format!("{TAG}{number:0DIGITS$}"));
            let insert =
                doc! { "insert": "orders", "documents": [document], "writeConcern": { "w": "majority" } };
            tokio::spawn(async move { shop.run_command(insert).await.map(|_| (number, Instant::now())) })
        };
        let acknowledged = async { try_join_all(Vec::from_iter((0..writes).map(insert))).await }.wait()?;
        Ok(acknowledged.into_iter().collect::<Result<_, _>>()?)
    }

    /// Waits for every one of these writes.
    pub fn delays_since(&self, mut times: HashMap<u32, Instant>) -> Result<Delays> {
        let mut delays = Vec::new();
        while !times.is_empty() {
            let (number, seen) =
                self.seen.recv_timeout(Duration::from_secs(60)).context("events are missing")?;
            let delay = |since: Instant| (seen - since).as_secs_f64() - (since - seen).as_secs_f64();
            delays.extend(times.remove(&number).map(|since| delay(since) * 1000.0));
        }
        delays.sort_by(f64::total_cmp);
        Ok(Delays(delays))
    }

    pub fn delays(&self, writes: u32, interval: Duration) -> Result<Delays> {
        self.delays_since(self.write(writes, interval)?)
    }
}
