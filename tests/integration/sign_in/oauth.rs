//! OAUTHBEARER with client credentials, on the real broker. It closes a connection whose token has expired.

use std::fs;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::doc;
use serde_json::json;
use xtask::Wait;
use xtask::daemon::Run;
use xtask::records::{read_topic, wait_for_records};
use xtask::servers::Port;

use super::credential_server::jwt;
use super::{documented_file, keeps_secrets, stream_with, token_listener};
use crate::certificates;
use crate::check::check;
use crate::fixtures::*;
use crate::http_server::HttpServer;
use crate::kafka_security::{PASSWORD, SECURE_BROKER};

const SECRET: &str = "sesame~%+/ :";
const HOUR: i64 = 3600;
/// Long enough for a renewal, at half of it, to be in time on a busy machine.
const SHORT_LIFETIME: i64 = 6;

struct Policy {
    secret: &'static str,
    lifetime_seconds: i64,
    /// So many of the next tokens are ones that the broker rejects.
    bad_tokens: usize,
}

/// A stream with the documented file for Confluent Cloud, and its identity provider.
struct Confluent {
    stream: Stream,
    provider: HttpServer,
    policy: Arc<Mutex<Policy>>,
}

impl Confluent {
    fn new(lifetime_seconds: i64) -> Result<Self> {
        let policy = Arc::new(Mutex::new(Policy { secret: SECRET, lifetime_seconds, bad_tokens: 0 }));
        let shared = Arc::clone(&policy);
        let provider = HttpServer::start(true, move |request| {
            let mut policy = shared.lock().expect("no holder panics");
            let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("optail:{}", policy.secret)));
            if request.target != "POST /oauth2/token" {
                return (404, String::new());
            } else if request.header("authorization") != basic {
                return (401, json!({ "error": "invalid_client" }).to_string());
            } else if request.body != "grant_type=client_credentials&scope=kafka" {
                return (400, json!({ "error": "invalid_scope" }).to_string());
            }
            let token = jwt(if policy.bad_tokens > 0 { "other" } else { "kafka" }, policy.lifetime_seconds);
            policy.bad_tokens = policy.bad_tokens.saturating_sub(1);
            (200, json!({ "access_token": token, "expires_in": policy.lifetime_seconds }).to_string())
        })?;
        let replacements = [
            ("pkc-abc123.eu-west-1.aws.confluent.cloud:9092", &*token_listener()?),
            ("login.example.com", &provider.address),
            ("/run/secrets/", ""),
        ];
        let confluent =
            Self { stream: stream_with(&documented_file("With OAuth", &replacements)?)?, provider, policy };
        confluent.write_secret(&format!("\u{feff}{SECRET}\r\n"))?;
        Ok(confluent)
    }

    fn policy(&self) -> MutexGuard<'_, Policy> {
        self.policy.lock().expect("no holder panics")
    }

    fn write_secret(&self, text: &str) -> Result<()> {
        Ok(fs::write(self.stream.optail.home().join("kafka-client-secret"), text)?)
    }

    /// One of the pool's two daemons has no task.
    fn start_alone_and_in_a_pool(&self) -> Result<Vec<Run>> {
        let Stream { optail, name, .. } = &self.stream;
        let mut runs = vec![optail.start(&[])?];
        for state in ["first", "second"] {
            let mut member =
                optail.spawn(&["--name", &format!("{name}p"), "--pool", "standby", "--state-dir", state])?;
            member.wait_for("pool-joined", &[])?;
            runs.push(member);
        }
        Ok(runs)
    }

    fn wait_for_ids(&self, count: i64) -> Result<()> {
        let records = wait_for_records(&SECURE_BROKER, &self.stream.topic(), count.try_into()?)?;
        assert_eq!(record_ids(&records), numbers(0..count));
        Ok(())
    }
}

/// Waits until every token that has been issued so far has expired. Each renewal comes after half of a lifetime.
pub fn outlive_tokens(run: &mut Run, server: &HttpServer) -> Result<()> {
    let issued = server.issued();
    run.wait_until("three more tokens", |_| Ok(server.issued() >= issued + 3))
}

