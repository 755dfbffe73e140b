//! TLS, authentication and privileges, on a replica set that demands them all.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::Result;
use bson::{Document, doc};
use mongodb::Client;
use xtask::Wait;
use xtask::daemon::{Optail, Run};
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::workload::Transaction;

use crate::certificates::{self, CLIENT_SUBJECT};
use crate::fixtures::*;

pub const PASSWORD: &str = "sesame% + / ? # @ :";
pub const ESCAPED_PASSWORD: &str = "sesame%25%20%2B%20%2F%20%3F%20%23%20%40%20%3A";
const BODY: &str = "confidential";

pub static SECURE_REPLICA_SET: LazyLock<ReplicaSet> =
    LazyLock::new(|| secure_replica_set().expect("the secure replica set starts"));

/// As docs/security.md prints them. The first creates the role for a replica set.
pub fn documented_commands() -> Result<Vec<Document>> {
    let calls = include_str!("../../docs/security.md").split("runCommand(").skip(1);
    calls.map(|call| Ok(serde_json::from_str(call.split_once(")\n").expect("the call ends").0)?)).collect()
}

/// For a server that demands TLS and authentication.
pub fn server_options() -> Result<[String; 5]> {
    static KEY_FILE: LazyLock<std::io::Result<String>> = LazyLock::new(|| {
        let file = certificates::path("keyfile");
        fs::write(&file, "membersecret")?;
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).map(|()| file)
    });
    Ok([
        "--tlsMode=requireTLS".to_owned(),
        "--tlsAllowConnectionsWithoutCertificates".to_owned(),
        format!("--tlsCertificateKeyFile={}", certificates::path("server.pem")),
        format!("--tlsCAFile={}", certificates::path("ca.crt")),
        format!("--keyFile={}", KEY_FILE.as_ref()?),
    ])
}

fn secure_replica_set() -> Result<ReplicaSet> {
    let members =
        vec![doc! {}, doc! { "priority": 0, "votes": 0, "hidden": true }, doc! { "priority": 0, "votes": 0 }];
    let mut replica_set =
        ReplicaSetPlan { members, election_timeout: Duration::from_secs(10), ..ReplicaSetPlan::of(0) }
            .start()?;
    replica_set.admin(documented_commands()?.remove(0))?;
    for (user, role, database) in [
        ("root", "root", "admin"),
        ("optail", "optail", "admin"),
        ("managed", "read", "local"),
        ("app", "readAnyDatabase", "admin"),
    ] {
        replica_set.admin(
            doc! { "createUser": user, "pwd": PASSWORD, "roles": [{ "role": role, "db": database }] },
        )?;
    }
    replica_set.command(
        "$external",
        doc! { "createUser": CLIENT_SUBJECT, "roles": [{ "role": "optail", "db": "admin" }] },
    )?;
    replica_set.mark_on_all()?;

    replica_set.members.iter_mut().try_for_each(|member| member.shut_down())?;
    for member in &mut replica_set.members {
        member.options.extend(server_options()?);
        member.revive()?;
    }
    replica_set.client =
        Client::with_uri_str(uri_of(&replica_set, &format!("root:{ESCAPED_PASSWORD}@"), "&w=majority"))
            .wait()?;
    xtask::wait_until("the primary to have keys to sign times with", || Ok(replica_set.mark().is_ok()))?;
    Ok(replica_set)
}

/// Names the primary alone, so that the connections to the others must inherit from it.
fn uri_of(replica_set: &ReplicaSet, credentials: &str, options: &str) -> String {
    let (primary, authority) = (replica_set.members[0].address(), certificates::path("ca.crt"));
    format!("mongodb://{credentials}{primary}/?tls=true&tlsCAFile={authority}{options}")
}

pub fn uri(credentials: &str, options: &str) -> String {
    uri_of(&SECURE_REPLICA_SET, credentials, options)
}

fn secure_stream(uri: &str) -> Result<Stream> {
    let stream = Stream::through(&SECURE_REPLICA_SET, uri)?.with(&["--log-level", "trace"]);
    stream.items.insert_one(doc! { "_id": 0, "body": BODY }).wait()?;
    Ok(stream)
}

