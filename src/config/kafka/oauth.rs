//! The settings for OAUTHBEARER. They have librdkafka's names, but optail gets the tokens, so librdkafka sees none of them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use tracing::warn;
use ureq::http::Uri;
use ureq::tls::RootCerts;

use crate::auth::{ClientCredentials, MskIam, RenewedToken, http};
use crate::code::Code;
use crate::config::flags::KafkaFlags;
use crate::config::{file, secret};
use crate::failure::{Failure, Result};

const PREFIX: &str = "sasl.oauthbearer.";
const ENDPOINT: &str = "sasl.oauthbearer.token.endpoint.url";
const CLIENT_ID: &str = "sasl.oauthbearer.client.id";
pub const EXTENSIONS: &str = "sasl.oauthbearer.extensions";

/// Clones share the token.
#[derive(Clone)]
pub struct OAuthBearer {
    pub token: Arc<RenewedToken>,
    /// The names and values that are sent with the token (RFC 7628).
    pub extensions: Vec<(String, String)>,
}

impl OAuthBearer {
    /// Takes its options out of `options`. `None` if no setting asks for a token.
    pub fn take(
        flags: &KafkaFlags,
        brokers: &str,
        options: &mut BTreeMap<String, String>,
    ) -> Result<Option<Self>> {
        options
            .retain(|key, value| key != "sasl.oauthbearer.method" || !value.eq_ignore_ascii_case("default"));
        let is_for_oidc = |key: &String| key.starts_with(PREFIX) && key != "sasl.oauthbearer.config";
        let uses_oidc = options.keys().any(is_for_oidc)
            || flags.kafka_client_secret.is_some()
            || flags.kafka_client_secret_file.is_some();
        match (flags.kafka_msk_iam == Some(true), uses_oidc) {
            (false, false) => Ok(None),
            (true, false) => {
                Ok(Some(Self { token: RenewedToken::new(MskIam::new(brokers)), extensions: Vec::new() }))
            }
            (true, true) => Err(Failure::usage(
                Code::SettingsConflict,
                "--kafka-msk-iam is given together with a client secret or a --kafka-option sasl.oauthbearer.*",
                "remove those: IAM signs in with the process's AWS credentials",
            )),
            (false, true) => {
                let extensions = extensions(&options.remove(EXTENSIONS).unwrap_or_default())?;
                Ok(Some(Self { token: RenewedToken::new(client_credentials(flags, options)?), extensions }))
            }
        }
    }
}

fn client_credentials(
    flags: &KafkaFlags,
    options: &mut BTreeMap<String, String>,
) -> Result<ClientCredentials> {
    let authorities = authorities(options)?;
    let mut take = |name: &str| options.remove(&format!("{PREFIX}{name}")).filter(|value| !value.is_empty());
    let (endpoint, scope) = (take("token.endpoint.url"), take("scope"));
    // These have two names each, and neither may be left for librdkafka.
    let [client_id, secret_option] = ["client.id", "client.secret"].map(|name| {
        let (short, long) = (take(name), take(&format!("client.credentials.{name}")));
        short.or(long)
    });
    // librdkafka reads this claim only to name the principal in its own log.
    take("sub.claim.name");

    let is_implied = |key: &str, value: &str| {
        [("method", "oidc"), ("grant.type", "client_credentials"), ("metadata.authentication.type", "none")]
            .iter()
            .any(|(name, implied)| {
                key.strip_prefix(PREFIX) == Some(name) && value.eq_ignore_ascii_case(implied)
            })
    };
    options.retain(|key, value| !is_implied(key, value));
    if let Some(key) = options.keys().find(|key| key.starts_with(PREFIX)) {
        return Err(Failure::usage(
            Code::AuthMechanismUnsupported,
            format!(
                "--kafka-option {key} is misspelt, or asks for a way to get tokens that is not built into optail"
            ),
            "use a client id and secret, with sasl.oauthbearer.token.endpoint.url, .client.id, .scope and .extensions; \
             or for Amazon MSK, --kafka-msk-iam",
        ));
    }

    let missing = |what: &str, fix: String| {
        Failure::usage(Code::CredentialsIncomplete, format!("OAUTHBEARER for Kafka lacks {what}"), fix)
    };
    let endpoint =
        endpoint.ok_or_else(|| missing("the token server", format!("add --kafka-option {ENDPOINT}=URL")))?;
    let client_id =
        client_id.ok_or_else(|| missing("the client id", format!("add --kafka-option {CLIENT_ID}=ID")))?;
    let (given, file) = (flags.kafka_client_secret.as_deref(), flags.kafka_client_secret_file.as_deref());
    // As with the password, optail's own settings come before librdkafka's.
    let given = match (given.filter(|secret| !secret.is_empty()), file) {
        (None, None) => secret_option.as_deref(),
        (given, _) => given,
    };
    let secret = secret::rotating("kafka-client-secret", given, file)?.ok_or_else(|| {
        missing(
            "the client secret",
            "give it in --kafka-client-secret-file or OPTAIL_KAFKA_CLIENT_SECRET".to_owned(),
        )
    })?;
    let endpoint = url(&endpoint)?;
    if http::is_unencrypted(&endpoint) {
        warn!(code = %Code::SecretUnencrypted, "the client secret is sent unencrypted; give --kafka-option {ENDPOINT} as https://");
    }
    Ok(ClientCredentials { endpoint, client_id: client_id.trim().to_owned(), secret, scope, authorities })
}

