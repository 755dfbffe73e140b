//! Settings, and what a first start says when they are wrong.

use std::fs;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use bson::doc;
use xtask::servers::{BrokerPlan, DEFAULT_MONGODB, Mongod, Port};
use xtask::{Wait, wait_until};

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
fn a_broker_that_advertises_an_address_out_of_reach_is_named() -> Result<()> {
    let closed = Port::reserve()?;
    let plan = BrokerPlan {
        listeners: vec![("OUTSIDE", "PLAINTEXT")],
        misadvertised: Some(("OUTSIDE", closed.address())),
        ..BrokerPlan::default()
    };
    let broker = plan.start()?;
    let run = Stream::new()?.optail.spawn(&["--kafka", &broker.address_of("OUTSIDE")?])?;
    run.exits_with(1)?.says(&[&closed.address(), "advertised.listeners"])?;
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

#[test]
fn an_unreachable_server_fails_a_first_start() -> Result<()> {
    let silent = Port::reserve()?;
    let address = silent.address();
    let to_mongodb = optail()?.spawn(&["--uri", &format!("mongodb://{address}")])?;
    let to_kafka = Stream::new()?.optail.spawn(&["--kafka", &address])?;
    to_mongodb.exits_with(1)?.says(&["cannot reach MongoDB at", &address, "fix:"])?;
    to_kafka.exits_with(1)?.says(&["cannot reach Kafka at", &address, "fix:"])?;
    Ok(())
}

#[test]
fn a_server_without_an_oplog_is_explained() -> Result<()> {
    let standalone = Mongod::start(DEFAULT_MONGODB, vec![])?;
    let run = optail()?.spawn(&["--uri", &format!("mongodb://{}", standalone.address())])?;
    run.exits_with(1)?.says(&["is a standalone server", "--replSet"])?;

    let uninitiated = Mongod::start(DEFAULT_MONGODB, vec!["--replSet=new".to_owned()])?;
    let run = optail()?.spawn(&["--uri", &format!("mongodb://{}", uninitiated.address())])?;
    run.exits_with(1)?.says(&["rs.initiate()"])?;
    Ok(())
}

#[test]
fn a_member_whose_advertised_address_is_out_of_reach_is_read_at_the_one_given() -> Result<()> {
    let member = Mongod::start(DEFAULT_MONGODB, vec!["--replSet=container".to_owned()])?;
    // A member must reach itself at the address that it advertises, but only while the set is initiated.
    let advertised = Port::reserve()?;
    while_forwarding(&advertised.address(), &member.address(), || {
        let config = doc! { "_id": "container", "members": [{ "_id": 0, "host": advertised.address() }] };
        member.admin(doc! { "replSetInitiate": config })?;
        wait_until("a primary", || Ok(member.is("isWritablePrimary")))
    })?;

    for (id, options) in (0..).zip(["", "/?replicaSet=container"]) {
        let mut run = optail()?.start(&["--uri", &format!("mongodb://{}{options}", member.address())])?;
        member.client().database("shop").collection("items").insert_one(doc! { "_id": id }).wait()?;
        assert_eq!(ids(&run.wait_for_events(1)?), [id]);
    }
    Ok(())
}

fn while_forwarding(from: &str, to: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let listener = TcpListener::bind(from)?;
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for client in listener.incoming().take_while(|_| !done.load(Ordering::SeqCst)) {
                let (client, server) = (client.unwrap(), TcpStream::connect(to).unwrap());
                for (mut source, mut sink) in
                    [(client.try_clone().unwrap(), server.try_clone().unwrap()), (server, client)]
                {
                    std::thread::spawn(move || {
                        std::io::copy(&mut source, &mut sink).and(sink.shutdown(Shutdown::Both))
                    });
                }
            }
        });
        let outcome = work();
        done.store(true, Ordering::SeqCst);
        TcpStream::connect(from)?;
        outcome
    })
}
