use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rayon::prelude::*;
use tokio::time::Instant;
use tracing_subscriber::fmt::format::Writer as LogWriter;

use super::run::{Outcome, in_virtual_time, simulate};
use super::scenario::{Mode, Profile, Scenario};
use super::world::PlantedBug;
use crate::runtime::{on_own_thread, unix_millis};

const QUICK_SEEDS: u64 = 60;

fn failure_of(seed: u64, Outcome { scenario, verdict, .. }: &Outcome) -> Option<String> {
    let broken = verdict.as_ref().err()?;
    Some(format!(
        "seed {seed}: {broken}\n  {scenario:?}\n  replay it with `cargo xtask simulate --replay {seed}`"
    ))
}

#[test]
fn the_promises_hold_in_every_mode_and_profile() {
    let (mut modes, mut profiles, mut faults) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
    let outcomes: Vec<_> =
        (0..QUICK_SEEDS).into_par_iter().map(|seed| (seed, simulate(seed, None, |_| {}))).collect();
    let spans_read: u64 = outcomes.iter().map(|(_, outcome)| outcome.spans_read).sum();
    assert!(spans_read > 100, "only {spans_read} spans of backlogs were read ahead");
    for (seed, outcome) in outcomes {
        assert_eq!(failure_of(seed, &outcome), None);
        modes.insert(outcome.scenario.mode);
        profiles.insert(outcome.scenario.profile);
        faults.extend(outcome.faults.into_keys());
    }
    assert_eq!((modes.len(), profiles.len(), faults.len()), (5, 5, 26), "{modes:?} {profiles:?} {faults:?}");
}

#[test]
fn a_seed_replays_exactly() {
    let traces = |_| Vec::from_iter((100..108).map(|seed| simulate(seed, None, |_| {}).trace));
    let [first, second] = [(); 2].map(traces);
    assert_eq!(first, second);
    assert_eq!(BTreeSet::from_iter(&first).len(), first.len(), "the trace does not tell seeds apart");
}

#[test]
fn the_wall_clock_of_every_task_follows_virtual_time() {
    let (before, after) = in_virtual_time(async {
        let before = unix_millis();
        tokio::time::advance(Duration::from_secs(60)).await;
        (before, on_own_thread(|| async { unix_millis() }).await.unwrap())
    });
    assert_eq!(after - before, 60_000);
}

#[test]
fn a_checkpoint_that_is_saved_early_is_caught() {
    assert_caught(PlantedBug::EarlyCheckpoint, Mode::AtLeastOnce, "skipped");
}

#[test]
fn a_missed_fence_is_caught() {
    assert_caught(PlantedBug::MissedFence, Mode::ExactlyOnce, "does not ascend");
}

#[test]
fn a_skipped_migration_barrier_is_caught() {
    assert_caught(PlantedBug::SkippedBarrier, Mode::PoolShards, "skipped");
}

#[test]
fn a_snapshot_that_leaves_out_documents_is_caught() {
    assert_caught(PlantedBug::IncompletePage, Mode::ExactlyOnce, "lacks document");
}

#[test]
fn a_page_that_is_ahead_of_the_stream_is_caught() {
    assert_caught(PlantedBug::PageAheadOfStream, Mode::Stdout, "inexact snapshot");
}

#[test]
fn a_sweep_that_deletes_a_document_that_exists_is_caught() {
    assert_caught(PlantedBug::SweepWithoutLookup, Mode::ExactlyOnce, "no mirror: the topic has None");
}

#[test]
fn a_sweep_that_misses_a_key_is_caught() {
    assert_caught(PlantedBug::IncompleteReadBack, Mode::AtLeastOnce, "no mirror: the topic has Some");
}

/// The seed that catches the bug must pass without it.
fn assert_caught(bug: PlantedBug, mode: Mode, symptom: &str) {
    let adjust = |scenario: &mut Scenario| {
        (scenario.mode, scenario.profile, scenario.is_sharded) =
            (mode, Profile::Everything, mode == Mode::PoolShards);
        scenario.is_compacted = symptom.starts_with("no mirror");
        scenario.starts_with_snapshot |= scenario.is_compacted;
        scenario.looks_up |= scenario.is_compacted;
        (scenario.write_gap_ms, scenario.fault_gap_ms) = (60, 300);
    };
    let catching =
        (0..60).find(|&seed| simulate(seed, Some(bug), adjust).verdict.is_err_and(|it| it.contains(symptom)));
    let seed = catching.expect("no seed catches it");
    assert_eq!(simulate(seed, None, adjust).verdict, Ok(()), "seed {seed}");
}

fn variable(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap())
}

#[test]
#[ignore = "`cargo xtask simulate` runs it"]
fn many_seeds() {
    let first = variable("SIMULATE_FIRST_SEED").unwrap_or(QUICK_SEEDS);
    let (wanted, next_seed) = (variable("SIMULATE_FAULTS").unwrap_or(10_000), AtomicU64::new(first));
    let totals = Mutex::new((BTreeMap::<_, u64>::new(), 0, Vec::new()));
    let work = || loop {
        let seed = next_seed.fetch_add(1, Ordering::Relaxed);
        let outcome = std::panic::catch_unwind(|| simulate(seed, None, |_| {}));
        let outcome = outcome.unwrap_or_else(|_| panic!("seed {seed} panicked"));
        let (faults, changes, failures) = &mut *totals.lock().unwrap();
        failures.extend(failure_of(seed, &outcome));
        outcome.faults.into_iter().for_each(|(kind, count)| *faults.entry(kind).or_default() += count);
        *changes += outcome.changes;
        if faults.values().sum::<u64>() >= wanted || failures.len() >= 10 {
            return;
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().unwrap().get()).for_each(|_| _ = scope.spawn(work))
    });

    let (faults, changes, failures) = totals.into_inner().unwrap();
    faults.iter().for_each(|(kind, count)| println!("{count:>9} {kind}"));
    let (total, last) = (faults.values().sum::<u64>(), next_seed.into_inner() - 1);
    println!("{total:>9} faults over {changes} changes, with the seeds {first} to {last}");
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "`cargo xtask simulate --replay` runs it"]
fn one_seed_with_its_log() {
    let seed = variable("SIMULATE_FIRST_SEED").unwrap_or(0);
    thread_local!(static BEGAN: Instant = Instant::now());
    let virtual_time: fn(&mut LogWriter<'_>) -> fmt::Result =
        |writer| write!(writer, "{:8.3}", BEGAN.with(Instant::elapsed).as_secs_f64());
    let log =
        tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_target(false).with_ansi(false);
    let outcome = tracing::subscriber::with_default(log.with_timer(virtual_time).finish(), || {
        simulate(seed, None, |_| {})
    });
    assert!(outcome.verdict.is_ok(), "{}", failure_of(seed, &outcome).unwrap());
}
