//! A stream whose daemon comes and goes.

use anyhow::{Context, Result};

use crate::daemon::{Optail, Run};

pub struct Daemon {
    pub exactly_once: bool,
    pub optail: Optail,
    pub run: Option<Run>,
}

impl Daemon {
    pub fn start(optail: &Optail, exactly_once: bool) -> Result<Self> {
        let mut daemon = Self { exactly_once, optail: optail.on_another_host()?, run: None };
        daemon.optail = daemon.optail.clone().with(&["--name", daemon.name(), "--delivery", daemon.name()]);
        daemon.run = Some(daemon.optail.start(&[])?);
        Ok(daemon)
    }

    pub fn name(&self) -> &'static str {
        if self.exactly_once { "exactly-once" } else { "at-least-once" }
    }

    pub fn finish(&mut self) -> Result<()> {
        self.take_run()?.stop()?;
        self.optail.catch_up(&[]).map(drop)
    }

    fn take_run(&mut self) -> Result<Run> {
        self.run.take().context("it is not running")
    }

    pub fn kill(&mut self) -> Result<()> {
        self.take_run()?.kill().map(drop)
    }

    pub fn revive(&mut self) -> Result<()> {
        self.run = Some(self.optail.spawn(&[])?);
        Ok(())
    }

    /// With exactly-once delivery, the old daemon is frozen rather than killed, and wakes after the new one has
    /// started.
    pub fn move_to_another_host(&mut self) -> Result<()> {
        let mut old = self.take_run()?;
        old.wait_until_streaming()?;
        self.optail = self.optail.on_another_host()?;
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
