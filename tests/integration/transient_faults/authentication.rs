//! Servers that demand a password.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use bson::doc;
use xtask::servers::{ClusterPlan, MongoClient, Mongod, ReplicaSet, ReplicaSetPlan};
use xtask::{Wait, wait_until};

use super::server_errors::fail_commands;
use crate::fixtures::*;
use crate::mongodb_security::server_options;

const FIRST_PASSWORD: &str = "first";

fn key_file_option() -> Result<String> {
    let [.., key_file] = server_options()?;
    Ok(key_file)
}

fn create_users(server: &MongoClient) -> Result<()> {
    server.admin(doc! { "createUser": "root", "pwd": "root", "roles": ["root"] })?;
    let roles = ["backup", "clusterMonitor"].to_vec();
    server.admin(doc! { "createUser": "optail", "pwd": FIRST_PASSWORD, "roles": roles }).map(drop)
}

fn as_root(server: &Mongod) -> Result<MongoClient> {
    let root = MongoClient::at(&server.uri().replace("://", "://root:root@"))?;
    wait_until("the server to take writes", || Ok(root.mark().is_ok()))?;
    Ok(root)
}

fn restart(server: &mut Mongod) -> Result<MongoClient> {
    server.kill();
    server.revive()?;
    as_root(server)
}

/// The file is the stream's `--password-file`.
fn stream_with_a_password() -> Result<(ReplicaSet, Stream, PathBuf)> {
    let mut replica_set = ReplicaSetPlan::of(1).start()?;
    create_users(&replica_set)?;
    replica_set.members[0].options.push(key_file_option()?);
    *replica_set = restart(&mut replica_set.members[0])?;
    let stream = Stream::on(&replica_set)?;
    let file = stream.optail.home().join("password");
    fs::write(&file, FIRST_PASSWORD)?;
    Ok((replica_set, stream.with(&["--username", "optail", "--password-file", "password"]), file))
}

fn change_password(server: &MongoClient, password: &str) -> Result<()> {
    server.admin(doc! { "updateUser": "optail", "pwd": password }).map(drop)
}

#[test]
fn the_password_file_is_read_again_and_a_second_refusal_ends_the_run() -> Result<()> {
    let (mut replica_set, stream, file) = stream_with_a_password()?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    fs::write(&file, "second")?;
    change_password(&replica_set, "second")?;
    *replica_set = restart(&mut replica_set.members[0])?;
    publishes_next(&stream, &mut run)?;

    change_password(&replica_set, "third")?;
    restart(&mut replica_set.members[0])?;
    let run =
        run.fails_with(1, "mongodb-auth-failed", &[])?.reports("password-changed", &["--password-file"])?;
    assert!(!run.log()?.contains("second"));
    Ok(())
}

#[test]
fn the_shards_password_file_is_read_again() -> Result<()> {
    let mut cluster = ClusterPlan::of(1).start()?;
    create_users(&cluster)?;
    create_users(&cluster.shards[0])?;
    let servers = [&mut cluster.config.members[0], &mut cluster.router, &mut cluster.shards[0].members[0]];
    for server in servers.map(|server| {
        server.kill();
        server
    }) {
        server.options.push(key_file_option()?);
        server.revive()?;
    }
    *cluster = as_root(&cluster.router)?;
    let stream = Stream::through(&cluster, &cluster.uri())?
        .with(&["--username", "optail", "--password", FIRST_PASSWORD])
        .with(&["--shard-username", "optail", "--shard-password-file", "password"]);
    let file = stream.optail.home().join("password");
    fs::write(&file, FIRST_PASSWORD)?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    let shard = &mut cluster.shards[0].members[0];
    fs::write(&file, "second")?;
    change_password(&as_root(shard)?, "second")?;
    restart(shard)?;
    publishes_next(&stream, &mut run)?;
    run.reports("password-changed", &["--shard-password-file"]).map(drop)
}

#[test]
fn an_authentication_that_is_interrupted_is_not_blamed_on_the_password() -> Result<()> {
    let (replica_set, stream, _) = stream_with_a_password()?;
    stream.optail.catch_up(&[])?;
    let failing = |code| doc! { "failCommands": ["saslContinue"], "errorCode": code };
    for (code, id) in [91, 11600, 6].into_iter().zip(0..) {
        stream.insert(id..id + 1)?;
        fail_commands(&replica_set, "alwaysOn", failing(code))?;
        let mut run = stream.optail.spawn(&["--until", "now"])?;
        run.wait_for("mongodb-command-failed", &[&format!("({code})")])?;
        fail_commands(&replica_set, "off", doc! {})?;
        let run = run.exits_with(0)?;
        assert_eq!(ids(&run.events()?), [id]);
        run.never_reported("mongodb-auth-failed")?;
    }

    // A server hides most of its own troubles during authentication behind AuthenticationFailed.
    stream.insert(3..4)?;
    fail_commands(&replica_set, doc! { "times": 1 }, failing(18))?;
    assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [3]);
    Ok(())
}

/// It takes a password, because the limit does not apply where everyone has every privilege.
#[test]
fn the_clusters_default_time_limit_does_not_end_a_long_scan() -> Result<()> {
    let (replica_set, stream, _) = stream_with_a_password()?;
    stream.optail.catch_up(&[])?;
    let unwatched = replica_set.collection("unwatched", "items");
    replica_set.load(&unwatched, (0..20_000).map(|id| doc! { "_id": id }))?;
    unwatched.update_many(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;
    stream.insert(0..1)?;
    replica_set.admin(doc! { "setClusterParameter": { "defaultMaxTimeMS": { "readOperations": 5 } } })?;

    let mut run = stream.optail.spawn(&[])?;
    run.wait_until("an event or a warning", |run| Ok(run.has_warned()? || !run.output()?.is_empty()))?;
    assert_eq!(ids(&run.events()?), [0], "{}", run.log()?);
    Ok(())
}
