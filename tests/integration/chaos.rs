//! A short run of `cargo xtask chaos`.

use anyhow::Result;
use xtask::chaos::{Plan, run};

use crate::fixtures::optail;

#[test]
fn every_kind_of_fault_leaves_kafka_equal_to_the_change_stream() -> Result<()> {
    let report = run(&optail()?, &Plan { seed: 1, faults: 14, ..Plan::default() })?;
    assert!(report.faults.len() == 14 && report.rolled_back > 0 && report.changes > 100, "{report}");
    Ok(())
}

#[test]
#[ignore = "full tier: a further chaos run"]
fn the_same_holds_on_a_sharded_cluster() -> Result<()> {
    let report = run(&optail()?, &Plan { seed: 1, faults: 16, sharded: true, ..Plan::default() })?;
    assert!(report.faults.len() == 16 && report.moved > 10, "{report}");
    Ok(())
}

#[test]
#[ignore = "full tier: a further chaos run"]
fn and_for_a_pool_with_one_shard_far_behind() -> Result<()> {
    let report =
        run(&optail()?, &Plan { seed: 1, faults: 7, pool: Some("shards".into()), ..Plan::default() })?;
    assert!(report.faults.len() == 7 && report.moved > 10 && report.chunk_migrations > 10, "{report}");
    Ok(())
}

#[test]
#[ignore = "full tier: a further chaos run"]
fn and_when_restarts_change_the_source() -> Result<()> {
    let report = run(&optail()?, &Plan { seed: 1, faults: 20, change_source: true, ..Plan::default() })?;
    assert!(report.source_changes > 6 && report.changes > 100, "{report}");
    Ok(())
}

#[test]
fn no_transaction_is_torn_and_no_heartbeat_is_ahead_of_its_events() -> Result<()> {
    let report = run(&optail()?, &Plan { seed: 2, faults: 14, metadata: true, ..Plan::default() })?;
    assert!(report.metadata.is_some_and(|it| it.transactions > 100 && it.heartbeats > 3), "{report}");
    Ok(())
}

#[test]
#[ignore = "full tier: a further chaos run"]
fn nor_in_a_pool() -> Result<()> {
    let plan = Plan { seed: 2, faults: 7, metadata: true, pool: Some("shards".into()), ..Plan::default() };
    let report = run(&optail()?, &plan)?;
    assert!(report.metadata.is_some_and(|it| it.transactions > 100 && it.heartbeats > 0), "{report}");
    Ok(())
}

#[test]
fn the_check_fails_when_a_checkpoint_is_saved_early() -> Result<()> {
    let outcome = run(&optail()?, &Plan { seed: 1, save_checkpoint_early: true, ..Plan::default() });
    let error = outcome.err().expect("the check must fail");
    assert!(error.root_cause().to_string().starts_with("lost or out of order"), "{error:?}");
    Ok(())
}
