//! Servers whose certificate is for `localhost`. Over TLS they cannot be reached at 127.0.0.1, their name in the
//! replica set.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bson::doc;
use xtask::process::{run_tool, scratch_dir};
use xtask::servers::{ReplicaSet, ReplicaSetPlan};

use crate::fixtures::*;
use crate::short_oplog::{roll_over, short_oplog};

/// A new self-signed certificate, in place of the one before.
fn issue_certificate(directory: &Path) -> Result<()> {
    let request = "req -x509 -newkey rsa:2048 -noenc -keyout key -out ca.crt -subj /CN=localhost \
                   -addext subjectAltName=DNS:localhost";
    run_tool(Command::new("openssl").current_dir(directory).args(request.split_whitespace()))?;
    let both = [fs::read(directory.join("key"))?, fs::read(directory.join("ca.crt"))?].concat();
    Ok(fs::write(directory.join("server.pem"), both)?)
}

/// The tests' own clients go on without TLS.
fn start_with_tls(mut plan: ReplicaSetPlan, directory: &Path) -> Result<ReplicaSet> {
    issue_certificate(directory)?;
    plan.options.extend([
        "--tlsMode=allowTLS".to_owned(),
        "--tlsAllowConnectionsWithoutCertificates".to_owned(),
        format!("--tlsCertificateKeyFile={}/server.pem", directory.display()),
        format!("--tlsCAFile={}/ca.crt", directory.display()),
    ]);
    plan.start()
}

fn outside_address(replica_set: &ReplicaSet, member: usize) -> String {
    replica_set.members[member].address().replace("127.0.0.1", "localhost")
}

fn uri(address: &str, directory: &Path) -> String {
    format!("mongodb://{address}/?tls=true&tlsCAFile={}/ca.crt", directory.display())
}

#[test]
fn with_split_horizons_each_member_is_reached_at_its_outside_address() -> Result<()> {
    let directory = scratch_dir()?;
    let replica_set = start_with_tls(short_oplog(2), directory.path())?;
    replica_set.reconfigure(|members| {
        for (index, member) in members.iter_mut().filter_map(|it| it.as_document_mut()).enumerate() {
            member.insert("horizons", doc! { "outside": outside_address(&replica_set, index) });
        }
    })?;
    replica_set.mark_on_all()?;
    let stream = Stream::through(&replica_set, &uri(&outside_address(&replica_set, 0), directory.path()))?;
    stream.insert(0..1)?;
    let mut run = stream.optail.spawn(&["--follow", "secondary"])?;
    run.wait_until("an event or a warning", |run| Ok(run.has_warned()? || !run.output()?.is_empty()))?;
    assert_eq!(
        ids(&run.stop()?.reports("member-followed", &[&outside_address(&replica_set, 1)])?.events()?),
        [0]
    );

    replica_set.members.iter().try_for_each(|member| roll_over(&replica_set, member))?;
    stream.optail.spawn(&[])?.fails_with(3, "history-lost", &[]).map(drop)
}

#[test]
fn a_rotated_certificate_authority_is_loaded_without_a_restart() -> Result<()> {
    let directory = scratch_dir()?;
    let mut replica_set = start_with_tls(ReplicaSetPlan::of(1), directory.path())?;
    let stream = Stream::through(&replica_set, &uri(&outside_address(&replica_set, 0), directory.path()))?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    replica_set.members[0].kill();
    issue_certificate(directory.path())?;
    replica_set.members[0].revive()?;
    publishes_next(&stream, &mut run)
}

#[test]
fn a_host_name_that_the_certificate_lacks_is_accepted_only_if_the_uri_says_so() -> Result<()> {
    let directory = scratch_dir()?;
    let replica_set = start_with_tls(ReplicaSetPlan::of(1), directory.path())?;
    let (stream, inside) =
        (Stream::on(&replica_set)?, uri(&replica_set.members[0].address(), directory.path()));
    stream.insert(0..1)?;
    let with = |allowed| format!("--uri={inside}&tlsAllowInvalidHostnames={allowed}");
    stream.optail.spawn(&[&with(false)])?.fails_with(1, "mongodb-unreachable", &["certificate"])?;
    assert_eq!(ids(&stream.optail.catch_up(&[&with(true)])?.events()?), [0]);
    Ok(())
}
