//! Requests to the servers that issue tokens, and to a schema registry.

use std::time::Duration;

use openssl::x509::X509;
use serde_json::Value;
use ureq::config::ConfigBuilder;
use ureq::http::{Response, StatusCode, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig, TlsProvider};
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, Proxy};

const MAX_BODY_BYTES: u64 = 1 << 20;
const MAX_REASON_CHARS: usize = 1000;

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

/// `None` unless it is an HTTP address with no user name or password.
pub fn parse_url(text: &str) -> Option<Uri> {
    let is_usable = |url: &Uri| {
        matches!(url.scheme_str(), Some("https" | "http"))
            && url.authority().is_some_and(|authority| !authority.as_str().contains('@'))
    };
    text.trim().parse().ok().filter(is_usable)
}

/// Whether a secret that is sent there can be read on the network.
pub fn is_unencrypted(url: &Uri) -> bool {
    url.scheme_str() == Some("http") && !matches!(url.host(), Some("localhost" | "127.0.0.1" | "[::1]"))
}

/// `None` if the text holds no certificate.
pub fn authorities_in(pem: &str) -> Option<RootCerts> {
    let parsed = X509::stack_from_pem(pem.trim_start_matches('\u{feff}').as_bytes()).ok()?;
    let encoded = parsed.iter().filter_map(|certificate| certificate.to_der().ok());
    let certificates = Vec::from_iter(encoded.map(|der| Certificate::from_der(&der).to_owned()));
    (!certificates.is_empty()).then(|| RootCerts::new_with_certs(&certificates))
}

/// ureq itself would take the proxy for one scheme for the other too.
pub fn proxy_for(url: &Uri) -> Option<Proxy> {
    let own = format!("{}_proxy", url.scheme_str()?);
    let is_set =
        |name: &str| [name, &name.to_uppercase()].iter().any(|name| std::env::var_os(name).is_some());
    Proxy::try_from_env().filter(|proxy| (is_set(&own) || is_set("all_proxy")) && !proxy.is_no_proxy(url))
}

/// Why a request with this `timeout` has failed.
pub fn reason(error: &ureq::Error, timeout: Duration) -> String {
    match error {
        ureq::Error::Timeout(_) => format!("it did not answer within {} s", timeout.as_secs()),
        _ => error.to_string(),
    }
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

    /// The status, with the fields in which OAuth, Okta or a registry describes an error. Nothing else of the body is
    /// shown, as it may hold a token. Some servers quote the request, so `secrets` are taken out.
    pub fn reason(&self, secrets: &[&str]) -> String {
        let fields = ["error", "error_description", "errorCode", "errorSummary", "message"];
        let fields = fields.into_iter().filter_map(|name| self.json[name].as_str());
        let mut reason = fields.fold(format!("HTTP {}", self.status), |reason, it| format!("{reason}: {it}"));
        for secret in secrets {
            reason = reason.replace(secret, "(hidden)");
        }
        reason.replace(char::is_control, " ").chars().take(MAX_REASON_CHARS).collect()
    }
}
