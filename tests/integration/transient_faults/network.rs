//! Connections that break off or hang, through a proxy.

use std::sync::mpsc;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::servers::proxy::{Action, Message, Protocol};
use xtask::servers::{Port, Proxy};

use crate::fixtures::*;
use crate::http::Http;

fn proxied_stream() -> Result<(Proxy, Stream)> {
    let proxy = Proxy::start(Port::reserve()?, &REPLICA_SET.members[0].address(), Protocol::MongoDb)?;
    let stream =
        Stream::through(&REPLICA_SET, &format!("mongodb://{}/?directConnection=true", proxy.address()))?;
    Ok((proxy, stream))
}

/// Applies the action to the next message that `is_meant`, and to no other. The receiver is told when that happens.
fn once(
    proxy: &Proxy,
    action: Action,
    is_meant: impl Fn(&Message<'_>) -> bool + Send + 'static,
) -> mpsc::Receiver<()> {
    let (sender, receiver) = mpsc::channel();
    let mut sender = Some(sender);
    proxy.set_rule(move |message| match sender.take_if(|_| is_meant(message)) {
        Some(sender) => sender.send(()).map_or(Action::Pass, |()| action),
        None => Action::Pass,
    });
    receiver
}

#[test]
fn a_reply_to_a_snapshot_read_or_a_lookup_that_breaks_off_is_asked_for_again() -> Result<()> {
    let (proxy, stream) = proxied_stream()?;
    let stream = stream.with_snapshot().with(&["--full-document", "lookup"]);
    let has_documents = |message: &Message<'_>| message.contains("padding") && !message.contains("oplog.rs");
    stream.insert_padded(0..3, 10_000)?;

    let cut = once(&proxy, Action::CutAfter(5000), has_documents);
    let mut run = stream.optail.spawn(&[])?;
    run.wait_for("snapshot-complete", &[])?;
    cut.try_recv()?;

    let cut = once(&proxy, Action::CutAfter(5000), has_documents);
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "n": 1 } }).wait()?;
    let events = run.wait_for_events(4)?;
    cut.try_recv()?;
    assert_eq!((distinct(ids(&events[..3])), ids(&events[3..])), (numbers(0..3), vec![1]));
    assert_eq!(events[3]["fullDocument"]["n"], 1);
    Ok(())
}

#[test]
fn a_cursor_whose_connection_hangs_is_reported_and_given_up_as_soon_each_time() -> Result<()> {
    let (proxy, stream) = proxied_stream()?;
    let mut run = stream.optail.start(&[])?;
    for times in 1..=3 {
        let hole =
            once(&proxy, Action::BlackHole, |message| message.is_request && message.contains("getMore"));
        run.wait_until("a request to vanish", |_| Ok(hole.try_recv().is_ok()))?;
        publishes_next(&stream, &mut run)?;
        assert_eq!(run.count("mongodb-unreachable", &["WARN", "10 s"])?, times, "{}", run.log()?);
    }
    Ok(())
}

#[test]
fn every_read_sets_its_own_time_limit() -> Result<()> {
    // The first field of a request is the command's name.
    const COMMAND_OFFSET: usize = 26;
    let ((proxy, stream), http) = (proxied_stream()?, Http::new()?);
    let (sender, reads) = mpsc::channel();
    proxy.set_rule(move |message| {
        let is_named = |name: &&str| message.bytes[COMMAND_OFFSET..].starts_with(name.as_bytes());
        if let Some(name) = ["find", "aggregate", "count"].into_iter().find(is_named) {
            sender.send((name, message.contains("maxTimeMS"))).ok();
        }
        Action::Pass
    });
    stream.insert(0..3)?;
    let stream = stream.with_snapshot().with(&["--full-document", "lookup"]);
    stream.optail.check(&[])?.exits_with(0)?;
    let mut run = stream.optail.spawn(&[&http.flag()])?;
    run.wait_for("snapshot-complete", &[])?;
    stream.items.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    run.wait_for_events(4)?;
    http.wait_for(&mut run, "/readyz", 200, "ready")?;

    let seen = std::collections::BTreeSet::from_iter(reads.try_iter());
    assert_eq!(Vec::from_iter(seen), [("aggregate", true), ("count", true), ("find", true)]);
    Ok(())
}
