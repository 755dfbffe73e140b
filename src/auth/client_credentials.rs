//! OAuth's client credentials grant (RFC 6749, section 4.4).
//!
//! librdkafka can do this too, but only with libcurl, and then each of its clients asks for a token of its own. optail
//! makes many short-lived clients, and identity providers limit or bill the tokens that they issue.

use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ureq::http::{StatusCode, Uri};
use ureq::tls::RootCerts;

use super::http::{self, Answer};
use super::jwt;
use super::renewal::TokenSource;
use super::token::{ReadSecret, Token, is_token};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::unix_millis;

const TIMEOUT: Duration = Duration::from_secs(10);

/// For a token that comes with no expiry at all.
const ASSUMED_LIFETIME_MILLIS: u64 = 300_000;

/// OAuth's errors for a fault of the server, which some servers send with the status 400.
const SERVER_FAULTS: [&str; 2] = ["server_error", "temporarily_unavailable"];

pub struct ClientCredentials {
    pub endpoint: Uri,
    pub client_id: String,
    pub secret: ReadSecret,
    pub scope: Option<String>,
    pub authorities: RootCerts,
}

impl TokenSource for ClientCredentials {
    fn fetch(&self) -> Result<Token> {
        let secret = (self.secret)()?;
        // As in librdkafka and the Java client, the two are not percent-encoded first.
        let basic = BASE64_STANDARD.encode(format!("{}:{secret}", self.client_id));
        let scope = self.scope.as_deref().map(|scope| ("scope", scope));
        let asked_at = unix_millis();
        let proxy = http::proxy_for(&self.endpoint);
        let way = proxy.as_ref().map(|it| format!(", through the proxy at {}:{}", it.host(), it.port()));
        let agent = http::agent(TIMEOUT, self.authorities.clone()).proxy(proxy).build().new_agent();
        let response = (agent.post(&self.endpoint))
            .header("Authorization", format!("Basic {basic}"))
            .header("Accept", "application/json")
            .send_form([("grant_type", "client_credentials")].into_iter().chain(scope));
        let answer = Answer::read(response)
            .map_err(|error| self.unavailable(&(http::reason(&error, TIMEOUT) + &way.unwrap_or_default())))?;
        self.token_in(&answer, asked_at, &[&basic, &secret])
    }

    fn fix_for_rejection(&self) -> &'static str {
        "check that the brokers trust this token's issuer, audience and --kafka-option sasl.oauthbearer.scope; for \
         Confluent Cloud, also logicalCluster and identityPoolId in sasl.oauthbearer.extensions"
    }
}

impl ClientCredentials {
    fn token_in(&self, answer: &Answer, asked_at: u64, secrets: &[&str]) -> Result<Token> {
        if is_refusal(answer) {
            return Err(Failure::fatal(
                Code::TokenRefused,
                format!(
                    "{} refuses the client {:?}: {}",
                    self.server(),
                    self.client_id,
                    answer.reason(secrets)
                ),
                "check the client secret, and --kafka-option sasl.oauthbearer.client.id and sasl.oauthbearer.scope",
            ));
        }
        let value =
            answer.json["access_token"].as_str().filter(|it| answer.status.is_success() && is_token(it));
        let Some(value) = value else {
            return Err(
                self.unavailable(&format!("its answer has no access token ({})", answer.reason(secrets)))
            );
        };
        // Some servers write the lifetime as a string.
        let lifetime = &answer.json["expires_in"];
        let by_lifetime = (lifetime.as_f64().or_else(|| lifetime.as_str()?.parse().ok()))
            .map(|seconds: f64| asked_at.saturating_add((seconds * 1000.0) as u64));
        let expires_at = match (by_lifetime, jwt::expiry(value)) {
            // A cached token may come with its original lifetime. But a claim that has passed shows a wrong clock.
            (Some(by_lifetime), Some(claimed)) if claimed > asked_at => by_lifetime.min(claimed),
            (by_lifetime, claimed) => by_lifetime.or(claimed).unwrap_or(asked_at + ASSUMED_LIFETIME_MILLIS),
        };
        Ok(Token { value: value.to_owned(), expires_at })
    }

