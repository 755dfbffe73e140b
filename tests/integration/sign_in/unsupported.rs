//! Ways to sign in that optail lacks, and settings that are incomplete. Each is refused before anything connects.

use anyhow::Result;

use super::{keeps_secrets, without_aws_metadata};
use crate::fixtures::*;

const UNSUPPORTED: &str = "auth-mechanism-unsupported";
const INCOMPLETE: &str = "credentials-incomplete";
const INVALID: &str = "kafka-option-invalid";
const CONFLICT: &str = "settings-conflict";

fn is_refused(flags: &[&str], code: &str, fact: &str) -> Result<()> {
    let optail = without_aws_metadata(optail()?).with_variable("OPTAIL_URI", "mongodb://127.0.0.1:1");
    let log = keeps_secrets(optail.spawn(flags)?.fails_with(2, code, &[fact])?)?.log()?;
    assert!(!log.contains("recompile") && !log.contains("feature flag"), "{log}");
    Ok(())
}

#[test]
fn for_kafka() -> Result<()> {
    let jaas = |module: &str| format!("sasl.jaas.config={module} required password=\"sesame\";");
    let oidc = "sasl.oauthbearer.token.endpoint.url=https://127.0.0.1:1/;;sasl.oauthbearer.client.id=app";
    let with_secret = |option: &str| format!("{oidc};;sasl.oauthbearer.client.secret=sesame;;{option}");
    for (options, code, fact) in [
        ("sasl.mechanism=AWS_MSK_IAM", UNSUPPORTED, "--kafka-msk-iam"),
        (&jaas("software.amazon.msk.auth.iam.IAMLoginModule"), INVALID, "--kafka-msk-iam"),
        (
            "sasl.client.callback.handler.class=software.amazon.msk.auth.iam.Handler",
            INVALID,
            "--kafka-msk-iam",
        ),
        (&jaas("org.apache.kafka.common.security.plain.PlainLoginModule"), INVALID, "--kafka-password-file"),
        (&jaas("OAuthBearerLoginModule"), INVALID, "--kafka-client-secret-file"),
        (&jaas("com.sun.security.auth.module.Krb5LoginModule"), INVALID, "Kerberos"),
        ("sasl.mechanisms=gssapi", UNSUPPORTED, "Kerberos"),
        ("client.id=no-mechanism", UNSUPPORTED, "without a sasl.mechanism"),
        ("sasl.mechanism=SCRAM-SHA-1", UNSUPPORTED, "SCRAM-SHA-512"),
        ("sasl.mechanism=OAUTHBEARER", INCOMPLETE, "where tokens come from"),
        ("sasl.oauthbearer.method=OIDC", INCOMPLETE, "token.endpoint.url"),
        (oidc, INCOMPLETE, "OPTAIL_KAFKA_CLIENT_SECRET"),
        (&with_secret("sasl.oauthbearer.assertion.file=a"), UNSUPPORTED, "assertion.file"),
        (&with_secret("sasl.oauthbearer.extensions=extension_logicalCluster=a"), INVALID, "`extension_`"),
        (
            &with_secret("sasl.oauthbearer.token.endpoint.url=https://a:sesame@127.0.0.1:1"),
            INVALID,
            "https://HOST",
        ),
        (&with_secret("https.ca.location=absent.pem"), INVALID, "absent.pem"),
        (&with_secret("sasl.mechanism=PLAIN"), CONFLICT, "OAUTHBEARER"),
        (&with_secret("security.protocol=SSL"), CONFLICT, "SASL_SSL"),
    ] {
        let options = ["security.protocol=SASL_SSL"].into_iter().chain(options.split(";;"));
        let flags = options.flat_map(|option| ["--kafka-option", option]).chain(["--kafka", "127.0.0.1:1"]);
        is_refused(&Vec::from_iter(flags), code, fact)?;
    }
    for (option, code, fact) in [
        ("sasl.mechanism=GSSAPI", UNSUPPORTED, "Kerberos"),
        ("sasl.mechanism=OAUTHBEARER", INCOMPLETE, "where tokens come from"),
        ("sasl.mechanism=PLAIN", INCOMPLETE, "security.protocol=SASL_SSL"),
        ("sasl.username=app", INCOMPLETE, "security.protocol=SASL_SSL"),
    ] {
        is_refused(&["--kafka", "127.0.0.1:1", "--kafka-option", option], code, fact)?;
    }
    is_refused(
        &["--kafka", "127.0.0.1:1", "--kafka-msk-iam", "--kafka-client-secret", "sesame"],
        CONFLICT,
        "IAM",
    )
}

#[test]
fn for_mongodb() -> Result<()> {
    let uri = |options: &str| format!("--uri=mongodb://app@127.0.0.1:1/?authMechanism={options}");
    is_refused(&[&uri("GSSAPI&authMechanismProperties=SERVICE_NAME:mongodb")], UNSUPPORTED, "Kerberos")?;
    is_refused(&[&uri("MONGODB-CR")], UNSUPPORTED, "SCRAM-SHA-256")?;
    is_refused(&[&uri("MONGODB-OIDC")], INCOMPLETE, "--oidc-token-file")?;
    is_refused(&[&uri("MONGODB-OIDC&authMechanismProperties=ENVIRONMENT:mars")], "uri-invalid", "mars")?;
    is_refused(&[&uri("MONGODB-AWS&authSource=admin")], "uri-invalid", "remove authSource")?;
    is_refused(&[&uri("DEFAULT&authMechanismProperties=ENVIRONMENT:k8s")], "uri-invalid", "MONGODB-OIDC")?;
    is_refused(&[&uri("SCRAM-SHA-256"), "--oidc-token-file", "token"], CONFLICT, "another way")
}
