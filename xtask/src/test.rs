//! The two tiers of tests. Those of the full tier are marked `#[ignore]`, so that `cargo test` is the quick one.

use anyhow::{Context, Result, ensure};
use xtask::chaos::{self, Plan};

use crate::{build_optail, cargo, install};

pub fn quick() -> Result<()> {
    install(false)?;
    cargo_test(&[])
}

pub fn full() -> Result<()> {
    install(true)?;
    cargo_test(&[])?;
    // Most of these start servers of their own, which a small machine cannot run eight sets of.
    cargo_test(&["--ignored", "--test-threads", "4"])?;
    for plan in long_chaos_runs() {
        println!("chaos run: {plan:?}");
        println!("{}", chaos::run(&build_optail()?, &plan).with_context(|| format!("in {plan:?}"))?);
    }
    Ok(())
}

fn cargo_test(flags: &[&str]) -> Result<()> {
    ensure!(cargo().args(["test", "--"]).args(flags).status()?.success(), "the tests failed");
    Ok(())
}

/// The runs of the table in docs/testing.md.
fn long_chaos_runs() -> [Plan; 4] {
    let of = |faults| Plan { seed: 7, faults, ..Plan::default() };
    [
        of(70),
        Plan { sharded: true, ..of(32) },
        Plan { pool: Some("shards".to_owned()), ..of(49) },
        Plan { pool: Some("standby".to_owned()), ..of(28) },
    ]
}
