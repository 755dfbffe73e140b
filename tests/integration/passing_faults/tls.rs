//! Servers whose certificate is for `localhost`. Over TLS they cannot be reached at 127.0.0.1, their name in the set.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bson::doc;
use xtask::process::{run_tool, scratch_dir};
use xtask::servers::{ReplicaSet, SetPlan};

use crate::fixtures::*;
use crate::short_oplog::{roll_over, short_memory};

/// A new self-signed certificate, in place of the one before.
fn issue_certificate(folder: &Path) -> Result<()> {
    let request = "req -x509 -newkey rsa:2048 -noenc -keyout key -out ca.crt -subj /CN=localhost \
                   -addext subjectAltName=DNS:localhost";
    run_tool(Command::new("openssl").current_dir(folder).args(request.split_whitespace()))?;
    let both = [fs::read(folder.join("key"))?, fs::read(folder.join("ca.crt"))?].concat();
    Ok(fs::write(folder.join("server.pem"), both)?)
}

/// The tests' own clients go on without TLS.
fn start_with_tls(mut plan: SetPlan, folder: &Path) -> Result<ReplicaSet> {
    issue_certificate(folder)?;
    plan.options.extend([
        "--tlsMode=allowTLS".to_owned(),
        "--tlsAllowConnectionsWithoutCertificates".to_owned(),
        format!("--tlsCertificateKeyFile={}/server.pem", folder.display()),
        format!("--tlsCAFile={}/ca.crt", folder.display()),
    ]);
    plan.start()
}

fn outside_address(set: &ReplicaSet, member: usize) -> String {
    set.members[member].address().replace("127.0.0.1", "localhost")
}

fn uri(address: &str, folder: &Path) -> String {
    format!("mongodb://{address}/?tls=true&tlsCAFile={}/ca.crt", folder.display())
}

#[test]
fn with_split_horizons_each_member_is_reached_at_its_outside_address() -> Result<()> {
    let folder = scratch_dir()?;
    let set = start_with_tls(short_memory(2), folder.path())?;
    set.reconfigure(|members| {
        for (index, member) in members.iter_mut().filter_map(|it| it.as_document_mut()).enumerate() {
            member.insert("horizons", doc! { "outside": outside_address(&set, index) });
        }
    })?;
    set.mark_on_all()?;
    let stream = Stream::through(&set, &uri(&outside_address(&set, 0), folder.path()))?;
    stream.insert(0..1)?;
    let mut run = stream.optail.spawn(&["--follow", "secondary"])?;
    run.wait_until("an event or a warning", |run| Ok(run.has_warned()? || !run.output()?.is_empty()))?;
    assert_eq!(ids(&run.stop()?.reports("member-followed", &[&outside_address(&set, 1)])?.events()?), [0]);

    set.members.iter().try_for_each(|member| roll_over(&set, member))?;
    stream.optail.spawn(&[])?.fails_with(3, "history-lost", &[]).map(drop)
}

#[test]
fn a_rotated_certificate_authority_is_loaded_without_a_restart() -> Result<()> {
    let folder = scratch_dir()?;
    let mut set = start_with_tls(SetPlan::of(1), folder.path())?;
    let stream = Stream::through(&set, &uri(&outside_address(&set, 0), folder.path()))?;
    let mut run = stream.optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    set.members[0].kill();
    issue_certificate(folder.path())?;
    set.members[0].revive()?;
    publishes_next(&stream, &mut run)
}

#[test]
fn a_host_name_that_the_certificate_lacks_is_accepted_only_if_the_uri_says_so() -> Result<()> {
    let folder = scratch_dir()?;
    let set = start_with_tls(SetPlan::of(1), folder.path())?;
    let (stream, inside) = (Stream::on(&set)?, uri(&set.members[0].address(), folder.path()));
    stream.insert(0..1)?;
    let with = |allowed| format!("--uri={inside}&tlsAllowInvalidHostnames={allowed}");
    stream.optail.spawn(&[&with(false)])?.fails_with(1, "mongodb-unreachable", &["certificate"])?;
    assert_eq!(ids(&stream.optail.catch_up(&[&with(true)])?.events()?), [0]);
    Ok(())
}