#[test]
fn every_command_signs_in_with_the_documented_file_and_one_token() -> Result<()> {
    let Confluent { stream, provider, .. } = &Confluent::new(HOUR)?;
    let optail = &stream.optail.clone().with(&["--value", "document", "--full-document", "lookup"]);
    stream.insert(0..2)?;
    check(optail, &["--delivery", "exactly-once"], 0)?.confirms(&["can start transactions"])?;
    keeps_secrets(optail.catch_up(&["--delivery", "exactly-once"])?)?;
    assert_eq!(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?), [0, 1]);
    assert_eq!(provider.issued(), 2);

    let run = optail.start(&[])?;
    keeps_secrets(optail.verify(&[])?.exits_with(0)?)?;
    run.stop()?;
    // Only a sweep, which reads the topic back, knows the keys of a collection that is gone.
    stream.items.drop().wait()?;
    keeps_secrets(optail.catch_up(&[])?)?;
    assert_eq!(distinct(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?[2..])), [0, 1]);

    // Without the state directory, the position can come only from Kafka.
    let position = optail.position()?;
    fs::remove_dir_all(optail.home().join("optail-state"))?;
    assert_eq!(optail.position()?, position);
    assert_eq!(status(optail)?["position"], position);
    keeps_secrets(optail.checkpoint(&["set", "now"])?.exits_with(0)?).map(drop)
}

#[test]
fn a_pool_outlives_its_tokens_a_new_secret_and_an_outage_of_the_token_server() -> Result<()> {
    let confluent = Confluent::new(SHORT_LIFETIME)?;
    let Confluent { stream, provider, .. } = &confluent;
    let mut run = stream.optail.start(&["--pool", "standby"])?;
    stream.insert(0..1)?;
    confluent.wait_for_ids(1)?;

    outlive_tokens(&mut run, provider)?;
    // The new collection needs the admin client, which was made with the first token.
    REPLICA_SET.collection(&stream.name, "later").insert_one(doc! { "_id": 0 }).wait()?;
    wait_for_records(&SECURE_BROKER, &format!("{0}.{0}.later", stream.name), 1)?;
    let mut run = run.never_reported("kafka-auth-failed|kafka-unreachable|token-unavailable")?;

    provider.set_down(true);
    confluent.write_secret("sesame anew")?;
    confluent.policy().secret = "sesame anew";
    run.wait_for("token-unavailable", &["503", &provider.address])?;
    run.wait_until("the broker to reject the expired token", |run| Ok(run.log()?.contains("invalid_token")))?;
    stream.insert(1..2)?;
    run.wait_for("task-lost", &[])?;
    assert_eq!(read_topic(&SECURE_BROKER, &stream.topic())?.len(), 1);

    provider.set_down(false);
    run.wait_for("token-renewed", &[])?;
    confluent.wait_for_ids(2)?;
    keeps_secrets(run.stop()?).map(drop)
}

#[test]
fn a_stream_that_has_run_waits_for_the_token_server_and_replaces_a_rejected_token_once() -> Result<()> {
    let confluent = Confluent::new(HOUR)?;
    let Confluent { stream, provider, .. } = &confluent;
    provider.set_down(true);
    stream.optail.spawn(&[])?.fails_with(1, "token-unavailable", &["503", "token.endpoint.url"])?;
    provider.set_down(false);
    stream.optail.catch_up(&[])?;

    stream.insert(0..1)?;
    provider.set_down(true);
    confluent.policy().bad_tokens = 1;
    let mut run = stream.optail.spawn(&["--until", "now"])?;
    run.wait_for("token-unavailable", &[])?;
    provider.set_down(false);
    keeps_secrets(run.exits_with(0)?.reports("kafka-auth-failed", &["will keep trying"])?)?;
    confluent.wait_for_ids(1)?;

    let (issued, extensions) = (provider.issued(), "sasl.oauthbearer.extensions=logicalCluster=lkc-abc123");
    let run = stream.optail.spawn(&["--kafka-option", extensions])?;
    keeps_secrets(run.fails_with(1, "kafka-auth-failed", &["identityPoolId: unknown", "issuer"])?)?;
    assert_eq!(provider.issued(), issued + 2);
    Ok(())
}

#[test]
fn a_secret_that_is_revoked_stops_the_stream_only_once_its_token_has_expired() -> Result<()> {
    let confluent = Confluent::new(SHORT_LIFETIME)?;
    let runs = confluent.start_alone_and_in_a_pool()?;
    confluent.policy().secret = "sesame anew";
    runs.into_iter().try_for_each(|run| {
        let run = run.fails_with(1, "token-refused", &["invalid_client", "client secret"])?;
        keeps_secrets(run.reports("token-refused", &["will keep trying to renew"])?).map(drop)
    })
}

