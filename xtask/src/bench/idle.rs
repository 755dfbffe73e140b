//! What a daemon costs while nothing happens, and how soon it publishes after a restart.

use std::time::{Duration, Instant};

use anyhow::Result;
use bson::doc;
use xtask::daemon::Optail;
use xtask::servers::ReplicaSetPlan;

use super::delay::Probes;
use super::race::ROUNDS;
use super::report::Report;
use super::spread::Spread;
use super::topics::Topics;

const WINDOW: Duration = Duration::from_secs(10);
const WINDOWS: usize = 3;

pub fn run(optail: &Optail, report: &mut Report) -> Result<()> {
    let (replica_set, topics) = (ReplicaSetPlan::of(3).start()?, Topics::start()?);
    let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
    let probes = Probes::new(replica_set.client.clone(), doc! {});
    let to_kafka = |delivery| {
        let topic = topics.create()?;
        probes.watch_topic(&topics.broker, &topic.name)?;
        topics.aim(&optail, &topic).with(&["--delivery", delivery]).on_another_host()
    };
    let streams = [
        ("stdout", optail.on_another_host()?),
        ("Kafka", to_kafka("at-least-once")?),
        ("Kafka, exactly once", to_kafka("exactly-once")?),
    ];

    for (sink, optail) in &streams {
        optail.catch_up(&[])?;
        let restart = |_| {
            let waiting = probes.write(1, Duration::ZERO)?;
            let (started, run) = (Instant::now(), probes.spawn(optail, &[])?);
            let delays =
                probes.delays_since(waiting.into_keys().map(|number| (number, started)).collect())?;
            run.stop().and(Ok(delays.percentile(100)))
        };
        restart(0)?;
        let millis: Spread = (1..=ROUNDS).map(restart).collect::<Result<_>>()?;
        println!("{sink}: {millis} ms from the start to the first event");
        report.at_most("its median", millis.median, 300.0);
    }

    let runs = streams.iter().map(|(_, optail)| optail.start(&[])).collect::<Result<Vec<_>>>()?;
    let mut readings = Vec::new();
    for _ in 0..=WINDOWS {
        std::thread::sleep(if readings.is_empty() { WINDOW / 5 } else { WINDOW });
        readings.push(runs.iter().map(|run| run.process.cpu_time()).collect::<Result<Vec<_>>>()?);
    }
    for (index, (sink, _)) in streams.iter().enumerate() {
        let used = readings.array_windows().map(|[before, after]| after[index] - before[index]);
        let percent: Spread = used.map(|time| 100.0 * time.div_duration_f64(WINDOW)).collect();
        println!("{sink}: {percent:.2} % of a core while idle");
        report.at_most("its median", percent.median, 1.0);
    }
    Ok(())
}
