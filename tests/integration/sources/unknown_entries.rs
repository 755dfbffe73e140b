//! An entry that optail does not understand is passed through the change stream.
//!
//! optail knows every entry that the servers here log, also with their feature flags. So a proxy misspells the field that
//! one flag adds, which leaves optail where it would be had that field come with a later release.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::servers::proxy::{Action, Message, Protocol, Proxy};
use xtask::servers::{ClusterPlan, MONGODB_VERSIONS, Port, ReplicaSetPlan};
use xtask::workload::Transaction;

use super::*;
use crate::http::Http;

const RECORD_IDS: &str = "--setParameter=featureFlagRecordIdsReplicated=true";
const MARK: &str = "of a later release";

fn misspell_record_id(message: &Message<'_>) -> Action {
    let field = message.bytes.windows(5).rposition(|bytes| bytes == b"\x12rid\0");
    match field.filter(|_| message.contains("local.oplog.rs") && message.contains(MARK)) {
        Some(at) => Action::Patch { at: at + 2, byte: b'x' },
        None => Action::Pass,
    }
}

#[test]
fn on_a_cluster_the_events_of_its_time_are_not_repeated() -> Result<()> {
    let options = vec![RECORD_IDS.to_owned()];
    let cluster = ClusterPlan { version: MONGODB_VERSIONS[4], options, ..ClusterPlan::of(1) }.start()?;
    let proxy = proxy_before_first_shard(&cluster)?;
    proxy.set_rule(misspell_record_id);
    let stream = Stream::through(&cluster, &cluster.uri())?;
    stream.insert(0..1)?;
    let mut transaction = Transaction::start(&cluster.client)?;
    transaction.insert(&stream.items, [doc! { "_id": 1 }, doc! { "_id": 2, "kind": MARK }])?;
    transaction.commit()?;

    let events = stream.optail.catch_up(&[])?.reports("source-changed", &["rxd"])?.events()?;
    assert_eq!(ids(&events), [0, 1, 2]);
    assert_ids_ascend(&events);
    let stopped =
        stream.optail.on_another_host()?.spawn(&OPLOG)?.fails_with(1, "oplog-entry-invalid", &["rxd"])?;
    assert_eq!(ids(&stopped.events()?), [0, 1]);
    Ok(())
}

#[test]
fn nothing_is_lost_or_repeated_and_the_stream_returns_to_the_oplog() -> Result<()> {
    let options = vec![RECORD_IDS.to_owned()];
    let replica_set =
        ReplicaSetPlan { version: MONGODB_VERSIONS[4], options, ..ReplicaSetPlan::of(1) }.start()?;
    let proxy = Proxy::start(Port::reserve()?, &replica_set.members[0].address(), Protocol::MongoDb)?;
    proxy.set_rule(misspell_record_id);
    let stream =
        Stream::through(&replica_set, &format!("mongodb://{}/?directConnection=true", proxy.address()))?;
    let http = Http::new()?;
    let mut run = stream.optail.start(&[&http.flag()])?;

    let (written, ()) = under_writes(&stream, || {
        run.wait_for_events(10)?;
        stream.items.insert_one(doc! { "_id": -1, "kind": MARK }).wait()?;
        run.wait_for("source-changed", &["change stream", "rxd"])?;
        http.wait_for(&mut run, "/metrics", 200, r#"source="change-stream",reason="unknown-entry"} 1"#)?;
        http.wait_for(&mut run, "/metrics", 200, r#"source="oplog",reason="preferred"} 1"#)?;
        run.wait_for_events(run.events()?.len() + 10).map(drop)
    })?;
    assert_eq!(distinct(ids(&run.wait_for_events(usize::try_from(written)? + 1)?)), numbers(-1..written));
    let output = run.stop()?.output()?;

    // A backlog with the entry is passed too, but not where the setting allows only the oplog.
    assert_eq!(
        stream.optail.on_another_host()?.catch_up(&[])?.reports("source-changed", &[])?.output()?,
        output
    );
    stream.optail.on_another_host()?.spawn(&OPLOG)?.fails_with(1, "oplog-entry-invalid", &["rxd"])?;
    proxy.pass_all();
    assert_eq!(stream.optail.on_another_host()?.catch_up(&OPLOG)?.output()?, output);
    Ok(())
}
