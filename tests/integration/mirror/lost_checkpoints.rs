//! A stream whose checkpoint is gone from everywhere does not start from now and leave its topics stale.

use xtask::records::wait_for_records;
use xtask::transaction::OpenTransaction;

use super::deleted_topics::{create_with_first_record, delete, mirror_from_now};
use super::*;
use crate::check::check;
use crate::pool::standby;

fn delete_documents_and_checkpoint_topic(stream: &Stream) -> Result<()> {
    delete(&stream.checkpoint_topic())?;
    Ok(stream.items.delete_many(doc! { "_id": { "$lt": 10 } }).wait().map(drop)?)
}

#[test]
fn a_stream_that_has_lost_every_copy_of_its_checkpoint_does_not_pass_for_a_new_one() -> Result<()> {
    for (way_out, live) in [
        (&["--from", "snapshot"][..], 10..20),
        (&["--on-history-lost", "snapshot"], 10..20),
        (&["--on-history-lost", "skip"], 0..20),
        (&[], 0..20),
    ] {
        let stream = mirror_from_now()?;
        stream.optail.catch_up(&[])?;
        fill(&stream.items, 0..20, 1)?;
        stream.optail.catch_up(&[])?;
        delete_documents_and_checkpoint_topic(&stream)?;
        let host = stream.optail.on_another_host()?;
        check(&host, &[], 3)?.fails("checkpoint-lost", &[])?;
        host.spawn(&[])?.fails_with(3, "checkpoint-lost", &[&stream.topic(), "--from snapshot"])?;
        if way_out.is_empty() {
            host.checkpoint(&["reset"])?.exits_with(0)?;
        }
        host.catch_up(way_out)?;
        assert_eq!(live_ids(&stream.topic())?, numbers(live), "{way_out:?}");
    }
    Ok(())
}

#[test]
fn a_pool_that_has_lost_its_checkpoint_topic_waits_for_a_daemon_with_a_state_directory() -> Result<()> {
    let stream = mirror_from_now()?;
    let mut pool = standby(&stream);
    let old = pool.add(&[])?;
    pool.run(old)?.wait_until_streaming()?;
    fill(&stream.items, 0..20, 1)?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    pool.stop()?;
    delete_documents_and_checkpoint_topic(&stream)?;
    pool.outsider()?.spawn(&[])?.fails_with(3, "checkpoint-lost", &["state directory"])?;
    pool.revive(old)?;
    pool.run(old)?.wait_until_streaming()?;
    stream.optail.verify(&[])?.exits_with(0)?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn neither_another_writers_first_records_nor_a_checkpoint_of_stdout_hide_the_loss() -> Result<()> {
    let stream = mirror_from_now()?;
    create_with_first_record(&stream.topic(), Duration::ZERO)?;
    stream.optail.catch_up(&[])?;
    fill(&stream.items, 0..20, 1)?;
    stream.optail.catch_up(&["--delivery", "exactly-once"])?;
    delete_documents_and_checkpoint_topic(&stream)?;
    let host =
        optail()?.with(&["--uri", &REPLICA_SET.uri(), "--name", &stream.name, "--include", &stream.name]);
    host.catch_up(&[])?;
    host.spawn(&["--kafka", &BROKER.address()])?
        .fails_with(3, "checkpoint-lost", &[&stream.topic()])
        .map(drop)
}

#[test]
fn a_new_stream_does_not_wait_for_another_writers_transaction_in_its_topic() -> Result<()> {
    let stream = mirror_from_now()?;
    let topic = stream.topic();
    BROKER.create_topic(&topic, 1)?;
    let other = OpenTransaction::begin(&BROKER, &topic)?;
    let run = stream.optail.start(&[])?;
    fill(&stream.items, 0..5, 1)?;
    other.abort()?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &topic, 5)?), numbers(0..5));
    run.stop().map(drop)
}
