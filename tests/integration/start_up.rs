//! Settings, and what a first start says when they are wrong.

use std::fs;

use anyhow::Result;

use crate::fixtures::*;

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(1..2)?;
    let file = stream.optail.home().join("optail.toml");
    fs::write(&file, "\u{FEFF}# Saved on Windows\r\n\r\nJSON = \"canonical\"\r\n")?;
    let from_file =
        stream.optail.with(&["--config", file.to_str().unwrap()]).with_variable("OPTAIL_PORT", "tcp://x");
    let from_variable = from_file.clone().with_variable("OPTAIL_JSON", "relaxed");
    let from_flag = from_variable.clone().with(&["--json", "canonical"]);

    for (optail, canonical) in [(&from_file, true), (&from_variable, false), (&from_flag, true)] {
        let events = optail.on_another_host()?.catch_up(&[])?.events()?;
        assert_eq!(events[0]["documentKey"]["_id"].is_object(), canonical);
    }
    Ok(())
}

#[test]
fn the_sample_settings_work() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    let sample = concat!(env!("CARGO_MANIFEST_DIR"), "/config/optail.toml");
    assert_eq!(ids(&stream.optail.catch_up(&["--config", sample])?.events()?), [0]);
    Ok(())
}

#[test]
fn bad_settings_exit_2_with_cause_and_fix() -> Result<()> {
    let optail = optail()?.with_variable("OPTAIL_URI", &SET.uri());
    fs::write(optail.home().join("typo.toml"), "inclued = [\"shop\"]")?;
    let broker = BROKER.address();
    for (flags, message) in [
        (&["--config", "typo.toml"][..], &["is not a setting", "did you mean", "include"][..]),
        (&["--config", "absent.toml"], &["absent.toml"]),
        (&["--uri", "localhost:27017"], &["does not start with mongodb://", "fix:"]),
        (&["--uri", "mongodb://127.0.0.1:port"], &["--uri is not valid", "fix:"]),
        (&["--uri", "mongodb://127.0.0.1:1,127.0.0.1:2/?directConnection=true"], &["--uri is not valid"]),
        (&["--from", "yesterday"], &["yesterday", "RFC 3339"]),
        (&["--delivery", "exactly-once"], &["--kafka"]),
        (&["--kafka", &broker, "--kafka-option", "acks=1"], &["acks", "fix:"]),
        (&["--kafka", &broker, "--kafka-option", "lingr.ms=1"], &["lingr.ms", "fix:"]),
        (&["--kafka", &broker, "--topic", "{table}"], &["{coll}"]),
    ] {
        optail.spawn(flags)?.exits_with(2)?.says(message)?;
    }
    Ok(())
}

#[test]
fn a_secret_that_strays_from_its_flag_is_not_repeated() -> Result<()> {
    let optail = optail()?.with_variable("OPTAIL_URI", &SET.uri());
    let to_kafka = optail.clone().with(&["--kafka", &BROKER.address()]);
    for run in [
        optail.spawn(&["mongodb://user:sesame@127.0.0.1"])?,
        optail.spawn(&["--password", "open", "sesame"])?,
        to_kafka.on_another_host()?.spawn(&["--kafka-option", "sasl.password sesame=="])?,
        to_kafka.with_variable("OPTAIL_KAFKA_OPTION", "ssl.key.password=open,sesame=x").spawn(&[])?,
    ] {
        let log = run.exits_with(2)?.log()?;
        assert!(log.contains("not shown") && !log.contains("sesame"), "{log}");
    }
    Ok(())
}

#[test]
fn a_mistyped_event_id_is_not_saved() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    let mistyped = format!("{:08x}7fffffff-00000000-00000000", SET.mark()?.time);
    stream.optail.spawn(&["--from", &mistyped])?.exits_with(2)?.says(&["--from names an event"])?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0]);
    Ok(())
}
