//! The two tiers of tests. Those of the full tier are marked `#[ignore]`, so that `cargo test` is the quick one.

use anyhow::{Context, Result, ensure};
use xtask::chaos::{self, Plan};
use xtask::servers::MONGODB_VERSIONS;

use crate::{build_optail, cargo, install};

/// The tests that [`matrix`] repeats, each with the first version of MongoDB that can run it. The replica set's oracle
/// needs no repeating, as it goes through the versions and sources by itself.
const SUITE: [(&str, &str); 10] = [
    ("snapshot_scans::a_snapshot_is_exact", "5.0"),
    ("snapshot_output::", "5.0"),
    ("snapshot_triggers::", "5.0"),
    ("redaction::no_hidden_value", "5.0"),
    ("redaction::a_redacted_diff", "6.0"),
    ("mirror::workload::on_a_replica_set", "5.0"),
    ("exactly_once::", "5.0"),
    ("shaping::filters::without_pre_images", "5.0"),
    ("shaping::renames::", "5.0"),
    ("shaping::transactions::", "5.0"),
];
const CLUSTER_SUITE: [&str; 3] = [
    "cluster_stream::the_events_are_those_of_mongos",
    "cluster_snapshots::a_snapshot_is_exact",
    "mirror::workload::on_a_cluster",
];

pub fn quick() -> Result<()> {
    install(false)?;
    cargo_test(&[])
}

pub fn full() -> Result<()> {
    install(true)?;
    cargo_test(&[])?;
    // Most of these start servers of their own, which a small machine cannot run eight sets of.
    cargo_test(&["--ignored", "--test-threads", "4"])?;
    matrix()?;
    for plan in long_chaos_runs() {
        println!("chaos run: {plan:?}");
        println!("{}", chaos::run(&build_optail()?, &plan).with_context(|| format!("in {plan:?}"))?);
    }
    Ok(())
}

/// One suite through each source, on each version of MongoDB.
pub fn matrix() -> Result<()> {
    install(false)?;
    let mut failed = Vec::new();
    for version in MONGODB_VERSIONS {
        for source in ["change-stream", "oplog"] {
            println!("the suite on MongoDB {version}, with --source {source}");
            let tests = SUITE.iter().filter(|(_, since)| *since <= version).map(|(tests, _)| tests);
            let mut command = cargo();
            command.args(["test", "--test", "integration", "--"]).args(tests);
            // The oplog of a cluster is not read before 6.0.
            command.args(CLUSTER_SUITE.iter().filter(|_| source != "oplog" || version >= "6.0"));
            if !command.env("XTASK_MONGODB", version).env("XTASK_SOURCE", source).status()?.success() {
                failed.push((version, source));
            }
        }
    }
    ensure!(failed.is_empty(), "the suite failed with {failed:?}");
    Ok(())
}

fn cargo_test(flags: &[&str]) -> Result<()> {
    ensure!(cargo().args(["test", "--"]).args(flags).status()?.success(), "the tests failed");
    Ok(())
}

/// The runs of the table in docs/testing.md.
fn long_chaos_runs() -> [Plan; 7] {
    let of = |faults| Plan { seed: 7, faults, ..Plan::default() };
    [
        of(70),
        Plan { sharded: true, ..of(32) },
        Plan { change_source: true, ..of(40) },
        Plan { change_source: true, sharded: true, ..of(44) },
        Plan { pool: Some("shards".to_owned()), ..of(49) },
        Plan { pool: Some("standby".to_owned()), ..of(28) },
        Plan { metadata: true, ..of(42) },
    ]
}
