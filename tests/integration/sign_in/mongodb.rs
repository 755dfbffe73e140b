//! MONGODB-OIDC and MONGODB-AWS, through a proxy that demands them, and the documented file for Atlas.

use std::fs;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use bson::doc;
use serde_json::json;
use xtask::daemon::Optail;

use super::credential_server::{aws_role, jwt};
use super::mongodb_sasl::SaslProxy;
use super::{documented_file, keeps_secrets, without_aws_metadata};
use crate::check::check;
use crate::fixtures::*;
use crate::http_server::HttpServer;
use crate::mongodb_security::{self, PASSWORD, SECURE_REPLICA_SET};

/// A stream that reaches the replica set only through the proxy, with these options in its URI.
fn guarded_stream(accepted: &str, options: &str) -> Result<(Stream, SaslProxy)> {
    let proxy = SaslProxy::start(&REPLICA_SET.members[0].address(), accepted)?;
    let uri = format!("mongodb://{}/?directConnection=true&{options}", proxy.address);
    Ok((Stream::through(&REPLICA_SET, &uri)?.with(&["--log-level", "trace"]), proxy))
}

/// The options that docs/security.md gives in the row of its table that has this text.
fn documented_options(text: &str) -> Result<String> {
    let spans = include_str!("../../../docs/security.md").split('`');
    let mut options = spans.filter(|span| span.starts_with("authMechanism=") && span.contains(text));
    Ok(options.next().context("no such options")?.replace("AUDIENCE", "api://shop"))
}

fn publishes_one(stream: &Stream, optail: &Optail) -> Result<()> {
    assert_eq!(ids(&keeps_secrets(optail.catch_up(&[])?)?.events()?), [0], "{}", stream.name);
    Ok(())
}

#[test]
fn a_token_file_is_read_again_when_the_server_asks_and_may_be_late() -> Result<()> {
    let [first, second, third] = [(); 3].map(|()| jwt("mongodb", 3600));
    let (stream, proxy) = guarded_stream(&first, "authMechanism=mongodb-oidc")?;
    let (optail, file) =
        (stream.optail.clone().with(&["--oidc-token-file", "token"]), stream.optail.home().join("token"));
    fs::write(&file, format!("\u{feff}{first}\r\n"))?;
    check(&optail, &[], 0)?;
    let mut run = optail.start(&[])?;
    publishes_next(&stream, &mut run)?;

    fs::write(&file, &second)?;
    proxy.accept_only(&second);
    publishes_next(&stream, &mut run)?;
    publishes_next(&stream, &mut run)?;

    fs::write(&file, jwt("mongodb", -60))?;
    proxy.accept_only(&third);
    run.wait_until("the late token to be named", |run| Ok(run.log()?.contains("its token expired")))?;
    fs::write(&file, &third)?;
    publishes_next(&stream, &mut run)?;

    proxy.accept_only("a token of another issuer");
    keeps_secrets(run.fails_with(1, "mongodb-auth-failed", &["MONGODB-OIDC", "audience"])?).map(drop)
}

#[test]
fn a_token_file_alone_or_the_kubernetes_environment_chooses_oidc() -> Result<()> {
    let token = jwt("mongodb", 3600);
    for (options, variable) in
        [("", "OPTAIL_OIDC_TOKEN_FILE"), (&documented_options("k8s")?, "AZURE_FEDERATED_TOKEN_FILE")]
    {
        let (stream, _proxy) = guarded_stream(&token, options)?;
        let (optail, file) =
            (stream.optail.clone().with_variable(variable, "token"), stream.optail.home().join("token"));
        optail.spawn(&[])?.fails_with(2, "secret-file-unreadable", &["token"])?;
        fs::write(&file, json!({ "access_token": token }).to_string())?;
        keeps_secrets(optail.spawn(&[])?.fails_with(1, "token-unavailable", &["bare access token"])?)?;
        fs::write(&file, format!("{token}\n"))?;
        stream.insert(0..1)?;
        publishes_one(&stream, &optail)?;
    }
    Ok(())
}

/// Streams with a token from `server`, which is down when the next one is needed.
fn outlives_an_outage(
    stream: &Stream,
    optail: &Optail,
    proxy: &SaslProxy,
    server: &HttpServer,
    token: &Mutex<String>,
) -> Result<()> {
    let mut run = optail.start(&[])?;
    publishes_next(stream, &mut run)?;
    server.set_down(true);
    let next = jwt("mongodb", 3600);
    next.clone_into(&mut token.lock().expect("no holder panics"));
    proxy.accept_only(&next);
    run.wait_until("a warning", |run| {
        Ok(run.messages()?.at_level("WARN").iter().any(|it| it.has(&["HTTP 503"])))
    })?;
    server.set_down(false);
    publishes_next(stream, &mut run)?;
    keeps_secrets(run.stop()?).map(drop)
}

