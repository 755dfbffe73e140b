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
    let optail = optail()?.with_variable("OPTAIL_URI", &REPLICA_SET.uri());
    fs::write(optail.home().join("typo.toml"), "inclued = [\"shop\"]")?;
    let broker = BROKER.address();
    for (flags, code, facts) in [
        (&["--config", "typo.toml"][..], "setting-unknown", &["inclued", "include"][..]),
        (&["--config", "absent.toml"], "config-file-unreadable", &["absent.toml"]),
        (&["--uri", "localhost:27017"], "uri-invalid", &["mongodb://", "fix:"]),
        (&["--uri", "mongodb://127.0.0.1:port"], "uri-invalid", &["--uri", "fix:"]),
        (&["--uri", "mongodb://127.0.0.1:1,127.0.0.1:2/?directConnection=true"], "uri-invalid", &["--uri"]),
        (&["--from", "yesterday"], "arguments-invalid", &["yesterday", "RFC 3339"]),
        (&["--delivery", "exactly-once"], "kafka-required", &["--kafka"]),
        (&["--kafka", &broker, "--kafka-option", "acks=1"], "kafka-option-invalid", &["acks", "fix:"]),
        (
            &["--kafka", &broker, "--kafka-option", "lingr.ms=1"],
            "kafka-option-invalid",
            &["lingr.ms", "fix:"],
        ),
        (&["--kafka", &broker, "--topic", "{table}"], "arguments-invalid", &["{coll}"]),
    ] {
        optail.spawn(flags)?.fails_with(2, code, facts)?;
    }
    Ok(())
}

#[test]
fn a_secret_that_strays_from_its_flag_is_not_repeated() -> Result<()> {
    let optail = optail()?.with_variable("OPTAIL_URI", &REPLICA_SET.uri());
    let to_kafka = optail.clone().with(&["--kafka", &BROKER.address()]);
    for (run, code) in [
        (optail.spawn(&["mongodb://user:sesame@127.0.0.1"])?, "arguments-invalid"),
        (optail.spawn(&["--password", "open", "sesame"])?, "arguments-invalid"),
        (
            to_kafka.on_another_host()?.spawn(&["--kafka-option", "sasl.password sesame=="])?,
            "kafka-option-invalid",
        ),
        (
            to_kafka.with_variable("OPTAIL_KAFKA_OPTION", "ssl.key.password=open,sesame=x").spawn(&[])?,
            "kafka-option-invalid",
        ),
    ] {
        let log = run.fails_with(2, code, &["secret"])?.log()?;
        assert!(!log.contains("sesame"), "{log}");
    }
    Ok(())
}

#[test]
fn a_mistyped_event_id_is_not_saved() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..1)?;
    let mistyped = format!("{:08x}7fffffff-00000000-00000000", REPLICA_SET.mark()?.time);
    stream.optail.spawn(&["--from", &mistyped])?.fails_with(2, "start-not-found", &["--from"])?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [0]);
    Ok(())
}