fn keeps_secrets(run: Run) -> Result<Run> {
    let log = run.log()?;
    assert!(!log.contains("sesame") && !log.contains(BODY), "{log}");
    Ok(run)
}

fn streams_from_a_secondary(optail: &Optail) -> Result<()> {
    let run = keeps_secrets(optail.on_another_host()?.catch_up(&["--follow", "secondary"])?)?;
    assert_eq!(ids(&run.events()?), [0]);
    Ok(())
}

#[test]
fn a_password_with_special_characters_works_in_each_way_and_is_never_logged() -> Result<()> {
    for mechanism in ["", "&authMechanism=SCRAM-SHA-1", "&authMechanism=SCRAM-SHA-256"] {
        streams_from_a_secondary(
            &secure_stream(&uri(&format!("optail:{ESCAPED_PASSWORD}@"), mechanism))?.optail,
        )?;
    }
    let optail = secure_stream(&uri("", ""))?.optail.with(&["--username", "optail"]);
    let [password_file, settings] = ["password", "optail.toml"].map(|name| optail.home().join(name));
    fs::write(&password_file, format!("\u{FEFF}{PASSWORD}\r\n"))?;
    fs::write(&settings, format!("password = '{PASSWORD}'"))?;

    streams_from_a_secondary(&optail.clone().with(&["--password", PASSWORD]))?;
    streams_from_a_secondary(&optail.clone().with_variable("OPTAIL_PASSWORD", PASSWORD))?;
    streams_from_a_secondary(&optail.clone().with(&["--password-file", password_file.to_str().unwrap()]))?;
    streams_from_a_secondary(&optail.clone().with(&["--config", settings.to_str().unwrap()]))
}

#[test]
fn an_x509_certificate_authenticates() -> Result<()> {
    let options =
        format!("&authMechanism=MONGODB-X509&tlsCertificateKeyFile={}", certificates::path("client.pem"));
    streams_from_a_secondary(&secure_stream(&uri("", &options))?.optail)
}

#[test]
fn the_documented_role_is_enough_and_so_is_read_on_local() -> Result<()> {
    let hidden = SECURE_REPLICA_SET.members[1].address();
    for (user, sees_config) in [("optail", true), ("managed", false)] {
        let stream = secure_stream(&uri(&format!("{user}:{ESCAPED_PASSWORD}@"), ""))?;
        let mut transaction = Transaction::start(&SECURE_REPLICA_SET.client)?;
        transaction
            .insert(&stream.items, (1..4).map(|id| doc! { "_id": id, "padding": "x".repeat(6 << 20) }))?;
        transaction.commit()?;

        let run = keeps_secrets(stream.optail.catch_up(&[])?)?;
        assert_eq!(ids(&run.events()?), [0, 1, 2, 3]);
        assert_eq!(run.log()?.contains(&hidden), sees_config, "{}", run.log()?);
        stream.items.insert_one(doc! { "_id": 4 }).wait()?;
        assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [4]);
        assert!(status(&stream.optail)?["headroomSeconds"].is_i64(), "{user}");
    }
    Ok(())
}

#[test]
fn images_need_find_on_the_collection_and_on_the_pre_images() -> Result<()> {
    let stream = Stream::through(&SECURE_REPLICA_SET, &uri(&format!("images:{ESCAPED_PASSWORD}@"), ""))?;
    SECURE_REPLICA_SET.admin(doc! { "createRole": "images", "privileges": [], "roles": ["optail"] })?;
    SECURE_REPLICA_SET.admin(doc! { "createUser": "images", "pwd": PASSWORD, "roles": ["images"] })?;
    SECURE_REPLICA_SET.mark_on_all()?;
    keep_pre_images(&SECURE_REPLICA_SET, &stream.name, "items")?;
    stream.insert(0..1)?;
    stream.items.update_one(doc! {}, doc! { "$set": { "n": 1 } }).wait()?;

    for (mode, database, collection) in
        [("lookup", stream.name.as_str(), "items"), ("exact", "config", "system.preimages")]
    {
        let optail = stream.optail.on_another_host()?.with(&["--full-document", mode]);
        let namespace = format!("\"{database}.{collection}\"");
        optail.spawn(&[])?.fails_with(1, "mongodb-unauthorized", &[&namespace])?;
        let privilege =
            doc! { "resource": { "db": database, "collection": collection }, "actions": ["find"] };
        SECURE_REPLICA_SET.admin(doc! { "grantPrivilegesToRole": "images", "privileges": [privilege] })?;
        SECURE_REPLICA_SET.mark_on_all()?;
        assert_eq!(optail.catch_up(&[])?.events()?.pop().unwrap_or_default()["fullDocument"]["n"], 1);
    }
    Ok(())
}