#[test]
fn azure_gives_the_token_of_a_managed_identity() -> Result<()> {
    let first = jwt("mongodb", 3600);
    let (stream, proxy) = guarded_stream(&first, &documented_options("azure")?)?;
    let token = Arc::new(Mutex::new(first));
    let served = Arc::clone(&token);
    let server = HttpServer::start(false, move |request| {
        let expected = "GET /metadata/identity/oauth2/token?api-version=2018-02-01&resource=api%3A%2F%2Fshop&client_id=app";
        match request.target == expected && request.header("metadata") == "true" {
            true => (200, json!({ "access_token": *served.lock().expect("no holder panics") }).to_string()),
            false => (
                400,
                json!({ "error": "invalid_request", "error_description": "Identity not found" }).to_string(),
            ),
        }
    })?;
    let optail = stream
        .optail
        .clone()
        .with_variable("AZURE_POD_IDENTITY_AUTHORITY_HOST", &format!("http://{}", server.address));
    check(&optail, &["--username", "other"], 1)?
        .fails("token-unavailable", &["Azure", "Identity not found"])?;
    outlives_an_outage(&stream, &optail.with(&["--username", "app"]), &proxy, &server, &token)
}

#[test]
fn google_cloud_gives_the_token_of_a_service_account() -> Result<()> {
    let first = jwt("mongodb", 3600);
    let (stream, proxy) = guarded_stream(&first, &documented_options("gcp")?)?;
    let token = Arc::new(Mutex::new(first));
    let served = Arc::clone(&token);
    let server = HttpServer::start(false, move |request| {
        let expected =
            "GET /computeMetadata/v1/instance/service-accounts/default/identity?audience=api%3A%2F%2Fshop";
        match request.target == expected && request.header("metadata-flavor") == "Google" {
            true => (200, served.lock().expect("no holder panics").clone()),
            false => (404, String::new()),
        }
    })?;
    let optail = stream.optail.clone().with_variable("GCE_METADATA_HOST", &server.address);
    outlives_an_outage(&stream, &optail, &proxy, &server, &token)
}

#[test]
fn aws_signs_in_with_a_role_and_a_stream_that_has_run_waits_for_its_credentials() -> Result<()> {
    let ((stream, _proxy), role) =
        (guarded_stream("ASIA", &documented_options("AWS")?)?, aws_role(Duration::from_secs(3600))?);
    let optail = without_aws_metadata(stream.optail.clone());
    check(&optail, &[], 1)?.fails("aws-credentials-unavailable", &["IAM role"])?;
    let optail =
        optail.with_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", &format!("http://{}/role", role.address));
    optail.catch_up(&[])?;
    assert_eq!(role.issued(), 1);

    role.set_down(true);
    let mut run = optail.spawn(&[])?;
    run.wait_for("aws-credentials-unavailable", &["503"])?;
    role.set_down(false);
    publishes_next(&stream, &mut run)?;
    keeps_secrets(run.stop()?).map(drop)
}

#[test]
fn aws_credentials_may_take_longer_than_a_call_to_mongodb_and_are_asked_for_once() -> Result<()> {
    let (stream, _proxy) = guarded_stream("AKIAMADEUP", &documented_options("AWS")?)?;
    stream.insert(0..1)?;
    let (optail, home) = (without_aws_metadata(stream.optail.clone()), stream.optail.home());
    fs::write(home.join("keys"), r#"{"Version":1,"AccessKeyId":"AKIAMADEUP","SecretAccessKey":"sesame"}"#)?;
    fs::write(home.join("profile"), "[default]\ncredential_process = echo >> runs && sleep 6 && cat keys\n")?;
    publishes_one(&stream, &optail.with_variable("AWS_CONFIG_FILE", "profile"))?;
    assert_eq!(fs::read_to_string(home.join("runs"))?, "\n");
    Ok(())
}

#[test]
fn aws_keys_come_from_variables_or_as_the_user_name_and_password() -> Result<()> {
    let (stream, _proxy) = guarded_stream("AKIAMADEUP", "authMechanism=MONGODB-AWS&authSource=%24external")?;
    stream.insert(0..1)?;
    let optail = || stream.optail.on_another_host().map(without_aws_metadata);
    let with_key = |id| {
        anyhow::Ok(
            optail()?.with_variable("AWS_ACCESS_KEY_ID", id).with_variable("AWS_SECRET_ACCESS_KEY", "sesame"),
        )
    };
    keeps_secrets(with_key("AKIAOTHER")?.spawn(&[])?.fails_with(
        1,
        "mongodb-auth-failed",
        &["$external", "ARN"],
    )?)?;
    publishes_one(&stream, &with_key("AKIAMADEUP")?)?;
    publishes_one(&stream, &optail()?.with(&["--username", "AKIAMADEUP", "--password", "sesame/+"]))
}

#[test]
fn the_documented_file_for_atlas_publishes() -> Result<()> {
    let stream = Stream::on(&SECURE_REPLICA_SET)?;
    let role = doc! { "role": "read", "db": &stream.name };
    SECURE_REPLICA_SET.admin(doc! { "createUser": &stream.name, "pwd": PASSWORD, "roles": [role] })?;
    stream.insert(0..1)?;
    SECURE_REPLICA_SET.mark_on_all()?;

    let replacements = [
        ("mongodb+srv://cluster0.abcde.mongodb.net/", &*mongodb_security::uri("", "")),
        ("username = \"optail\"", &format!("username = {:?}", stream.name)),
        ("/run/secrets/", ""),
        ("shop", &stream.name),
    ];
    let optail = optail()?.with(&["--config", "optail.toml"]);
    fs::write(optail.home().join("optail.toml"), documented_file("MongoDB Atlas", &replacements)?)?;
    fs::write(optail.home().join("mongodb-password"), PASSWORD)?;
    publishes_one(&stream, &optail)
}
