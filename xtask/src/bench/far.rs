//! The same work with MongoDB or Kafka near, and with one of them at a round trip of 40 ms.
//!
//! A start takes dozens of round trips, however much there is to deliver. So it is timed apart, in a run that delivers
//! nothing, and the target is for the rate without it.

use std::time::Duration;

use anyhow::Result;
use xtask::daemon::Optail;

use super::backlog::Backlog;
use super::distance::FarMember;
use super::mix::Mix;
use super::race::{Row, Sample, race};
use super::report::Report;
use super::snapshot;
use super::spread::Spread;
use super::topics::Topics;

const SHARE_OF_THE_NEAR_RATE: f64 = 0.6;
const MEGABYTES: f64 = 256.0;
const TIMED_STARTS: usize = 3;

/// A stream's settings, and whether it needs a topic.
struct Stream<'a> {
    optail: Optail,
    topics: Option<&'a Topics>,
}

/// Runs a stream with some flags, which must deliver so many events.
type Deliver<'a> = &'a dyn Fn(&Optail, i64) -> Result<Sample>;

pub fn run(optail: &Optail, events: i64, report: &mut Report) -> Result<()> {
    let topics = Topics::start()?;
    let to_stdout = |uri: &str, flags: &[&str]| Stream {
        optail: optail.clone().with(&["--uri", uri]).with(flags),
        topics: None,
    };
    let to_kafka =
        |uri: &str, broker: &str| Stream { topics: Some(&topics), ..to_stdout(uri, &["--kafka", broker]) };
    let (near_broker, far_broker) = (&topics.broker.address(), &topics.far_address());

    let (replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, events)?;
    let far_member = FarMember::of(&replica_set)?;
    let (near, far, lookups) = (&replica_set.uri(), &far_member.uri(), &["--full-document", "lookup"]);
    let catch_up: Deliver = &|optail, events| match events {
        0 => backlog.after_its_end().deliver(optail, 1, &[]),
        _ => backlog.deliver(optail, 1, &[]),
    };
    let mut compare = |name, streams, deliver| compare(name, streams, (deliver, events), report);
    compare("Catch-up, MongoDB far", [to_stdout(near, &[]), to_stdout(far, &[])], catch_up)?;
    compare("Lookups, MongoDB far", [to_stdout(near, lookups), to_stdout(far, lookups)], catch_up)?;
    compare("Catch-up, Kafka far", [to_kafka(near, near_broker), to_kafka(near, far_broker)], catch_up)?;
    let mut both_far = |name, flags: &[&str], deliver| {
        let stream = to_kafka(far, far_broker);
        Stream { optail: stream.optail.with(flags), ..stream }.check_memory(name, (deliver, events), report)
    };
    both_far("Catch-up, both far", &[], catch_up)?;
    both_far("Lookups, both far", lookups, catch_up)?;
    drop(replica_set);

    let replica_set = snapshot::on_one_member(events)?;
    let far_member = FarMember::of(&replica_set)?;
    let (near, far) = (&replica_set.uri(), &far_member.uri());
    let snapshot: Deliver = &|optail, documents| match documents {
        0 => snapshot::take(optail, 1, 0, &["--exclude", "shop.orders"]),
        _ => snapshot::take(optail, 1, documents, &[]),
    };
    let mut compare = |name, streams, deliver| self::compare(name, streams, (deliver, events), report);
    compare("Snapshot, MongoDB far", [to_stdout(near, &[]), to_stdout(far, &[])], snapshot)?;
    compare("Snapshot, Kafka far", [to_kafka(near, near_broker), to_kafka(near, far_broker)], snapshot)?;
    let natural = to_stdout(far, &["--snapshot-scan", "natural"]).run(snapshot, events)?;
    println!(
        "One snapshot in natural order, MongoDB far: {:.0} documents/s with its start",
        natural.per_second()
    );
    to_kafka(far, far_broker).check_memory("Snapshot, both far", (snapshot, events), report)
}

fn compare(
    name: &str,
    streams: [Stream; 2],
    (deliver, events): (Deliver, i64),
    report: &mut Report,
) -> Result<()> {
    println!("{name}:");
    let [near, far] = &streams;
    let rows = race(&[], [("near", &|_| near.run(deliver, events)), ("far", &|_| far.run(deliver, events))])?;
    let (near_start, far_start) = (near.time_start(deliver)?, far.time_start(deliver)?);
    let sustained = |row: &Row, start: Duration| {
        events as f64 / (events as f64 / row.per_second.median - start.as_secs_f64())
    };
    let (near_rate, far_rate) = (sustained(&rows[0], near_start), sustained(&rows[1], far_start));
    println!(
        "starts of {near_start:.2?} and {far_start:.2?}; without them {near_rate:.0} and {far_rate:.0} events/s"
    );
    println!("far against near, with the starts: {:.2}", rows[1].times(&rows[0]));
    report.at_least(&format!("{name}, against near"), far_rate / near_rate, SHARE_OF_THE_NEAR_RATE);
    report.at_most("and its peak RSS in MB", rows[1].megabytes.high, MEGABYTES);
    Ok(())
}

impl Stream<'_> {
    fn run(&self, deliver: Deliver, events: i64) -> Result<Sample> {
        match self.topics {
            Some(topics) => topics.fill(events, |topic| deliver(&topics.aim(&self.optail, topic), events)),
            None => deliver(&self.optail, events),
        }
    }

    fn check_memory(&self, name: &str, (deliver, events): (Deliver, i64), report: &mut Report) -> Result<()> {
        let [row] = race(&[], [(name, &|_| self.run(deliver, events))])?;
        report.at_most("and its peak RSS in MB", row.megabytes.high, MEGABYTES);
        Ok(())
    }

    fn time_start(&self, deliver: Deliver) -> Result<Duration> {
        let seconds = (0..TIMED_STARTS).map(|_| Ok(self.run(deliver, 0)?.seconds));
        Ok(Duration::from_secs_f64(seconds.collect::<Result<Spread>>()?.median))
    }
}
