//! Faults under writes. Two daemons, one for each delivery mode, publish the same changes, and what they leave in
//! Kafka is checked against the server's change stream.

mod check;
mod daemon;
mod faults;
mod writers;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use rand::SeedableRng;
use rand::rngs::StdRng;

use self::daemon::Daemon;
use self::faults::World;
use self::writers::Writers;
use crate::daemon::Optail;
use crate::oracle::{ServerTraits, change_stream, comparable};
use crate::records::read_topic;
use crate::servers::{Broker, SetPlan};

const DATABASE: &str = "chaos";

#[derive(clap::Args)]
pub struct Plan {
    /// Chooses the faults and the writes; their timing still varies
    #[arg(long)]
    pub seed: u64,
    #[arg(long, default_value_t = 24)]
    pub faults: usize,
    /// Save one checkpoint ahead of what Kafka holds, to see the check fail
    #[arg(long)]
    pub save_checkpoint_early: bool,
}

pub struct Report {
    pub faults: BTreeMap<String, usize>,
    /// Writes that a primary acknowledged and the set then undid, counting only those made for the purpose.
    pub rolled_back: usize,
    pub changes: usize,
    pub repeats_at_least_once: usize,
}

pub fn run(optail: &Optail, plan: &Plan) -> Result<Report> {
    let set = SetPlan { election_timeout: Duration::from_secs(3), ..SetPlan::of(3) }.start()?;
    let broker = Broker::start()?;
    let optail =
        optail.clone().with(&["--uri", &set.uri(), "--kafka", &broker.address(), "--include", DATABASE]);
    let optail = optail.with(&["--topic", "{name}.events", "--partitions", "6", "--json", "canonical"]);
    let daemons = [Daemon::start(&optail, false)?, Daemon::start(&optail, true)?];
    let from = set.mark()?;
    let writers = Writers::start(&set.client, plan.seed);
    let mut world = World { set, broker, daemons, rng: StdRng::seed_from_u64(plan.seed), doomed: Vec::new() };

    if plan.save_checkpoint_early {
        world.save_checkpoints_early()?;
    }
    let faults = world.suffer(plan.faults)?;
    drop(writers);
    world.daemons.iter_mut().try_for_each(Daemon::finish)?;

    let server = ServerTraits::of(&world.set, false)?;
    let change = |event: &serde_json::Value| {
        let document = format!("{} {}", event["ns"]["coll"], event["documentKey"]);
        Ok(check::Change { document, event: comparable(event, server)? })
    };
    let expected: Vec<_> =
        change_stream(&world.set, from, bson::doc! {})?.iter().map(change).collect::<Result<_>>()?;
    let [at_least_once, exactly_once] = world.daemons.each_ref().map(|daemon| {
        let records = read_topic(&world.broker, &format!("{}.events", daemon.name()))?;
        let published: Vec<_> =
            records.iter().map(|record| change(&record.event()?)).collect::<Result<_>>()?;
        check::check(&published, &expected, daemon.exactly_once)
            .with_context(|| format!("the {} stream is wrong", daemon.name()))
    });
    let (repeats_at_least_once, _) = (at_least_once?, exactly_once?);
    Ok(Report { faults, rolled_back: world.rolled_back()?, changes: expected.len(), repeats_at_least_once })
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{} faults: {:?}", self.faults.values().sum::<usize>(), self.faults)?;
        writeln!(out, "{} marked writes were rolled back, and none was published", self.rolled_back)?;
        writeln!(out, "{} changes; none lost, none out of order", self.changes)?;
        write!(out, "repeats: {} at least once, none exactly once", self.repeats_at_least_once)
    }
}
