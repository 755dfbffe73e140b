//! Several daemons with one name, each on a host of its own.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::{Document, doc};

use crate::daemon::{Optail, Run};
use crate::servers::ReplicaSet;
use crate::wait_for;

/// The task that is the whole stream or, once that is split, the config server.
pub const ROOT: &str = "root";

/// Tells the daemons' own connections to a shard from those of `mongos` and of the writers.
const APP_NAME: &str = "pool";

const SHARD_SPAN: &str = r#"shard{name=""#;

/// What marks the log lines of this shard's task.
pub fn task_of(shard: &str) -> String {
    format!("{SHARD_SPAN}{shard}\"}}")
}

pub struct Pool {
    optail: Optail,
    /// Each daemon's settings, and its process while it runs.
    pub daemons: Vec<(Optail, Option<Run>)>,
}

impl Pool {
    /// `uri` must have a `?` already. A cluster's own `appName` gives way to the pool's.
    pub fn new(optail: &Optail, uri: &str, mode: &str) -> Self {
        let uri = format!("{}&appName={APP_NAME}", uri.replace("appName=cluster", "retryReads=true"));
        let optail = optail.clone().with_variable("OPTAIL_URI", &uri).with_variable("OPTAIL_POOL", mode);
        Self { optail, daemons: Vec::new() }
    }

    /// With this, a test need not wait ten seconds for each takeover.
    pub fn with_short_session_timeout(self) -> Self {
        Self { optail: self.optail.with(&["--kafka-option", "session.timeout.ms=4000"]), ..self }
    }

    /// The pool's settings, on a host that has no daemon.
    pub fn outsider(&self) -> Result<Optail> {
        self.optail.on_another_host()
    }

    /// Starts another daemon, and returns its index once it has joined.
    pub fn add(&mut self, flags: &[&str]) -> Result<usize> {
        self.daemons.push((self.outsider()?.with(flags), None));
        self.revive(self.daemons.len() - 1)?;
        self.run(self.daemons.len() - 1)?.wait_for("pool-joined", &[])?;
        Ok(self.daemons.len() - 1)
    }

    pub fn revive(&mut self, daemon: usize) -> Result<()> {
        let (optail, run) = &mut self.daemons[daemon];
        *run = Some(optail.spawn(&[])?);
        Ok(())
    }

    pub fn run(&mut self, daemon: usize) -> Result<&mut Run> {
        self.daemons[daemon].1.as_mut().context("it is not running")
    }

    pub fn kill(&mut self, daemon: usize) -> Result<Run> {
        self.daemons[daemon].1.take().context("it is not running")?.kill()
    }

    pub fn drain(&mut self, daemon: usize) -> Result<Run> {
        let (optail, run) = &mut self.daemons[daemon];
        let mut run = run.take().context("it is not running")?;
        run.wait_for("pool-joined", &[])?;
        optail.drain()?.exits_with(0)?;
        run.exits_with(0)
    }

    /// Stops every daemon with SIGTERM, which one that was only just revived would not handle yet.
    pub fn stop(&mut self) -> Result<()> {
        let mut runs = Vec::from_iter(self.daemons.iter_mut().filter_map(|(_, run)| run.take()));
        runs.iter_mut().try_for_each(|run| run.wait_for("pool-joined", &[]))?;
        runs.into_iter().try_for_each(|run| run.stop().map(drop))
    }

    /// The tasks that a daemon has, by its own log.
    pub fn tasks(&self, daemon: usize) -> Result<BTreeSet<String>> {
        let mut tasks = BTreeSet::new();
        let Some(run) = &self.daemons[daemon].1 else { return Ok(tasks) };
        for message in run.messages()?.iter() {
            let shard = message.text.split_once(SHARD_SPAN).and_then(|(_, rest)| rest.split('"').next());
            let task = shard.unwrap_or(ROOT);
            if message.is("task-assigned")? {
                tasks.insert(task.to_owned());
            } else if message.is("task-released")? {
                tasks.remove(task);
            }
        }
        Ok(tasks)
    }

    pub fn owner(&mut self, task: &str) -> Result<usize> {
        self.owner_besides(task, usize::MAX)
    }

    /// Waits until one of the others has it.
    pub fn owner_besides(&mut self, task: &str, former: usize) -> Result<usize> {
        self.wait_for(&format!("an owner of {task}"), |pool| {
            let tasks =
                (0..pool.daemons.len()).map(|daemon| pool.tasks(daemon)).collect::<Result<Vec<_>>>()?;
            Ok((0..tasks.len()).find(|&daemon| daemon != former && tasks[daemon].contains(task)))
        })
    }

    /// Waits until each daemon has this many shards, in any order.
    pub fn wait_for_spread(&mut self, expected: &[usize]) -> Result<()> {
        self.wait_for(&format!("a spread of {expected:?}"), |pool| {
            let mut spread = pool.spread()?;
            spread.sort_unstable();
            Ok((spread == expected).then_some(()))
        })
    }

    /// How many shards each running daemon has.
    pub fn spread(&self) -> Result<Vec<usize>> {
        let running = (0..self.daemons.len()).filter(|&daemon| self.daemons[daemon].1.is_some());
        running.map(|daemon| Ok(self.tasks(daemon)?.iter().filter(|&task| task != ROOT).count())).collect()
    }

    /// Waits until every shard's checkpoint has passed this cluster time.
    pub fn wait_until_past(&mut self, time: bson::Timestamp) -> Result<()> {
        let outsider = self.outsider()?;
        self.wait_for("the pool to catch up", |_| {
            Ok(outsider.has_passed(time).unwrap_or(false).then_some(()))
        })
    }

    /// Fails at once if a daemon ends.
    pub fn wait_for<T>(
        &mut self,
        what: &str,
        mut probe: impl FnMut(&Self) -> Result<Option<T>>,
    ) -> Result<T> {
        let waited = wait_for(what, || {
            for run in self.daemons.iter_mut().flat_map(|(_, run)| run) {
                anyhow::ensure!(run.process.exit_status()?.is_none(), "a daemon has ended before {what}");
            }
            probe(self)
        });
        waited.with_context(|| self.logs())
    }

    pub fn logs(&self) -> String {
        Vec::from_iter(self.daemons.iter().flat_map(|(_, run)| run).map(Run::log_tail)).join("\n")
    }
}

/// While it is held, no daemon of a pool can read this shard's oplog, so its owner falls behind and stays the owner.
pub fn hold_back(shard: &ReplicaSet, is_held: bool) -> Result<()> {
    let refusal: Document = doc! {
        "failCommands": ["find", "getMore"], "namespace": "local.oplog.rs", "appName": APP_NAME, "errorCode": 50,
    };
    let switch = doc! { "configureFailPoint": "failCommand", "mode": if is_held { "alwaysOn" } else { "off" }, "data": refusal };
    shard.members.iter().try_for_each(|member| member.admin(switch.clone()).map(drop))
}
