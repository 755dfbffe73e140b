//! How long an event takes from its majority acknowledgement to stdout while a member is frozen.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::doc;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::servers::SetPlan;

use super::Targets;

const WRITES: usize = 200;

pub fn run(optail: &Optail, targets: &mut Targets) -> Result<()> {
    let mut set = SetPlan::of(3).start()?;
    let mut run = optail.on_another_host()?.spawn_into(Stdio::piped(), &["--uri", &set.uri()])?;
    let output = BufReader::new(run.process.take_stdout().context("stdout is piped")?);
    let (arrived, arrivals) = mpsc::channel();
    std::thread::spawn(move || output.lines().try_for_each(|_| arrived.send(Instant::now())));
    run.wait_until_streaming()?;

    for (frozen, role) in [(2, "one secondary"), (1, "the other secondary"), (0, "the primary")] {
        set.members[frozen].freeze()?;
        let primary = usize::from(frozen == 0);
        set.elect(primary)?;
        let mut worst = Duration::ZERO;
        for _ in 0..WRITES {
            let insert = doc! { "insert": "orders", "documents": [{}], "writeConcern": { "w": "majority" } };
            set.members[primary].client().database("shop").run_command(insert).wait()?;
            let acknowledged = Instant::now();
            worst = worst
                .max(arrivals.recv_timeout(Duration::from_secs(60))?.saturating_duration_since(acknowledged));
        }
        targets.at_most(
            &format!("worst delay in ms with {role} frozen"),
            worst.as_secs_f64() * 1000.0,
            1000.0,
        );
        set.members[frozen].thaw()?;
        set.mark_on_all()?;
    }
    Ok(())
}
