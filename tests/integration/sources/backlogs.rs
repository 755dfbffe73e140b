//! A backlog is read on several cursors, and comes as it would from one.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use bson::doc;
use xtask::servers::Port;
use xtask::servers::proxy::{Action, Protocol, Proxy};
use xtask::workload::Transaction;

use super::*;

#[test]
fn its_slices_are_joined_without_a_gap_or_a_repeat() -> Result<()> {
    let proxy = Proxy::start(Port::reserve()?, &REPLICA_SET.members[0].address(), Protocol::MongoDb)?;
    let stream =
        Stream::through(&REPLICA_SET, &format!("mongodb://{}/?directConnection=true", proxy.address()))?;
    // The events of a transaction share their time, and it may fill several replies.
    for round in 0..6 {
        let first = round * 10_000;
        stream.insert_padded(first..first + 7000, 900)?;
        let mut transaction = Transaction::start(&REPLICA_SET.client)?;
        let in_transaction =
            (first + 7000..first + 10_000).map(|id| doc! { "_id": id, "padding": "x".repeat(900) });
        transaction.insert(&stream.items, in_transaction)?;
        transaction.commit()?;
    }
    // The delay keeps each request in flight for long enough to meet another.
    let (mut in_flight, (sender, at_once)) = (BTreeSet::new(), mpsc::channel());
    proxy.set_rule(move |message| {
        if message.is_request && message.contains("getMore") {
            in_flight.insert(message.connection);
            sender.send(in_flight.len()).ok();
            return Action::Delay(Duration::from_millis(20));
        }
        in_flight.remove(&message.connection);
        Action::Pass
    });
    let run = stream.optail.on_another_host()?.catch_up(&CHANGE_STREAM)?;
    assert!(at_once.try_iter().max() >= Some(2), "the backlog was not sliced");
    let (output, expected) = (run.output()?, stream.optail.catch_up(&OPLOG)?.output()?);
    assert_eq!(output.lines().count(), 60_000);
    assert!(output == expected);
    Ok(())
}
