//! Signing in with tokens and AWS credentials, and the settings files for managed services.
//!
//! All credentials are made up, and each secret has "sesame" in it. No test may reach a cloud's metadata address: each one
//! that uses AWS goes through `without_aws_metadata`, and those for Azure and Google name a server on loopback.

mod credential_server;
mod mongodb;
mod mongodb_sasl;
mod msk_iam;
mod oauth;
mod unsupported;

use anyhow::{Context, Result, ensure};
use xtask::daemon::{Optail, Run};

use crate::certificates;
use crate::fixtures::*;
use crate::kafka_security::SECURE_BROKER;

/// The settings file under this heading of the docs, with each of these addresses or credentials replaced.
fn documented_file(heading: &str, replacements: &[(&str, &str)]) -> Result<String> {
    let page = include_str!("../../../docs/managed-services.md");
    let (_, section) = page.split_once(&format!("# {heading}\n")).context("no such heading")?;
    let file = section.split("```toml\n").nth(1).and_then(|rest| rest.split("```").next());
    replacements.iter().try_fold(file.context("no file")?.to_owned(), |file, (documented, real)| {
        ensure!(file.contains(documented), "the file under {heading} lacks {documented}");
        Ok(file.replace(documented, real))
    })
}

/// A stream with these settings and every log turned on. It trusts the tests' CA as it would a public one.
fn stream_with(settings: &str) -> Result<Stream> {
    let mut stream = Stream::new()?.with(&["--log-level", "trace", "--kafka-option", "debug=security,conf"]);
    let file = stream.optail.home().join("optail.toml");
    std::fs::write(&file, settings)?;
    stream.optail = (stream.optail.with_variable("OPTAIL_CONFIG", &file.display().to_string()))
        .with_variable("SSL_CERT_FILE", &certificates::path("ca.crt"));
    Ok(stream)
}

/// The listener that `TokenValidator.java` guards.
fn token_listener() -> Result<String> {
    SECURE_BROKER.address_of("TOKEN")
}

/// The SDK's last resort is the instance's metadata address. It also finds no profile but the test's own.
fn without_aws_metadata(optail: Optail) -> Optail {
    let home = optail.home().display().to_string();
    optail.with_variable("AWS_EC2_METADATA_DISABLED", "true").with_variable("HOME", &home)
}

fn keeps_secrets(run: Run) -> Result<Run> {
    let shown = run.log()? + &run.output()?;
    // A JWT begins with the second, and a token for MSK with the third.
    for secret in ["sesame", "eyJ", "aHR0cHM6"] {
        let line = shown.lines().find(|line| line.contains(secret));
        ensure!(line.is_none(), "a secret is shown: {line:?}");
    }
    Ok(run)
}
