//! The delay of an event under 2,000 writes a second.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::Timestamp;
use mongodb::Client;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xtask::Wait;
use xtask::connectors::{Connect, Engine, Jvm};
use xtask::daemon::{Optail, time_flag};
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::workload::order;

use super::backlog::Backlog;
use super::delay::Probes;
use super::mix::Mix;
use super::other_connectors;
use super::race::ROUNDS;
use super::raw_reads::{self, FULL_BATCHES};
use super::report::Report;
use super::spread::Spread;
use super::topics::Topics;

const INTERVAL: Duration = Duration::from_micros(500);
const WRITES: u32 = 6000;
/// One write shows that a contender has started, and these let it settle.
const SETTLING_WRITES: u32 = 1000;
const EVENTS_A_ROUND: i64 = (1 + SETTLING_WRITES + WRITES) as i64;
/// A backlog that gives each JVM time to compile.
const WARM_UP_CHANGES: i64 = 200_000;

/// A name, and a round that begins at this time. It gives the 50th and 99th percentile, and the writes a second.
type Contender<'a> = (&'a str, &'a dyn Fn(Timestamp) -> Result<[f64; 3]>);

pub fn run(optail: &Optail, report: &mut Report) -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let topics = Topics::start()?;
    let (broker, topic) = (&topics.broker, topics.create()?);
    let writers = Client::with_uri_str(format!("{}&maxPoolSize=100", replica_set.uri())).wait()?;
    let probes = Probes::new(writers, order(&mut StdRng::seed_from_u64(1), 0));
    let (mut engine, worker) =
        (Engine::start(Stdio::piped())?, Connect::with_debezium(broker, Jvm::FullSpeed)?);
    probes.watch_lines(engine.take_stdout().context("stdout is piped")?);
    probes.watch_topic(broker, &topic.name)?;

    let Backlog { from, changes, .. } = Backlog::load(&replica_set, Mix::ORDERS, WARM_UP_CHANGES)?;
    other_connectors::embedded(&engine, &other_connectors::debezium(&replica_set, "warm", from), changes)?;
    other_connectors::on_connect((&worker, &topics), (changes, changes), |prefix| {
        other_connectors::debezium(&replica_set, prefix, from)
    })?;

    let measure = || {
        probes.delays(1, INTERVAL)?;
        probes.delays(SETTLING_WRITES, INTERVAL)?;
        let (began, acknowledged) = (Instant::now(), probes.write(WRITES, INTERVAL)?);
        let pace = f64::from(WRITES) / began.elapsed().as_secs_f64();
        let delays = probes.delays_since(acknowledged)?;
        anyhow::Ok([delays.percentile(50), delays.percentile(99), pace])
    };
    let of_optail = |from, flags: &[&str]| {
        let optail =
            optail.on_another_host()?.with(&["--uri", &replica_set.uri(), "--from", &time_flag(from)]);
        let _running = probes.spawn(&optail, flags)?;
        measure()
    };
    let name = |from: Timestamp| format!("at{}-{}", from.time, from.increment);
    let to_kafka = |from, delivery| {
        let (address, name) = (broker.address(), name(from));
        of_optail(
            from,
            &["--kafka", &address, "--name", &name, "--topic", &topic.name, "--delivery", delivery],
        )
    };
    // It sleeps this long when it has nothing to hand on, and accepts nothing shorter.
    let eager_debezium =
        |from| other_connectors::debezium(&replica_set, &topic.prefix, from).with("poll.interval.ms", 2);
    let [stream, stdout, embedded, kafka, exactly_once, connect] = take_turns(
        &replica_set,
        [
            ("Bare change stream", &|from| {
                let (member, observer) = (replica_set.members[0].address(), probes.observer());
                let see = move |batch: &[u8]| _ = observer.see(batch);
                let follow =
                    move || raw_reads::follow_change_stream(&member, from, EVENTS_A_ROUND, FULL_BATCHES, see);
                let (follower, figures) = (std::thread::spawn(follow), measure()?);
                follower.join().expect("the follower does not panic").and(Ok(figures))
            }),
            ("optail to stdout", &|from| of_optail(from, &[])),
            ("Debezium, embedded", &|from| {
                let job = engine.begin(&eager_debezium(from), EVENTS_A_ROUND)?;
                let delays = measure()?;
                engine.finish(job).and(Ok(delays))
            }),
            ("optail to Kafka", &|from| to_kafka(from, "at-least-once")),
            ("optail to Kafka, exactly once", &|from| to_kafka(from, "exactly-once")),
            ("Debezium to Kafka", &|from| {
                worker.add(&name(from), &eager_debezium(from))?;
                let delays = measure()?;
                worker.remove(&name(from)).and(Ok(delays))
            }),
        ],
    )?;
    for (index, percentile) in ["p50", "p99"].into_iter().enumerate() {
        for (what, ours, theirs) in [
            ("stdout against a bare change stream", stdout, stream),
            ("stdout against Debezium", stdout, embedded),
            ("Kafka against Debezium", kafka, connect),
        ] {
            report.at_most(&format!("{percentile} in ms, {what}"), ours[index].median, theirs[index].median);
        }
    }
    report.at_most(
        "p50 in ms, exactly once against Debezium at least once",
        exactly_once[0].median,
        connect[0].median,
    );
    Ok(())
}

/// Returns each contender's 50th and 99th percentile.
fn take_turns<const N: usize>(
    replica_set: &ReplicaSet,
    contenders: [Contender; N],
) -> Result<[[Spread; 2]; N]> {
    let mut rounds = [const { Vec::new() }; N];
    for _ in 0..ROUNDS {
        for ((name, contend), rounds) in contenders.iter().zip(&mut rounds) {
            rounds.push(contend(replica_set.mark()?).with_context(|| name.to_string())?);
        }
    }
    Ok(std::array::from_fn(|index| {
        let [p50, p99, pace]: [Spread; 3] =
            [0, 1, 2].map(|figure| rounds[index].iter().map(|it| it[figure]).collect());
        println!("{}: p50 {p50:.2} ms, p99 {p99:.2} ms, at {pace} writes/s", contenders[index].0);
        [p50, p99]
    }))
}
