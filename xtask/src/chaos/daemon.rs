//! A stream whose daemon comes and goes.

use anyhow::{Context, Result};
use rand::Rng;
use rand::rngs::StdRng;

use crate::daemon::{Optail, Run};

pub struct Daemon {
    pub exactly_once: bool,
    pub optail: Optail,
    pub run: Option<Run>,
    /// Set if a restart may change the source.
    sources: Option<StdRng>,
    pub source_changes: usize,
}

impl Daemon {
    pub fn start(optail: &Optail, exactly_once: bool, sources: Option<StdRng>) -> Result<Self> {
        let optail = optail.on_another_host()?;
        let mut daemon = Self { exactly_once, optail, run: None, sources, source_changes: 0 };
        daemon.optail = daemon.optail.clone().with(&["--name", daemon.name(), "--delivery", daemon.name()]);
        daemon.run = Some(daemon.optail.start(&[])?);
        Ok(daemon)
    }

    pub fn name(&self) -> &'static str {
        if self.exactly_once { "exactly-once" } else { "at-least-once" }
    }

    pub fn finish(&mut self) -> Result<()> {
        let mut run = self.take_run()?;
        // A process that the last fault has only just revived would not handle SIGTERM yet.
        run.wait_until_streaming()?;
        run.stop()?;
        self.optail.catch_up(&[]).map(drop)
    }

    fn take_run(&mut self) -> Result<Run> {
        self.run.take().context("it is not running")
    }

    pub fn kill(&mut self) -> Result<()> {
        self.take_run()?.kill().map(drop)
    }

    fn choose_source(&mut self) {
        if self.sources.as_mut().is_some_and(|rng| rng.random_bool(0.75)) {
            self.source_changes += 1;
            let source = ["oplog", "change-stream"][self.source_changes % 2];
            self.optail = self.optail.clone().with_variable("OPTAIL_SOURCE", source);
        }
    }

    pub fn revive(&mut self) -> Result<()> {
        self.choose_source();
        self.run = Some(self.optail.spawn(&[])?);
        Ok(())
    }

    /// With exactly-once delivery, the old daemon is frozen rather than killed, and wakes after the new one has
    /// started.
    pub fn move_to_another_host(&mut self) -> Result<()> {
        let mut old = self.take_run()?;
        old.wait_until_streaming()?;
        self.optail = self.optail.on_another_host()?;
        self.choose_source();
        if self.exactly_once {
            old.freeze()?;
            self.run = Some(self.optail.start(&[])?);
            old.thaw()?;
            old.fails_with(1, "stream-taken-over", &[])?;
        } else {
            old.kill()?;
            self.run = Some(self.optail.start(&[])?);
        }
        Ok(())
    }
}
