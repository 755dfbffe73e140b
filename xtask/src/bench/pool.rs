//! A pool on eight shards: its spread, its pauses, and what an event and a task cost.

use std::collections::BTreeMap;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bson::{Document, doc};
use mongodb::Collection;
use rand::rngs::StdRng;
use rdkafka::Message;
use rdkafka::message::Headers;
use xtask::Wait;
use xtask::daemon::{Optail, time_flag};
use xtask::pool::{Pool, ROOT};
use xtask::records::{count_records, follow_topic};
use xtask::servers::{Broker, BrokerPlan, Cluster, ClusterPlan};
use xtask::workload::Writers;

use super::MEGABYTE;
use super::backlog::Backlog;
use super::race::ROUNDS;
use super::report::Report;
use super::spread::Spread;

const SHARDS: usize = 8;
const IDLE_TIME: Duration = Duration::from_secs(30);
/// Long enough for a rebalance that is under way to show.
const CALM: Duration = Duration::from_secs(3);

pub fn run(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let cluster = ClusterPlan { cache_gigabytes: 1.0, ..ClusterPlan::of(SHARDS) }.start()?;
    let broker = BrokerPlan::for_benchmark().start()?;
    let optail =
        optail.clone().with(&["--kafka", &broker.address(), "--topic", "{name}", "--partitions", "6"]);
    let backlog = Backlog::load_sharded(&cluster, changes)?;
    costs(&optail, &cluster, &broker, &backlog)?;
    for mode in ["shards", "standby"] {
        pauses(&optail, &cluster, &broker, mode, report)?;
    }
    Ok(())
}

/// One daemon has all the shards.
fn costs(optail: &Optail, cluster: &Cluster, broker: &Broker, backlog: &Backlog) -> Result<()> {
    let (mut micros, mut rates, mut peak) = (Vec::new(), Vec::new(), 0);
    for round in 0..=ROUNDS {
        let name = format!("backlog-{round}");
        let optail = optail.clone().with(&["--name", &name, "--from", &time_flag(backlog.from)]);
        let (mut pool, began) = (Pool::new(&optail, &cluster.uri(), "shards"), Instant::now());
        let daemon = pool.add(&[])?;
        pool.wait_until_past(backlog.until)?;
        let process = &pool.run(daemon)?.process;
        // The first round only warms the servers.
        if round > 0 {
            rates.push(backlog.changes as f64 / began.elapsed().as_secs_f64());
            micros.push(process.cpu_time()?.as_secs_f64() * 1e6 / backlog.changes as f64);
            peak = peak.max(process.peak_rss().unwrap_or(0));
        }
        if round == ROUNDS {
            let before = process.cpu_time()?;
            std::thread::sleep(IDLE_TIME);
            let share = (process.cpu_time()? - before).div_duration_f64(IDLE_TIME);
            println!("a daemon with {SHARDS} idle shards: {:.1}% of a core", share * 100.0);
        }
        pool.stop()?;
        let records = count_records(broker, &name)?;
        ensure!(records == backlog.changes, "Kafka has {records} records");
    }
    println!("a daemon with {SHARDS} shards, events a second: {}", Spread::from_iter(rates));
    println!("its CPU time for an event, in microseconds: {:.2}", Spread::from_iter(micros));
    println!("its peak RSS: {:.0} MB", peak as f64 / MEGABYTE);
    Ok(())
}

fn pauses(
    optail: &Optail,
    cluster: &Cluster,
    broker: &Broker,
    mode: &str,
    report: &mut Report,
) -> Result<()> {
    broker.create_topic(mode, 6)?;
    let mut pool = Pool::new(&optail.clone().with(&["--name", mode]), &cluster.uri(), mode);
    pool.add(&[])?;
    if mode == "shards" {
        let heavy = pool.add(&["--pool-weight", "3"])?;
        pool.wait_for("all shards to have an owner", |pool| {
            let spread = pool.spread()?;
            Ok((spread[heavy] > 0 && spread.iter().sum::<usize>() == SHARDS).then_some(()))
        })?;
        std::thread::sleep(CALM);
        println!("{SHARDS} shards on daemons of weights 1 and 3: {:?}", pool.spread()?);
        pool.drain(heavy)?;
    }
    pool.add(&[])?;
    pool.add(&[])?;
    let _writers = Writers::start(&cluster.collection("shop", "orders"), &[insert_a_few], 1);
    let arrivals = arrivals(broker, mode)?;

    for (how, goal) in [("nothing", f64::INFINITY), ("a drain", 2.0), ("a kill", 15.0)] {
        let (mut moved, mut others) = (Vec::new(), Vec::new());
        for _ in 0..ROUNDS {
            let owner = pool.owner(ROOT)?;
            pool.wait_until_past(cluster.mark()?)?;
            std::thread::sleep(CALM);
            let count = if mode == "shards" { pool.tasks(owner)?.len() - 1 } else { SHARDS };
            arrivals.try_iter().for_each(drop);
            std::thread::sleep(CALM / 3);
            match how {
                "a drain" => drop(pool.drain(owner)?),
                "a kill" => drop(pool.kill(owner)?),
                _ => std::thread::sleep(CALM),
            }
            pool.wait_until_past(cluster.mark()?)?;
            std::thread::sleep(CALM / 3);
            let gaps = longest_gaps(arrivals.try_iter())?;
            moved.push(gaps[0]);
            others.extend(gaps.get(count));
            if pool.run(owner).is_err() {
                pool.revive(owner)?;
                pool.run(owner)?.wait_for("pool-joined", &[])?;
            }
        }
        let moved = Spread::from_iter(moved);
        println!("--pool {mode}, longest pause of a shard on {how}, in seconds: {moved:.2}");
        if !others.is_empty() {
            println!("and of a shard that stays: {:.2}", Spread::from_iter(others));
        }
        if goal.is_finite() {
            report.at_most("the worst of those", moved.high, goal);
        }
    }
    pool.stop()
}

fn insert_a_few(orders: &Collection<Document>, _: &mut StdRng) -> Result<()> {
    Ok(orders.insert_many(vec![doc! {}; 2 * SHARDS]).ordered(false).wait().map(drop)?)
}

/// When a `read_committed` consumer got each event, with the number of its shard.
fn arrivals(broker: &Broker, topic: &str) -> Result<mpsc::Receiver<(String, Instant)>> {
    let (consumer, (arrived, arrivals)) = (follow_topic(broker, topic)?, mpsc::channel());
    std::thread::spawn(move || {
        consumer.iter().flatten().try_for_each(|record| {
            let id = String::from_utf8_lossy(record.headers()?.get(0).value?);
            arrived.send((id.split('-').nth(1)?.to_owned(), Instant::now())).ok()
        })
    });
    Ok(arrivals)
}

/// Of each shard, in seconds, the longest first.
fn longest_gaps(arrivals: impl Iterator<Item = (String, Instant)>) -> Result<Vec<f64>> {
    let mut times = BTreeMap::<_, Vec<_>>::new();
    arrivals.for_each(|(shard, time)| times.entry(shard).or_default().push(time));
    ensure!(times.len() == SHARDS, "only {} shards gave events", times.len());
    let longest = |times: &Vec<Instant>| times.array_windows().map(|[one, next]| *next - *one).max();
    let mut gaps =
        times.values().map(longest).collect::<Option<Vec<_>>>().context("a shard gave one event")?;
    gaps.sort_by(|a, b| b.cmp(a));
    Ok(gaps.iter().map(Duration::as_secs_f64).collect())
}
