//! The simulator needs the product's private modules, so it lives among the unit tests, and this runs it there.

use anyhow::{Result, ensure};

use crate::cargo;

#[derive(clap::Args)]
pub struct Options {
    /// Run one seed after another, on every core, until this many faults have been injected
    #[arg(long, default_value_t = 1_000_000)]
    faults: u64,
    /// The seed to begin with
    #[arg(long, default_value_t = 0)]
    first_seed: u64,
    /// Run only this seed, and print what the daemons and the servers did
    #[arg(long, value_name = "SEED", conflicts_with_all = ["faults", "first_seed"])]
    replay: Option<u64>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut command = cargo();
    command.args(["test", "--lib"]);
    let test = match options.replay {
        Some(_) => "one_seed_with_its_log",
        None => {
            command.arg("--release");
            for setting in ["debug-assertions=true", "overflow-checks=true", "codegen-units=16"] {
                command.args(["--config", &format!("profile.release.package.optail.{setting}")]);
            }
            "many_seeds"
        }
    };
    command.args(["--", "--ignored", "--no-capture", "--exact", &format!("simulator::tests::{test}")]);
    command.env("SIMULATE_FIRST_SEED", options.replay.unwrap_or(options.first_seed).to_string());
    command.env("SIMULATE_FAULTS", options.faults.to_string());
    ensure!(command.status()?.success(), "the simulation failed");
    Ok(())
}