    fn unavailable(&self, reason: &str) -> Failure {
        Failure::transient(
            Code::TokenUnavailable,
            format!("cannot get a token for Kafka from {}: {reason}", self.server()),
            "check --kafka-option sasl.oauthbearer.token.endpoint.url and that the server runs; for a private CA, set \
             --kafka-option https.ca.location",
        )
    }

    /// The URL's query is left out, as it may hold a key.
    fn server(&self) -> String {
        let authority = self.endpoint.authority().map_or("", |authority| authority.as_str());
        format!("the token server at {authority}{}", self.endpoint.path())
    }
}

/// Only the token server's own verdict is final. A gateway before a server that is down may answer with any status.
fn is_refusal(answer: &Answer) -> bool {
    let is_verdict = match answer.json["error"].as_str().or(answer.json["errorCode"].as_str()) {
        Some(error) => !SERVER_FAULTS.contains(&error),
        None => answer.status == StatusCode::UNAUTHORIZED,
    };
    is_verdict && matches!(answer.status.as_u16(), 400 | 401 | 403)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    fn outcome(status: u16, body: &str) -> Result<u64> {
        let source = ClientCredentials {
            endpoint: Uri::from_static("https://idp.invalid/token?key=sesame"),
            client_id: "app".to_owned(),
            secret: Arc::new(|| Ok("sesame".to_owned())),
            scope: None,
            authorities: RootCerts::PlatformVerifier,
        };
        let (status, json) = (status.try_into().unwrap(), serde_json::from_str(body).unwrap_or_default());
        let answer = Answer { status, body: body.to_owned(), json };
        source.token_in(&answer, 1000, &["sesame"]).map(|token| token.expires_at)
    }

    #[test]
    fn a_token_ends_with_the_earlier_of_its_lifetime_and_its_claim() {
        // The claims are {"exp":99}.
        let jwt = "e30.eyJleHAiOjk5fQ.";
        assert_eq!(outcome(200, &format!(r#"{{"access_token":"{jwt}","expires_in":60}}"#)), Ok(61_000));
        assert_eq!(outcome(200, &format!(r#"{{"access_token":"{jwt}","expires_in":"60"}}"#)), Ok(61_000));
        assert_eq!(outcome(200, &format!(r#"{{"access_token":"{jwt}"}}"#)), Ok(99_000));
        assert_eq!(outcome(200, &format!(r#"{{"access_token":"{jwt}","expires_in":600}}"#)), Ok(99_000));
        // The claims are {"exp":1}, which this host's clock has passed.
        assert_eq!(outcome(200, r#"{"access_token":"e30.eyJleHAiOjF9.","expires_in":60}"#), Ok(61_000));
        assert_eq!(outcome(200, r#"{"access_token":"opaque"}"#), Ok(301_000));
    }

    #[test]
    fn only_the_token_servers_own_refusal_is_final() {
        for (status, body, is_transient) in [
            (401, "", false),
            (400, r#"{"error":"invalid_client","error_description":"sesame is wrong"}"#, false),
            (400, r#"{"errorCode":"invalid_client","errorSummary":"sesame is wrong"}"#, false),
            (400, r#"{"error":"temporarily_unavailable"}"#, true),
            (403, "<html>sesame</html>", true),
            (404, r#"{"error":"Realm does not exist"}"#, true),
            (429, r#"{"error":"too_many_requests"}"#, true),
            (200, r#"{"id_token":"sesame"}"#, true),
            (200, r#"{"access_token":"sesame\u0000"}"#, true),
        ] {
            let failure = outcome(status, body).unwrap_err();
            assert_eq!(failure.is_transient(), is_transient, "{status} {body}");
            assert!(!failure.to_string().contains("sesame"), "{failure}");
        }
    }
}
