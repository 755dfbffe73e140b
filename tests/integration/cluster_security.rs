//! A cluster that demands TLS and authentication, with exactly the roles in docs/security.md.

use std::sync::LazyLock;

use anyhow::Result;
use bson::{Document, doc};
use xtask::servers::{Cluster, ClusterPlan, MongoClient, ReplicaSet};
use xtask::{Wait, wait_until};

use crate::certificates;
use crate::fixtures::*;
use crate::mongodb_security::{ESCAPED_PASSWORD, PASSWORD, documented_commands, server_options};

pub static SECURE_CLUSTER: LazyLock<Cluster> =
    LazyLock::new(|| secure_cluster().expect("the secure cluster starts"));

pub fn uri_of(cluster: &Cluster, credentials: &str) -> String {
    format!(
        "mongodb://{credentials}{}/?tls=true&tlsCAFile={}",
        cluster.router.address(),
        certificates::path("ca.crt")
    )
}

fn user(name: &str, password: &str, roles: impl Into<bson::Bson>) -> Document {
    doc! { "createUser": name, "pwd": password, "roles": roles.into() }
}

fn secure_cluster() -> Result<Cluster> {
    let mut cluster = ClusterPlan::of(2).start()?;
    let [_, oplog, through_mongos, on_each_shard, direct] = &documented_commands()?[..] else {
        panic!("not five")
    };
    let with_password = |command: &Document, password: &str| {
        let mut command = command.clone();
        command.insert("pwd", password);
        command
    };
    cluster.admin(oplog.clone())?;
    cluster.admin(with_password(through_mongos, PASSWORD))?;
    cluster.admin(user("root", PASSWORD, vec!["root"]))?;
    cluster.admin(user("app", PASSWORD, vec!["readAnyDatabase"]))?;
    for shard in &cluster.shards {
        shard.admin(oplog.clone())?;
        shard.admin(user("dba", PASSWORD, vec!["root"]))?;
        shard.admin(with_password(on_each_shard, "shard secret"))?;
        let mut scanner = with_password(on_each_shard, "shard secret");
        scanner.insert("createUser", "scanner");
        shard.admin(scanner)?;
        let mut grant = direct.clone();
        grant.insert("grantRolesToUser", "scanner");
        shard.admin(grant)?;
    }
    cluster.shard_by_ranges("shop.orders", doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    cluster
        .command("shop", doc! { "collMod": "orders", "changeStreamPreAndPostImages": { "enabled": true } })?;

    let replica_sets = cluster.shards.iter_mut().chain([&mut cluster.config]);
    let mut servers = Vec::from_iter(
        replica_sets.flat_map(|replica_set| &mut replica_set.members).chain([&mut cluster.router]),
    );
    servers.iter_mut().for_each(|server| server.kill());
    // A shard does not listen until it has heard from the config server.
    servers.rotate_right(2);
    for server in servers {
        server.options.extend(server_options()?);
        server.revive()?;
    }
    *cluster = MongoClient::at(&uri_of(&cluster, &format!("root:{ESCAPED_PASSWORD}@")))?;
    wait_until("the cluster to take writes", || Ok(cluster.mark().is_ok()))?;
    Ok(cluster)
}

#[test]
fn the_documented_roles_are_enough_and_each_that_is_missing_is_named() -> Result<()> {
    let cluster = &*SECURE_CLUSTER;
    let orders = cluster.collection("shop", "orders");
    orders.insert_many([doc! { "_id": 0, "k": -1 }, doc! { "_id": 1, "k": 1 }]).wait()?;
    let flags =
        ["--uri", &uri_of(cluster, ""), "--include", "shop", "--from", "snapshot", "--log-level", "trace"];
    let base = optail()?
        .with(&flags)
        .with_variable("OPTAIL_SOURCE", "oplog")
        .with_variable("OPTAIL_PASSWORD", PASSWORD)
        .with_variable("OPTAIL_USERNAME", "optail");

    base.spawn(&["--username", "app"])?.fails_with(
        1,
        "mongodb-unauthorized",
        &["getShardMap", "clusterMonitor"],
    )?;
    let refused =
        base.spawn(&[])?.fails_with(1, "mongodb-auth-failed", &[r#"shard "s"#, "--shard-username"])?;
    assert_eq!(refused.output()?, "");
    base.spawn(&["--shard-username", "optail"])?.fails_with(
        2,
        "credentials-incomplete",
        &["OPTAIL_SHARD_PASSWORD"],
    )?;

    let optail = base
        .with_variable("OPTAIL_SHARD_USERNAME", "optail")
        .with_variable("OPTAIL_SHARD_PASSWORD", "shard secret");
    let mut run = optail.start(&["--before", "--full-document", "lookup"])?;
    run.wait_for("snapshot-complete", &[])?;
    orders.update_one(doc! { "_id": 0, "k": -1 }, doc! { "$set": { "v": 1 } }).wait()?;
    let update = run.wait_for_events(3)?.remove(2);
    assert!(update["fullDocument"]["v"] == 1 && update["fullDocumentBeforeChange"]["k"] == -1, "{update}");
    orders.update_one(doc! { "_id": 0, "k": -1 }, doc! { "$set": { "k": 2 } }).wait()?;
    assert_eq!(operations(&run.wait_for_events(5)?[3..]), ["delete", "insert"]);
    let log = run.stop()?.log()?;
    assert!(["sesame", "secret", "was not brought to"].iter().all(|text| !log.contains(text)), "{log}");

    let direct = optail.on_another_host()?.with(&["--snapshot-scan", "natural"]);
    direct.spawn(&[])?.fails_with(1, "mongodb-unauthorized", &[r#"shard "s"#, "directShardOperations"])?;
    assert_eq!(distinct(ids(&direct.catch_up(&["--shard-username", "scanner"])?.events()?)), [0, 1]);
    Ok(())
}

#[test]
#[ignore = "full tier: it has a secure cluster of its own"]
fn a_stream_that_a_shard_no_longer_knows_goes_on_through_the_change_stream() -> Result<()> {
    let mut cluster = secure_cluster()?;
    let as_dba = |shard: &ReplicaSet| {
        let uri = uri_of(&cluster, &format!("dba:{ESCAPED_PASSWORD}@"));
        MongoClient::at(&uri.replace(&cluster.router.address(), &shard.members[0].address()))
    };
    let dbas = [as_dba(&cluster.shards[0])?, as_dba(&cluster.shards[1])?];
    dbas.iter().try_for_each(|dba| dba.admin(doc! { "updateUser": "optail", "pwd": PASSWORD }).map(drop))?;
    let uri = uri_of(&cluster, &format!("optail:{ESCAPED_PASSWORD}@"));
    let optail = optail()?.with(&["--uri", &uri, "--include", "shop"]);
    let mut run = optail.start(&[])?.reports("source-chosen", &["is the oplog"])?;

    // Its open connections stay signed in, so optail learns of it only at the shard's restart.
    dbas[1].admin(doc! { "updateUser": "optail", "pwd": "another" })?;
    cluster.shards[1].members[0].kill();
    cluster.shards[1].members[0].revive()?;
    run.wait_for("source-changed", &["going on through the change stream"])?;
    cluster.collection("shop", "orders").insert_one(doc! { "_id": 0, "k": 1 }).wait()?;
    assert_eq!(ids(&run.wait_for_events(1)?), [0]);
    Ok(())
}
