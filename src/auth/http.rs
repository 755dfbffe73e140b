//! Requests to the servers that issue tokens.

use std::time::Duration;

use serde_json::Value;
use ureq::config::ConfigBuilder;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body};

const MAX_BODY_BYTES: u64 = 1 << 20;
const MAX_REASON_CHARS: usize = 300;

/// A redirect is not followed, because it could lead a secret to another host. No connection is kept, because the next
/// request comes long after a server has closed it.
pub fn agent(timeout: Duration, authorities: RootCerts) -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .tls_config(TlsConfig::builder().provider(TlsProvider::NativeTls).root_certs(authorities).build())
        .timeout_global(Some(timeout))
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(0)
        .user_agent(concat!("optail/", env!("CARGO_PKG_VERSION")))
}

pub struct Answer {
    pub status: StatusCode,
    pub body: String,
    /// `Null` if the body is not JSON.
    pub json: Value,
}

impl Answer {
    pub fn read(response: Result<Response<Body>, ureq::Error>) -> Result<Self, ureq::Error> {
        let mut response = response?;
        let body =
            response.body_mut().with_config().limit(MAX_BODY_BYTES).lossy_utf8(true).read_to_string()?;
        Ok(Self { status: response.status(), json: serde_json::from_str(&body).unwrap_or_default(), body })
    }

    /// The status, with OAuth's two fields for an error. Nothing else of the body is shown, as it may hold a token. Some
    /// servers quote the request, so `secrets` are taken out.
    pub fn reason(&self, secrets: &[&str]) -> String {
        let fields = ["error", "error_description"].into_iter().filter_map(|name| self.json[name].as_str());
        let mut reason = fields.fold(format!("HTTP {}", self.status), |reason, it| format!("{reason}: {it}"));
        for secret in secrets {
            reason = reason.replace(secret, "(hidden)");
        }
        reason.replace(char::is_control, " ").chars().take(MAX_REASON_CHARS).collect()
    }
}
