//! TLS, SASL and ACLs, on a broker with a listener for each.

use std::fs;
use std::sync::LazyLock;

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::pool::task_of;
use xtask::records::read_topic;
use xtask::servers::{Broker, BrokerPlan};

use crate::certificates::{self, CLIENT_SUBJECT};
use crate::check::check;
use crate::fixtures::*;

pub const PASSWORD: &str = "sesame%+/?#@:";
const BODY: &str = "confidential";

pub static SECURE_BROKER: LazyLock<Broker> =
    LazyLock::new(|| secure_broker().expect("the secure broker starts"));

/// Everyone may do anything, except for the user `limited`.
fn secure_broker() -> Result<Broker> {
    let (identity, authority) = (certificates::path("server.pem"), certificates::path("ca.crt"));
    let module = "org.apache.kafka.common.security";
    let properties = format!(
        r#"
ssl.keystore.type=PEM
ssl.keystore.location={identity}
ssl.truststore.type=PEM
ssl.truststore.location={authority}
listener.name.mutual.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl.plain.sasl.jaas.config={module}.plain.PlainLoginModule required user_optail="{PASSWORD}" user_limited="{PASSWORD}";
listener.name.sasl.scram-sha-256.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.sasl.scram-sha-512.sasl.jaas.config={module}.scram.ScramLoginModule required;
listener.name.token.sasl.enabled.mechanisms=OAUTHBEARER
listener.name.token.oauthbearer.sasl.jaas.config={module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker" unsecuredValidatorRequiredScope="kafka";
listener.name.token.oauthbearer.sasl.server.callback.handler.class=TokenValidator
listener.name.token.oauthbearer.connections.max.reauth.ms=3600000
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:optail;User:{CLIENT_SUBJECT}
"#
    );
    let scram_user = |bits| format!("--add-scram=SCRAM-SHA-{bits}=[name=optail,password={PASSWORD}]");
    let listeners = vec![("TLS", "SSL"), ("MUTUAL", "SSL"), ("SASL", "SASL_SSL"), ("TOKEN", "SASL_SSL")];
    BrokerPlan {
        listeners,
        properties,
        format_options: vec![scram_user(256), scram_user(512)],
        plugin: Some(("TokenValidator", include_str!("sign_in/TokenValidator.java"))),
        ..BrokerPlan::default()
    }
    .start()
}

/// With every log that optail and librdkafka have turned on.
fn secure_stream(listener: &str, options: &[&str]) -> Result<Stream> {
    let mut stream =
        Stream::new()?.with(&["--kafka", &SECURE_BROKER.address_of(listener)?, "--log-level", "trace"]);
    let authority = format!("ssl.ca.location={}", certificates::path("ca.crt"));
    for option in [&["debug=all", &authority], options].concat() {
        stream = stream.with(&["--kafka-option", option]);
    }
    stream.items.insert_one(doc! { "_id": 0, "body": BODY }).wait()?;
    Ok(stream)
}

pub fn sasl_stream(mechanism: &str, user: &str) -> Result<Stream> {
    let (mechanism, user) = (format!("sasl.mechanism={mechanism}"), format!("sasl.username={user}"));
    secure_stream("SASL", &["security.protocol=SASL_SSL", &mechanism, &user])
}

fn publishes(stream: &Stream, flags: &[&str]) -> Result<()> {
    let log = stream.optail.catch_up(flags)?.log()?;
    assert!(!log.contains("sesame") && !log.contains(BODY), "{log}");
    assert_eq!(record_ids(&read_topic(&SECURE_BROKER, &stream.topic())?), [0]);
    Ok(())
}

fn is_refused(optail: &Optail, flags: &[&str], code: &str, facts: &[&str]) -> Result<()> {
    let log = optail.spawn(flags)?.fails_with(1, code, facts)?.log()?;
    assert!(!log.contains("sesame"), "{log}");
    Ok(())
}

#[test]
fn tls_with_a_private_authority() -> Result<()> {
    let stream = secure_stream("TLS", &["security.protocol=SSL"])?;
    let stranger = format!("ssl.ca.location={}", certificates::path("stranger.crt"));
    is_refused(&stream.optail, &["--kafka-option", &stranger], "kafka-tls-failed", &["certificate"])?;
    publishes(&stream, &[])
}

#[test]
fn mutual_tls() -> Result<()> {
    let stream = secure_stream("MUTUAL", &["security.protocol=SSL"])?;
    is_refused(&stream.optail, &[], "kafka-tls-failed|kafka-unreachable", &[])?;
    let certificate = format!("ssl.certificate.location={}", certificates::path("client.crt"));
    let key = format!("ssl.key.location={}", certificates::path("client.key"));
    publishes(&stream, &["--kafka-option", &certificate, "--kafka-option", &key])
}

#[test]
fn sasl_plain_with_the_password_in_a_variable() -> Result<()> {
    let mut stream = sasl_stream("PLAIN", "optail")?;
    is_refused(&stream.optail, &["--kafka-password", "sesame"], "kafka-auth-failed", &[])?;
    stream.optail = stream.optail.with_variable("OPTAIL_KAFKA_PASSWORD", PASSWORD);
    publishes(&stream, &[])
}

#[test]
fn sasl_scram_with_the_password_in_a_file() -> Result<()> {
    for mechanism in ["SCRAM-SHA-256", "SCRAM-SHA-512"] {
        let stream = sasl_stream(mechanism, "optail")?;
        fs::write(stream.optail.home().join("password"), format!("{PASSWORD}\n"))?;
        publishes(&stream, &["--kafka-password-file", "password"])?;
    }
    Ok(())
}

#[test]
fn the_documented_acls_are_needed_and_enough() -> Result<()> {
    let stream = sasl_stream("PLAIN", "limited")?.with(&["--kafka-password", PASSWORD]);
    is_refused(&stream.optail, &[], "kafka-unauthorized", &["ACL"])?;
    grant_documented_acls(&stream)?;
    publishes(&stream, &["--delivery", "exactly-once"])?;
    publishes(&stream, &[])?;

    // With one slot too few for the cluster's shards.
    SECURE_BROKER.create_topic(&format!("{}-pool", stream.name), 1)?;
    stream.optail.checkpoint(&["reset"])?.exits_with(0)?;
    let mut member = stream.optail.spawn(&["--pool", "shards", "--uri", &CLUSTER.uri(), "--from", "now"])?;
    member.wait_for("stream-started", &[&task_of("s1")])?;
    assert!(!member.stop()?.log()?.contains("sesame"));
    Ok(())
}

#[test]
fn a_guard_that_may_not_read_a_topics_settings_stops_the_stream() -> Result<()> {
    let stream = sasl_stream("PLAIN", "limited")?.with(&["--kafka-password", PASSWORD]);
    let (topic, checkpoints) = (stream.topic(), stream.checkpoint_topic());
    let allow = |operations: &str, topics: &str| {
        let rule =
            format!("--add --allow-principal User:limited --resource-pattern-type prefixed --topic {topics}");
        let operations = operations.split(' ').flat_map(|operation| ["--operation", operation]);
        SECURE_BROKER.acls(rule.split(' ').chain(operations))
    };
    let is_stopped_by = |topic: &str| {
        let facts = ["DescribeConfigs", topic];
        check(&stream.optail, &[], 1)?.fails("kafka-unauthorized", &facts)?;
        stream.optail.spawn(&["--until", "now"])?.fails_with(1, "kafka-unauthorized", &facts).map(drop)
    };
    SECURE_BROKER.create_topic(&checkpoints, 1)?;
    SECURE_BROKER.create_topic(&topic, 1)?;
    allow("Write Read", &stream.name)?;
    is_stopped_by(&checkpoints)?;

    SECURE_BROKER.set_topic_option(&checkpoints, "cleanup.policy", "compact")?;
    allow("DescribeConfigs", &checkpoints)?;
    is_stopped_by(&topic)?;
    // Compaction would do these events no harm.
    publishes(&stream, &["--full-document", "lookup"])
}

#[test]
fn a_pool_that_may_not_be_described_is_not_taken_for_one_that_has_left() -> Result<()> {
    let stream = sasl_stream("PLAIN", "optail")?.with(&["--kafka-password", PASSWORD]);
    let _member = stream.optail.start(&["--pool", "standby"])?;
    let rule =
        format!("--add --allow-principal User:limited --operation All --topic {}", stream.checkpoint_topic());
    SECURE_BROKER.acls(rule.split(' '))?;
    let outsider = stream.optail.on_another_host()?.with(&["--kafka-option", "sasl.username=limited"]);
    outsider
        .checkpoint(&["set", "now"])?
        .fails_with(1, "kafka-unauthorized", &["Describe", &format!("{}-pool", stream.name)])
        .map(drop)
}

#[test]
fn the_brokers_reason_for_refusing_a_topic_is_shown_with_every_kind_of_authentication() -> Result<()> {
    let certificate = format!("ssl.certificate.location={}", certificates::path("client.crt"));
    let key = format!("ssl.key.location={}", certificates::path("client.key"));
    let mut streams = vec![secure_stream("MUTUAL", &["security.protocol=SSL", &certificate, &key])?];
    for mechanism in ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] {
        streams.push(sasl_stream(mechanism, "optail")?.with(&["--kafka-password", PASSWORD]));
    }
    let flags = ["--topic-option", "retention.ms=soon"];
    streams.iter().try_for_each(|it| {
        is_refused(&it.optail, &flags, "topic-settings-rejected", &["Invalid value soon for configuration"])
    })
}

/// To the user `limited`.
pub fn grant_documented_acls(stream: &Stream) -> Result<()> {
    let page = include_str!("../../docs/security.md").replace("\\\n", "");
    for command in
        page.lines().filter_map(|line| line.strip_prefix("kafka-acls.sh --bootstrap-server BROKER "))
    {
        SECURE_BROKER
            .acls(command.replace("USER", "limited").replace("NAME", &stream.name).split_whitespace())?;
    }
    Ok(())
}
