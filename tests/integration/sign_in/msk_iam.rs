//! MSK's IAM access control, on the real broker with a validator of its own for the signature.

use std::fs;
use std::time::Duration;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::records::{read_topic, wait_for_records};

use super::credential_server::aws_role;
use super::oauth::outlive_tokens;
use super::{documented_file, keeps_secrets, stream_with, token_listener, without_aws_metadata};
use crate::check::check;
use crate::fixtures::*;
use crate::http_server::HttpServer;
use crate::kafka_security::SECURE_BROKER;

/// With the documented file. A loopback address does not show the region, so each test gives that too.
fn msk_stream() -> Result<Stream> {
    let broker = "b-1.shop.abc123.c2.kafka.eu-west-1.amazonaws.com:9098";
    let stream = stream_with(&documented_file("Amazon MSK", &[(broker, &token_listener()?)])?)?;
    Ok(Stream { optail: without_aws_metadata(stream.optail), ..stream })
}

#[test]
fn a_roles_credentials_are_renewed_and_their_outage_only_delays_the_stream() -> Result<()> {
    let (stream, role) = (msk_stream()?, aws_role(Duration::from_secs(7))?);
    let optail = (stream.optail.clone().with_variable("AWS_REGION", "eu-west-1"))
        .with_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", &format!("http://{}/role", role.address));
    let mut run = optail.start(&[])?;
    outlive_tokens(&mut run, &role)?;
    stream.items.insert_one(doc! { "_id": 0 }).wait()?;
    wait_for_records(&SECURE_BROKER, &stream.topic(), 1)?;
    let mut run = run.never_reported("kafka-auth-failed|kafka-unreachable")?;

    role.set_down(true);
    run.wait_for("aws-credentials-unavailable", &["503", "from the checkpoint"])?;
    stream.insert(1..2)?;
    role.set_down(false);
    run.wait_until("the second record", |_| {
        Ok(distinct(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?)) == [0, 1])
    })?;
    keeps_secrets(run.stop()?).map(drop)
}

#[test]
fn a_pod_trades_its_web_identity_for_a_role() -> Result<()> {
    let sts = HttpServer::start(true, |request| {
        if !request.body.contains("WebIdentityToken=sesame-of-the-pod") {
            let error = "<Error><Code>AccessDenied</Code><Message>Not authorized</Message></Error>";
            return (403, format!("<ErrorResponse>{error}</ErrorResponse>"));
        }
        // The key expires in the year 2096.
        let credentials = "<AccessKeyId>ASIA4000000000</AccessKeyId><SessionToken>sesame</SessionToken>\
            <SecretAccessKey>sesame/ASIA4000000000</SecretAccessKey><Expiration>2096-10-02T07:06:40Z</Expiration>";
        let tags = ["Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"];
        (200, tags.iter().fold(credentials.to_owned(), |inner, tag| format!("<{tag}>{inner}</{tag}>")))
    })?;
    let stream = msk_stream()?;
    let optail = (stream.optail.clone().with_variable("AWS_REGION", "eu-west-1"))
        .with_variable("AWS_ENDPOINT_URL_STS", &format!("https://{}", sts.address))
        .with_variable("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/optail")
        .with_variable("AWS_WEB_IDENTITY_TOKEN_FILE", "token");
    fs::write(optail.home().join("token"), "sesame-of-another-pod")?;
    check(&optail, &[], 1)?.fails("aws-credentials-unavailable", &["AccessDenied", "Not authorized"])?;

    fs::write(optail.home().join("token"), "sesame-of-the-pod")?;
    stream.insert(0..1)?;
    keeps_secrets(optail.catch_up(&[])?)?;
    assert_eq!(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?), [0]);
    Ok(())
}

#[test]
fn keys_come_from_a_profile_or_variables_and_what_is_missing_or_wrong_is_named() -> Result<()> {
    let stream = msk_stream()?;
    check(&stream.optail, &[], 2)?.fails("credentials-incomplete", &["AWS_REGION"])?;
    let profiles = stream.optail.home().join(".aws");
    fs::create_dir(&profiles)?;
    fs::write(profiles.join("config"), "[default]\nregion = eu-west-1\n")?;
    check(&stream.optail, &[], 1)?.fails("aws-credentials-unavailable", &["AWS_ACCESS_KEY_ID"])?;

    let keys = "[default]\r\naws_access_key_id = AKIAMADEUP\r\naws_secret_access_key = sesame/AKIAMADEUP\r\n";
    fs::write(profiles.join("credentials"), keys)?;
    let wrong = (stream.optail.clone().with_variable("AWS_ACCESS_KEY_ID", "AKIAMADEUP"))
        .with_variable("AWS_SECRET_ACCESS_KEY", "sesame");
    keeps_secrets(wrong.spawn(&[])?.fails_with(1, "kafka-auth-failed", &["kafka-cluster:Connect"])?)?;

    stream.insert(0..1)?;
    keeps_secrets(stream.optail.catch_up(&["--delivery", "exactly-once"])?)?;
    assert_eq!(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?), [0]);
    Ok(())
}