fn url(text: &str) -> Result<Uri> {
    http::parse_url(text).ok_or_else(|| {
        invalid(
            ENDPOINT,
            "it is not an HTTP address",
            "write it as https://HOST/PATH, with no user name or password",
        )
    })
}

/// A piece with no `=` belongs to the value before it, as in Confluent Cloud's list of identity pools.
fn extensions(list: &str) -> Result<Vec<(String, String)>> {
    let malformed = || {
        let fix = "write it as in logicalCluster=lkc-abc123,identityPoolId=pool-AbCd. A name has only letters, so drop \
                   the Java client's `extension_`, and a value has no quotes or spaces";
        invalid(EXTENSIONS, "it is not a list of NAME=VALUE", fix)
    };
    let mut pairs = Vec::<(String, String)>::new();
    for piece in list.split(',').map(str::trim).filter(|piece| !piece.is_empty()) {
        match piece.split_once('=') {
            Some((name, value)) => pairs.push((name.trim().to_owned(), value.trim().to_owned())),
            None => pairs.last_mut().ok_or_else(malformed)?.1 += &format!(",{piece}"),
        }
    }
    let is_valid = |(name, value): &(String, String)| {
        !["", "auth"].contains(&name.as_str())
            && name.bytes().all(|byte| byte.is_ascii_alphabetic())
            && !value.is_empty()
            && value.bytes().all(|byte| byte.is_ascii_graphic() && !b"\"'".contains(&byte))
    };
    pairs.iter().all(is_valid).then_some(pairs).ok_or_else(malformed)
}

/// Who may vouch for the token server: the given authorities, or else the system's.
fn authorities(options: &mut BTreeMap<String, String>) -> Result<RootCerts> {
    const FIX: &str = "give the CA's certificates in PEM, or remove it to trust the system's authorities";
    let (key, pem) = match (options.remove("https.ca.pem"), options.remove("https.ca.location")) {
        (Some(pem), _) => ("https.ca.pem", pem),
        (None, Some(path)) if path != "probe" => {
            let unreadable =
                |error| invalid("https.ca.location", &format!("cannot read {path}: {error}"), FIX);
            ("https.ca.location", file::read_small(Path::new(&path)).map_err(unreadable)?)
        }
        _ => return Ok(RootCerts::PlatformVerifier),
    };
    http::authorities_in(&pem).ok_or_else(|| invalid(key, "it holds no certificate", FIX))
}

fn invalid(key: &str, problem: &str, fix: &str) -> Failure {
    Failure::usage(Code::KafkaOptionInvalid, format!("--kafka-option {key} cannot be used: {problem}"), fix)
}
