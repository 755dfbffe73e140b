//! A pool takes new filters and rules while its daemons are restarted, or reloaded, one by one.

use xtask::pool::{Pool, ROOT};

use super::*;
use crate::check::check;
use crate::http::Http;

#[test]
fn a_daemon_with_new_rules_waits_ready_until_the_last_old_one_has_gone() -> Result<()> {
    let (stream, http) = (with_rule(Stream::new()?, TENANT_A)?.to(&BROKER), Http::new()?);
    let mut pool = Pool::new(&stream.optail, &REPLICA_SET.uri(), "standby");
    let (first, second) = (pool.add(&[&http.flag()])?, pool.add(&[])?);
    pool.owner(ROOT)?;
    insert_for_two_tenants(&stream, 0..10)?;

    rewrite(&stream, &rule("where = { tenant = 'b' }"))?;
    check(&pool.outsider()?, &[], 0)?.warns("pool-settings-pending", &["rule"])?;
    pool.drain(first)?;
    pool.revive(first)?;
    pool.run(first)?.wait_for("pool-settings-pending", &["rule"])?;
    http.wait_for(pool.run(first)?, "/readyz", 200, "ready")?;
    pool.daemons[first].0.snapshot(&[&stream.name])?.fails_with(1, "pool-settings-pending", &[])?;
    http.wait_for(
        pool.run(first)?,
        "/metrics",
        200,
        &format!("optail_pool_settings_pending{{stream=\"{}\"}} 1", stream.name),
    )?;

    // The only daemon with the old rules leaves the group for a moment, and must not lose the pool by that.
    rewrite(&stream, &format!("snapshot-rate = 9000\n{}", rule(TENANT_A)))?;
    reload(pool.run(second)?, "settings-reloaded", &["snapshot-rate"])?;
    pool.run(second)?.wait_until("its return", |run| Ok(run.count("pool-joined", &[])? == 2))?;
    rewrite(&stream, &rule("where = { tenant = 'b' }"))?;
    insert_for_two_tenants(&stream, 10..20)?;
    pool.wait_until_past(REPLICA_SET.mark()?)?;
    assert_eq!(held_in_topic(&stream)?, found(&stream.items, doc! { "tenant": "a" })?);

    pool.drain(second)?;
    pool.revive(second)?;
    insert_for_two_tenants(&stream, 20..30)?;
    let expected = found(&stream.items, doc! { "tenant": "b" })?;
    pool.wait_for("the new filter", |_| Ok((held_in_topic(&stream)? == expected).then_some(())))?;
    [first, second].into_iter().try_for_each(|daemon| pool.run(daemon)?.wait_for("pool-joined", &[]))?;
    pool.stop()
}

#[test]
fn a_pool_by_shards_takes_a_new_filter_by_sighup_and_a_snapshot_of_one_tenant() -> Result<()> {
    let stream = with_rule(Stream::through(&CLUSTER, &CLUSTER.uri())?, TENANT_A)?.to(&BROKER);
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 20 }])?;
    let mut pool = Pool::new(&stream.optail, &CLUSTER.uri(), "shards");
    let daemons = [pool.add(&[])?, pool.add(&[])?];
    pool.wait_for_spread(&[1, 1])?;
    insert_for_two_tenants(&stream, 0..40)?;
    wait_for_records(&BROKER, &stream.topic(), 20)?;

    rewrite(&stream, &rule("where = { tenant = 'b' }"))?;
    for daemon in daemons {
        reload(pool.run(daemon)?, "settings-reloaded", &[])?;
    }
    let expected = found(&stream.items, doc! { "tenant": "b" })?;
    pool.wait_for("the new filter", |_| Ok((held_in_topic(&stream)? == expected).then_some(())))?;
    pool.wait_for_spread(&[1, 1])?;
    pool.outsider()?.verify(&[])?.exits_with(0)?;

    let filter = r#"{"_id": {"$in": [1, 2, 21]}}"#;
    pool.daemons[0].0.snapshot(&[&stream.namespace(), "--where", filter])?.exits_with(0)?;
    let before = 20 + 20 + 20;
    let mut sent = snapshot_events(
        &wait_for_records(&BROKER, &stream.topic(), before + 2)?
            .iter()
            .map(|it| it.event())
            .collect::<Result<Vec<_>>>()?,
    );
    sent.retain(|event| event["_id"].as_str().is_some_and(|id| id.contains("-ffffffff-8")));
    assert_eq!(distinct(ids(&sent)), [1, 21]);
    pool.stop()
}