#[test]
fn tokens_that_the_brokers_come_to_reject_stop_the_stream_also_in_a_pool() -> Result<()> {
    let confluent = Confluent::new(SHORT_LIFETIME)?;
    let runs = confluent.start_alone_and_in_a_pool()?;
    let mut policy = confluent.policy();
    (policy.bad_tokens, policy.lifetime_seconds) = (usize::MAX, HOUR);
    drop(policy);
    runs.into_iter()
        .try_for_each(|run| keeps_secrets(run.fails_with(1, "kafka-auth-failed", &["issuer"])?).map(drop))
}

#[test]
fn a_proxy_counts_only_for_its_own_scheme_and_is_named_when_it_fails() -> Result<()> {
    let (confluent, closed) = (Confluent::new(HOUR)?, Port::reserve()?);
    let proxy = closed.address();
    let with = |name| {
        let optail = confluent.stream.optail.clone().with_variable("NO_PROXY", "");
        optail.with_variable(name, &format!("http://{proxy}"))
    };
    check(&with("HTTP_PROXY"), &[], 0)?;
    check(&with("HTTPS_PROXY"), &[], 1)?
        .fails("token-unavailable", &[&format!("the proxy at {proxy}")])
        .map(drop)
}

#[test]
fn each_mistake_in_the_settings_is_named() -> Result<()> {
    let confluent = Confluent::new(HOUR)?;
    let optail = &confluent.stream.optail;
    let stranger = format!("https.ca.location={}", certificates::path("stranger.crt"));
    for (flags, code, fact) in [
        (["--kafka-option", "sasl.oauthbearer.client.id=other"], "token-refused", "\"other\": HTTP 401"),
        (["--kafka-option", "sasl.oauthbearer.scope=other"], "token-refused", "invalid_scope"),
        (["--kafka-option", &stranger], "token-unavailable", "certificate"),
        (["--kafka", &SECURE_BROKER.address_of("SASL")?], "kafka-auth-failed", "another listener"),
        (["--topic-option", "retention.ms=soon"], "topic-settings-rejected", "Invalid value soon"),
    ] {
        check(optail, &flags, 1)?.fails(code, &[fact])?;
    }
    Ok(())
}

#[test]
fn all_settings_can_be_variables_and_the_token_server_can_have_a_private_authority() -> Result<()> {
    let Confluent { stream, provider, .. } = Confluent::new(HOUR)?;
    let options = format!(
        "sasl.mechanisms=OAuthBearer,sasl.oauthbearer.extensions=logicalCluster=lkc-abc123,identityPoolId=pool-AbCd,\
         sasl.oauthbearer.token.endpoint.url=https://{0}/oauth2/token,sasl.oauthbearer.client.id=optail,\
         sasl.oauthbearer.scope=kafka,ssl.ca.location={1},https.ca.location={1}",
        provider.address,
        certificates::path("ca.crt")
    );
    let variables = [
        ("OPTAIL_CONFIG", ""),
        ("SSL_CERT_FILE", &certificates::path("stranger.crt")),
        ("OPTAIL_KAFKA", &token_listener()?),
        ("OPTAIL_KAFKA_OPTION", &options),
        ("OPTAIL_KAFKA_CLIENT_SECRET", SECRET),
    ];
    let optail =
        variables.iter().fold(stream.optail.clone(), |it, (name, value)| it.with_variable(name, value));
    stream.insert(0..1)?;
    keeps_secrets(optail.catch_up(&["--kafka-option", "debug=all"])?)?;
    assert_eq!(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?), [0]);
    Ok(())
}

#[test]
fn the_documented_file_with_an_api_key_publishes() -> Result<()> {
    let replacements = [
        ("pkc-abc123.eu-west-1.aws.confluent.cloud:9092", &*SECURE_BROKER.address_of("SASL")?),
        ("ABCDEFGH12345678", "optail"),
        ("/run/secrets/", ""),
    ];
    let stream = stream_with(&documented_file("With an API key", &replacements)?)?;
    fs::write(stream.optail.home().join("kafka-api-secret"), PASSWORD)?;
    stream.insert(0..1)?;
    keeps_secrets(stream.optail.catch_up(&[])?)?;
    assert_eq!(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?), [0]);
    check(&stream.optail, &["--kafka-option", "sasl.mechanism=plain"], 0)?;
    Ok(())
}