#[test]
fn a_snapshot_names_each_missing_privilege_before_it_reads_anything() -> Result<()> {
    let stream = Stream::through(&SECURE_REPLICA_SET, &uri(&format!("copier:{ESCAPED_PASSWORD}@"), ""))?;
    SECURE_REPLICA_SET.admin(doc! { "createRole": "copier", "privileges": [], "roles": ["optail"] })?;
    SECURE_REPLICA_SET.admin(doc! { "createUser": "copier", "pwd": PASSWORD, "roles": ["copier"] })?;
    SECURE_REPLICA_SET.mark_on_all()?;
    stream.insert(0..3)?;

    let daemon = stream.optail.on_another_host()?;
    let run = daemon.start(&[])?;
    daemon.snapshot(&[&stream.name])?.fails_with(1, "mongodb-unauthorized", &["listCollections"])?;
    run.stop()?;

    let optail = stream.optail.with(&["--from", "snapshot", "--include", &format!("*{}", stream.name)]);
    let database = doc! { "db": &stream.name, "collection": "" };
    for (resource, action) in [
        (doc! { "cluster": true }, "listDatabases"),
        (database.clone(), "listCollections"),
        (database, "find"),
    ] {
        assert_eq!(
            optail.spawn(&[])?.fails_with(1, "mongodb-unauthorized", &[&format!("`{action}`")])?.output()?,
            ""
        );
        let privilege = doc! { "resource": resource, "actions": [action] };
        SECURE_REPLICA_SET.admin(doc! { "grantPrivilegesToRole": "copier", "privileges": [privilege] })?;
        SECURE_REPLICA_SET.mark_on_all()?;
    }
    assert_eq!(ids(&optail.catch_up(&[])?.events()?), [0, 1, 2]);
    Ok(())
}

#[test]
fn each_refusal_names_its_cause_and_no_secret() -> Result<()> {
    let right = format!("optail:{ESCAPED_PASSWORD}@");
    let refusals = [
        (uri("optail:sesame@", ""), 1, "mongodb-auth-failed", "password"),
        (uri("", ""), 1, "mongodb-unauthorized", "--username"),
        (uri(&right, "").replace("ca.crt", "stranger.crt"), 1, "mongodb-unreachable", "certificate"),
        (
            format!("mongodb://{right}{}", SECURE_REPLICA_SET.members[0].address()),
            1,
            "mongodb-unreachable",
            "tls=true",
        ),
        (uri(&format!("optail:{PASSWORD}@"), ""), 2, "uri-invalid", "percent-encode"),
    ];
    let start = |uri: &str| optail()?.spawn(&["--uri", uri, "--log-level", "trace"]);
    let runs: Vec<_> = refusals.iter().map(|(uri, ..)| start(uri)).collect::<Result<_>>()?;
    for (run, (_, exit_code, code, fact)) in runs.into_iter().zip(refusals) {
        keeps_secrets(run.fails_with(exit_code, code, &[fact])?)?;
    }
    let of_an_application = secure_stream(&uri(&format!("app:{ESCAPED_PASSWORD}@"), ""))?.optail;
    let run = of_an_application.spawn(&["--source", "oplog"])?;
    keeps_secrets(run.fails_with(1, "mongodb-unauthorized", &["local.oplog.rs"])?).map(drop)
}

#[test]
fn an_srv_uri_is_checked_and_looked_up() -> Result<()> {
    // The resolver answers for `.invalid` by itself, and asks no server.
    let start = |host| optail()?.spawn(&["--uri", &format!("mongodb+srv://optail:sesame@{host}/")]);
    keeps_secrets(start("set.example.invalid")?.fails_with(1, "mongodb-dns-failed", &["--uri"])?)?;
    keeps_secrets(start("set.example.invalid:27017")?.fails_with(2, "uri-invalid", &["--uri", "port"])?)?;
    Ok(())
}
