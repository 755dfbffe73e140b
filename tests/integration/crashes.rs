//! Kills and stops at any moment lose nothing.

use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use bson::doc;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use xtask::process::run_tool;
use xtask::records::{end_offsets, read_topic};
use xtask::workload::Transaction;

use crate::fixtures::*;

#[test]
fn kills_under_writes_lose_nothing_on_stdout() -> Result<()> {
    let stream = Stream::new()?;
    let mut rng = StdRng::seed_from_u64(1);
    let (written, mut seen) = under_writes(&stream, || {
        let mut seen = Vec::new();
        for _ in 0..20 {
            let mut run = stream.optail.spawn(&[])?;
            run.wait_for_events(rng.random_range(1..200))?;
            seen.extend(ids(&run.kill()?.events()?));
        }
        Ok(seen)
    })?;
    seen.extend(ids(&stream.optail.catch_up(&[])?.events()?));

    assert!(seen.is_sorted_by(|earlier, later| *later <= earlier + 1), "a restart may go back, never ahead");
    assert_eq!(distinct(seen), numbers(0..written));
    Ok(())
}

#[test]
fn kills_under_writes_lose_nothing_in_kafka() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "3"]);
    let mut rng = StdRng::seed_from_u64(2);
    let (written, ()) = under_writes(&stream, || {
        for _ in 0..12 {
            let goal = end_offsets(&BROKER, &stream.topic())? + rng.random_range(1..200);
            let mut run = stream.optail.spawn(&[])?;
            run.wait_until("more records", |_| Ok(end_offsets(&BROKER, &stream.topic())? >= goal))?;
            run.kill()?;
        }
        Ok(())
    })?;
    stream.optail.catch_up(&[])?;

    assert_eq!(distinct(record_ids(&read_topic(&BROKER, &stream.topic())?)), numbers(0..written));
    Ok(())
}

#[test]
fn stops_under_writes_repeat_nothing() -> Result<()> {
    let stream = Stream::new()?;
    let (written, mut seen) = under_writes(&stream, || {
        let mut seen = Vec::new();
        for signal in [xtask::Signal::SIGTERM, xtask::Signal::SIGINT].repeat(4) {
            let mut run = stream.optail.spawn(&[])?;
            run.wait_for_events(30)?;
            run.process.signal(signal)?;
            seen.extend(ids(&run.exits_with(0)?.events()?));
        }
        Ok(seen)
    })?;
    seen.extend(ids(&stream.optail.catch_up(&[])?.events()?));

    assert_eq!(seen, numbers(0..written));
    Ok(())
}

#[test]
fn a_kill_during_start_up_leaves_a_state_directory_that_opens() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..10)?;
    let mut rng = StdRng::seed_from_u64(3);
    for _ in 0..15 {
        let optail = stream.optail.on_another_host()?;
        let mut seen = Vec::new();
        for _ in 0..6 {
            let run = optail.spawn(&[])?;
            // Not a wait for anything: it chooses the moment of the kill.
            std::thread::sleep(Duration::from_micros(rng.random_range(0..40_000)));
            seen.extend(ids(&run.kill()?.events()?));
        }
        seen.extend(ids(&optail.catch_up(&[])?.events()?));
        assert_eq!(distinct(seen), numbers(0..10));
    }
    Ok(())
}

#[test]
fn a_large_transaction_resumes_in_its_middle() -> Result<()> {
    let stream = Stream::new()?;
    let mut transaction = Transaction::start(&REPLICA_SET.client)?;
    transaction
        .insert(&stream.items, (0..400).map(|id| doc! { "_id": id, "padding": "x".repeat(100_000) }))?;
    transaction.commit()?;

    let (mut run, mut output) = spawn_blocked(&stream.optail, &[])?;
    let start = stream.optail.position()?;
    let mut before_kill = Vec::new();
    run.wait_until("a checkpoint inside the transaction", |_| {
        before_kill.extend(read_events(&mut output, 2)?);
        Ok(!before_kill.is_empty()
            && stream.optail.position()?.as_str() > before_kill[0]["_id"].as_str().unwrap())
    })?;
    run.kill()?;
    assert!(stream.optail.position()? > start);
    before_kill.extend(read_events(&mut output, usize::MAX)?);

    let resumed = ids(&stream.optail.catch_up(&[])?.events()?);
    let published = i64::try_from(before_kill.len())?;
    assert_eq!(ids(&before_kill), numbers(0..published));
    assert!((1..=published).contains(&resumed[0]), "resumed at {} after {published}", resumed[0]);
    assert_eq!(resumed, numbers(resumed[0]..400));
    Ok(())
}

#[test]
fn a_transaction_prepared_before_the_checkpoint_is_published_at_its_commit() -> Result<()> {
    // A prepared transaction would hold up other tests' commands.
    let replica_set = xtask::servers::ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?;
    stream.insert(0..1)?;
    let mut transaction = Transaction::start(&replica_set.client)?;
    transaction.insert(&stream.items, [doc! { "_id": 2 }, doc! { "_id": 3 }])?;
    transaction.prepare()?;
    stream.insert(1..2)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0, 1]);

    transaction.commit()?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [2, 3]);
    Ok(())
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_keeps_the_rest() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert_padded(0..2000, 1000)?;
    let (run, mut output) = spawn_blocked(&stream.optail, &[])?;
    assert_eq!(ids(&read_events(&mut output, 1)?), [0]);
    drop(output);

    let log = run.exits_with(0)?.log()?.to_lowercase();
    assert!(!log.contains("error") && !log.contains("panic"), "{log}");
    let rest = ids(&stream.optail.catch_up(&[])?.events()?);
    assert!(rest[0] <= 1 && rest == numbers(rest[0]..2000), "resumed at {}", rest[0]);
    Ok(())
}

/// Freeing OpenSSL's state at exit races with the threads that are still ending, which crashes about one exit in
/// thousands.
#[test]
#[cfg(target_os = "linux")]
fn openssl_is_not_torn_down_at_exit() -> Result<()> {
    const WITNESS: &str = r#"
        #include <openssl/crypto.h>
        #include <stdio.h>
        __attribute__((destructor)) static void last(void) {
            fputs(OPENSSL_init_crypto(0, NULL) ? "OpenSSL is whole" : "OpenSSL is torn down", stderr);
        }"#;
    let optail = Stream::new()?.to(&BROKER).optail;
    std::fs::write(optail.home().join("witness.c"), WITNESS)?;
    let compile = ["-shared", "-fPIC", "witness.c", "-lcrypto", "-o", "witness.so"];
    run_tool(Command::new("cc").args(compile).current_dir(optail.home()))?;
    let log = optail.with_variable("LD_PRELOAD", "./witness.so").catch_up(&[])?.log()?;
    assert!(log.contains("OpenSSL is whole"), "{log}");
    Ok(())
}
