//! Servers that are set up wrongly, as `check` and a first `run` explain them.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use bson::doc;
use xtask::servers::{BrokerPlan, Mongod, Port, default_mongodb};
use xtask::{Wait, wait_until};

use super::{check, findings_of};
use crate::fixtures::*;

#[test]
fn a_broker_that_advertises_an_address_out_of_reach_is_named() -> Result<()> {
    let closed = Port::reserve()?;
    let plan = BrokerPlan {
        listeners: vec![("OUTSIDE", "PLAINTEXT")],
        misadvertised: Some(("OUTSIDE", closed.address())),
        // Kafka's default, which one broker cannot meet.
        properties: "transaction.state.log.replication.factor=3".to_owned(),
        ..BrokerPlan::default()
    };
    let broker = plan.start()?;
    let optail = Stream::new()?.optail;
    let (outside, facts) =
        (["--kafka", &broker.address_of("OUTSIDE")?], [&closed.address(), "advertised.listeners"]);
    optail.spawn(&outside)?.fails_with(1, "kafka-broker-unreachable", &facts)?;
    check(&optail, &outside, 1)?.fails("kafka-broker-unreachable", &facts)?;

    check(&optail, &["--kafka", &broker.address(), "--delivery", "exactly-once"], 1)?.fails(
        "kafka-transactions-unavailable",
        &["3 brokers", "has 1", "transaction.state.log.replication.factor"],
    )?;
    Ok(())
}

#[test]
fn an_unreachable_server_fails_a_first_start() -> Result<()> {
    let silent = Port::reserve()?;
    let address = silent.address();
    let to_mongodb = optail()?.spawn(&["--uri", &format!("mongodb://{address}")])?;
    let to_kafka = Stream::new()?.optail.spawn(&["--kafka", &address])?;
    let to_both = optail()?.check(&["--uri", &format!("mongodb://{address}"), "--kafka", &address])?;
    findings_of(to_both, 1)?
        .fails("mongodb-unreachable", &[&address, "--uri"])?
        .fails("kafka-unreachable", &[&address, "--kafka"])?;
    to_mongodb.fails_with(1, "mongodb-unreachable", &[&address, "fix:"])?;
    to_kafka.fails_with(1, "kafka-unreachable", &[&address, "fix:"])?;
    Ok(())
}

#[test]
fn a_server_without_an_oplog_is_explained() -> Result<()> {
    let standalone = Mongod::start(default_mongodb(), vec![])?;
    let uninitiated = Mongod::start(default_mongodb(), vec!["--replSet=new".to_owned()])?;
    for (server, code, fix) in
        [(standalone, "not-a-replica-set", "--replSet"), (uninitiated, "member-not-ready", "rs.initiate()")]
    {
        let optail = optail()?.with(&["--uri", &format!("mongodb://{}", server.address())]);
        check(&optail, &[], 1)?.fails(code, &[fix])?;
        optail.spawn(&[])?.fails_with(1, code, &[fix])?;
    }
    Ok(())
}

#[test]
fn a_member_whose_advertised_address_is_out_of_reach_is_read_at_the_one_given() -> Result<()> {
    let member = Mongod::start(default_mongodb(), vec!["--replSet=container".to_owned()])?;
    // A member must reach itself at the address that it advertises, but only while the replica set is initiated.
    let advertised = Port::reserve()?;
    // No DNS query can hold a label this long, so it fails to resolve without any server being asked. The
    // server takes `127.` for a local name, and refuses to mix those with others.
    let unresolvable = format!("127.{}:27017", "container".repeat(8));
    while_forwarding(&advertised.address(), &member.address(), || {
        let own = doc! { "_id": 0, "host": advertised.address() };
        member.admin(doc! { "replSetInitiate": { "_id": "container", "members": [&own] } })?;
        wait_until("a primary", || Ok(member.is("isWritablePrimary")))?;
        let other = doc! { "_id": 1, "host": &unresolvable, "votes": 0, "priority": 0 };
        member
            .admin(doc! { "replSetReconfig": { "_id": "container", "version": 9, "members": [own, other] } })
            .map(drop)
    })?;

    for (id, options) in (0..).zip(["", "/?replicaSet=container"]) {
        let mut run = optail()?.start(&["--uri", &format!("mongodb://{}{options}", member.address())])?;
        member.client().database("shop").collection("items").insert_one(doc! { "_id": id }).wait()?;
        assert_eq!(ids(&run.wait_for_events(1)?), [id]);
    }

    let optail =
        optail()?.with(&["--uri", &format!("mongodb://{}/?serverSelectionTimeoutMS=1000", member.address())]);
    let (mut run, advice) = (optail.start(&[])?, "container network");
    check(&optail, &[], 0)?
        .confirms(&[&member.address(), "primary"])?
        .warns("mongodb-unreachable", &[&unresolvable, advice])?;
    run.wait_for("mongodb-unreachable", &[advice])?;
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
