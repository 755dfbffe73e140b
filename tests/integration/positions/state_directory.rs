//! A state directory that is damaged or gone is never taken for a first start.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use xtask::records::read_topic;

use crate::fixtures::*;

/// From now, so that a start that forgets its checkpoint loses events.
fn stream_from_now() -> Result<(Stream, PathBuf)> {
    let stream = Stream::new()?.with(&["--from", "now"]);
    let directory = stream.optail.home().join("optail-state");
    Ok((stream, directory))
}

fn truncate_all(directory: &Path, length: usize) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        match entry?.path() {
            path if path.is_dir() => truncate_all(&path, length)?,
            path if path.is_file() => {
                fs::write(&path, Vec::from_iter(fs::read(&path)?.into_iter().take(length)))?
            }
            _ => {}
        }
    }
    Ok(())
}

#[test]
fn damage_to_the_database_loses_no_event() -> Result<()> {
    let damages: [fn(&mut Vec<u8>); 3] = [Vec::clear, |bytes| bytes.truncate(100), |bytes| bytes[25] ^= 1];
    for damage in damages {
        let (stream, directory) = stream_from_now()?;
        stream.optail.catch_up(&[])?;
        stream.insert(0..10)?;
        let mut bytes = fs::read(directory.join("sled/db"))?;
        damage(&mut bytes);
        fs::write(directory.join("sled/db"), bytes)?;
        assert_eq!(
            ids(&stream.optail.catch_up(&[])?.reports("checkpoint-restored", &[])?.events()?),
            numbers(0..10)
        );
    }
    Ok(())
}

#[test]
fn with_every_file_damaged_each_start_stops_until_the_checkpoint_is_set() -> Result<()> {
    for length in [0, 40] {
        let (stream, directory) = stream_from_now()?;
        stream.optail.catch_up(&[])?;
        let position = stream.optail.position()?;
        stream.insert(0..10)?;
        truncate_all(&directory, length)?;
        for _ in 0..2 {
            stream.optail.spawn(&["--until", "now"])?.fails_with(
                1,
                "checkpoint-corrupt",
                &["checkpoint set"],
            )?;
        }
        stream.optail.check(&[])?.exits_with(1)?;
        stream.optail.checkpoint(&["set", &position])?.exits_with(0)?;
        assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), numbers(0..10));
    }
    Ok(())
}

#[test]
fn with_every_file_damaged_the_checkpoint_in_kafka_takes_over() -> Result<()> {
    let (stream, directory) = stream_from_now()?;
    let stream = stream.to(&BROKER);
    stream.optail.catch_up(&[])?;
    let position = stream.optail.position()?;
    stream.insert(0..10)?;
    truncate_all(&directory, 40)?;
    stream.optail.check(&[])?.exits_with(0)?;
    assert_eq!(stream.optail.position()?, position);
    stream.optail.catch_up(&[])?.reports("checkpoint-restored", &["checkpoint topic"])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..10));
    Ok(())
}

#[test]
fn a_directory_that_is_deleted_under_the_daemon_is_made_again() -> Result<()> {
    let (stream, directory) = stream_from_now()?;
    let delete_under = |run: &mut xtask::daemon::Run| {
        run.freeze()?;
        fs::rename(&directory, tempfile::tempdir_in(stream.optail.home())?.path().join("deleted"))?;
        run.thaw()
    };
    let mut run = stream.optail.start(&[])?;
    delete_under(&mut run)?;
    run.stop()?;
    stream.insert(0..10)?;

    let mut run = stream.optail.start(&[])?;
    assert_eq!(ids(&run.wait_for_events(10)?), numbers(0..10));
    delete_under(&mut run)?;
    run.wait_until("the control socket", |_| Ok(directory.join("control.sock").exists()))?;
    stream.optail.drain()?.exits_with(0)?;
    stream.insert(10..11)?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [10]);
    Ok(())
}
