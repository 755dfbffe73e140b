//! SIGHUP, as log rotation or a closed terminal sends it.

use anyhow::Result;
use nix::sys::signal::Signal;
use xtask::records::wait_for_records;

use crate::fixtures::*;

#[test]
fn sighup_is_logged_and_the_stream_goes_on() -> Result<()> {
    let stream = Stream::new()?;
    let mut run = stream.optail.start(&[])?;
    for count in 1..=2 {
        run.process.signal(Signal::SIGHUP)?;
        run.wait_until("the signal to be logged", |run| Ok(run.count("sighup-ignored", &[])? == count))?;
        publishes_next(&stream, &mut run)?;
    }
    run.stop().map(drop)
}

#[test]
fn sighup_does_not_take_a_daemon_out_of_its_pool() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--pool", "standby"]);
    let mut run = stream.optail.spawn(&[])?;
    stream.insert(0..1)?;
    wait_for_records(&BROKER, &stream.topic(), 1)?;
    run.process.signal(Signal::SIGHUP)?;
    run.wait_for("sighup-ignored", &[])?;
    stream.insert(1..2)?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 2)?), [0, 1]);
    run.stop().map(drop)
}
