//! Chooses how to sign in to Kafka, and explains the mechanisms and the Java client's settings that optail lacks.
//!
//! No message here shows an option's value, except that of `sasl.mechanism`.

use std::collections::BTreeMap;

use super::oauth::OAuthBearer;
use crate::code::Code;
use crate::config::flags::KafkaFlags;
use crate::failure::{Failure, Result};

const MECHANISM: &str = "sasl.mechanism";
const PROTOCOL: &str = "security.protocol";
const BUILT_IN: [&str; 4] = ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"];

const USE_BUILT_IN: &str = "set --kafka-option sasl.mechanism to PLAIN, SCRAM-SHA-256, SCRAM-SHA-512 or OAUTHBEARER, \
     whichever the listener offers; or use --kafka-msk-iam, or mutual TLS";
const USE_MSK_IAM: &str = "for MSK's IAM access control, give --kafka-msk-iam in place of the sasl.* options";

/// Texts in the Java client's settings that show what the user means, each with what to do instead.
const JAVA_CLASSES: [(&str, &str); 5] = [
    ("software.amazon.msk", USE_MSK_IAM),
    (
        "OAuthBearer",
        "remove it. Give clientId, scope and each extension_NAME as --kafka-option sasl.oauthbearer.client.id, \
         sasl.oauthbearer.scope and sasl.oauthbearer.extensions=NAME=VALUE,..., and clientSecret in \
         --kafka-client-secret-file or OPTAIL_KAFKA_CLIENT_SECRET",
    ),
    (
        "Krb5",
        "Kerberos is not built into optail, so use a listener with SCRAM, PLAIN, OAUTHBEARER or mutual TLS",
    ),
    ("PlainLoginModule", USE_PASSWORD),
    ("ScramLoginModule", USE_PASSWORD),
];
const USE_PASSWORD: &str = "remove it. Give its username as --kafka-option sasl.username, and its password in \
     --kafka-password-file or OPTAIL_KAFKA_PASSWORD";

/// Leaves in `options` what librdkafka needs, spelt as it wants. The result is `None` unless optail provides tokens.
pub fn choose(
    flags: &KafkaFlags,
    brokers: &str,
    options: &mut BTreeMap<String, String>,
) -> Result<Option<OAuthBearer>> {
    check_no_java_settings(options)?;
    let mechanism = take_mechanism(options)?;
    if mechanism.as_deref() == Some("AWS_MSK_IAM") {
        let cause = "--kafka-option sasl.mechanism=AWS_MSK_IAM exists only in the Java client";
        return Err(Failure::usage(Code::AuthMechanismUnsupported, cause, USE_MSK_IAM));
    }
    let protocol = options.get(PROTOCOL).map(|protocol| protocol.trim().to_uppercase());
    let uses_sasl = protocol.as_ref().is_some_and(|protocol| protocol.starts_with("SASL"));

    let Some(oauth) = OAuthBearer::take(flags, brokers, options)? else {
        if uses_sasl || (protocol.is_none() && mechanism.is_some()) {
            check_needs_no_token(mechanism.as_deref(), options)?;
        }
        if protocol.is_none() && (mechanism.is_some() || options.contains_key("sasl.username")) {
            return Err(Failure::usage(
                Code::CredentialsIncomplete,
                "--kafka-option has settings for SASL and no security.protocol, so optail would neither sign in nor encrypt",
                "add --kafka-option security.protocol=SASL_SSL, or SASL_PLAINTEXT for a listener without TLS",
            ));
        }
        options.extend(mechanism.map(|mechanism| (MECHANISM.to_owned(), mechanism)));
        return Ok(None);
    };
    let conflict = match (mechanism, protocol) {
        (Some(other), _) if other != "OAUTHBEARER" => Some((MECHANISM, "OAUTHBEARER")),
        (_, Some(_)) if !uses_sasl => Some((PROTOCOL, "SASL_SSL")),
        _ => None,
    };
    if let Some((key, needed)) = conflict {
        return Err(Failure::usage(
            Code::SettingsConflict,
            format!("signing in to Kafka with a token does not work with this --kafka-option {key}"),
            format!("set it to {needed}, or remove it"),
        ));
    }
    options.insert(MECHANISM.to_owned(), "OAUTHBEARER".to_owned());
    options.entry(PROTOCOL.to_owned()).or_insert_with(|| "SASL_SSL".to_owned());
    Ok(Some(oauth))
}

/// librdkafka has two names for the setting, and takes its value only in capitals.
fn take_mechanism(options: &mut BTreeMap<String, String>) -> Result<Option<String>> {
    match [MECHANISM, "sasl.mechanisms"].map(|key| options.remove(key).map(|name| name.trim().to_uppercase()))
    {
        [Some(one), Some(other)] if one != other => Err(Failure::usage(
            Code::SettingDuplicated,
            "--kafka-option sasl.mechanism and sasl.mechanisms are one setting, and have two values",
            "keep one",
        )),
        [one, other] => Ok(one.or(other)),
    }
}

fn check_needs_no_token(mechanism: Option<&str>, options: &BTreeMap<String, String>) -> Result<()> {
    let cause = match mechanism {
        // librdkafka makes these tokens itself, for brokers in development.
        Some("OAUTHBEARER") if !options.contains_key("enable.sasl.oauthbearer.unsecure.jwt") => {
            return Err(Failure::usage(
                Code::CredentialsIncomplete,
                "--kafka-option sasl.mechanism is OAUTHBEARER, but no setting says where tokens come from",
                "give --kafka-option sasl.oauthbearer.token.endpoint.url and sasl.oauthbearer.client.id with a client \
                 secret, or for Amazon MSK --kafka-msk-iam",
            ));
        }
        Some(name) if BUILT_IN.contains(&name) => return Ok(()),
        Some("GSSAPI" | "KERBEROS") => "Kerberos (sasl.mechanism=GSSAPI) is not built into optail".to_owned(),
        Some(name) => format!("the SASL mechanism {name:?} is not built into optail"),
        None => "--kafka-option security.protocol asks for SASL without a sasl.mechanism. That means Kerberos (GSSAPI), \
                 which is not built into optail"
            .to_owned(),
    };
    Err(Failure::usage(Code::AuthMechanismUnsupported, cause, USE_BUILT_IN))
}

fn check_no_java_settings(options: &BTreeMap<String, String>) -> Result<()> {
    let is_java =
        |key: &str| key == "sasl.jaas.config" || (key.starts_with("sasl.") && key.ends_with(".class"));
    let java = Vec::from_iter(options.iter().filter(|(key, _)| is_java(key)));
    if java.is_empty() {
        return Ok(());
    }
    let meant = JAVA_CLASSES.iter().find(|(class, _)| java.iter().any(|(_, value)| value.contains(class)));
    Err(Failure::usage(
        Code::KafkaOptionInvalid,
        format!(
            "only the Java client has --kafka-option {}",
            Vec::from_iter(java.iter().map(|(key, _)| key.as_str())).join(" and ")
        ),
        meant.map_or("remove it; docs/security.md has the settings for each mechanism", |(_, fix)| fix),
    ))
}
