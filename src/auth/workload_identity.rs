//! The token for MONGODB-OIDC, from a file or from the metadata server of Azure or Google Cloud.
//!
//! MongoDB's driver has providers for these too. But they report a metadata server that is down as rejected credentials,
//! which would end the stream; they take an error page for a token; and they keep a file's line end in the token.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use tokio::time::Instant;
use ureq::tls::RootCerts;

use super::http::{self, Answer};
use super::jwt;
use super::token::{ReadSecret, is_token};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::runtime::unix_millis;

/// Shorter than the deadline of a call to MongoDB, so that the failure names the metadata server.
const TIMEOUT: Duration = Duration::from_secs(4);

/// Each member has a client of its own, and Azure answers only five requests a second.
const REUSE: Duration = Duration::from_secs(1);

pub enum WorkloadIdentity {
    File { origin: String, read: ReadSecret },
    Metadata(MetadataServer),
}

pub struct MetadataServer {
    cloud: &'static str,
    url: String,
    query: Vec<(&'static str, String)>,
    header: (&'static str, &'static str),
    /// When the latest request ended, and its outcome.
    latest: Mutex<Option<(Instant, Result<String>)>>,
}

impl WorkloadIdentity {
    /// `client_id` chooses among several managed identities. The variable is the one that Azure's SDKs read.
    pub fn azure(resource: &str, client_id: Option<&str>) -> Self {
        let server = variable("AZURE_POD_IDENTITY_AUTHORITY_HOST", "http://169.254.169.254");
        let query = [("api-version", "2018-02-01"), ("resource", resource)].into_iter();
        let query = query.chain(client_id.map(|id| ("client_id", id)));
        Self::Metadata(MetadataServer {
            cloud: "Azure",
            url: format!("{}/metadata/identity/oauth2/token", server.trim_end_matches('/')),
            query: query.map(|(name, value)| (name, value.to_owned())).collect(),
            header: ("Metadata", "true"),
            latest: Mutex::default(),
        })
    }

    /// The variable is the one that Google's SDKs read.
    pub fn gcp(audience: &str) -> Self {
        let server = variable("GCE_METADATA_HOST", "metadata.google.internal");
        Self::Metadata(MetadataServer {
            cloud: "Google Cloud",
            url: format!("http://{server}/computeMetadata/v1/instance/service-accounts/default/identity"),
            query: vec![("audience", audience.to_owned())],
            header: ("Metadata-Flavor", "Google"),
            latest: Mutex::default(),
        })
    }

    /// Blocks. Every failure is transient: whatever provides the token may be restarting.
    pub fn token(&self) -> Result<String> {
        match self {
            Self::File { origin, read } => token_in_file(origin, read()?.trim()),
            Self::Metadata(server) => server.token(),
        }
    }

    /// Keeps a token that MongoDB has rejected from being given again. A request that is under way brings a new one.
    pub fn forget(&self) {
        if let Self::Metadata(server) = self
            && let Ok(mut latest) = server.latest.try_lock()
        {
            latest.take_if(|(_, outcome)| outcome.is_ok());
        }
    }
}

/// MongoDB would reject an expired token, which would end the stream although the file is only late.
fn token_in_file(origin: &str, text: &str) -> Result<String> {
    let now = unix_millis();
    let problem = if !is_token(text) {
        "it holds something other than one token".to_owned()
    } else if let Some(expiry) = jwt::expiry(text).filter(|&expiry| expiry <= now) {
        format!("its token expired {} s ago", (now - expiry) / 1000)
    } else {
        return Ok(text.to_owned());
    };
    Err(Failure::transient(
        Code::TokenUnavailable,
        format!("cannot get a token for MongoDB from {origin}: {problem}"),
        "have the file hold the bare access token, and replace it before it expires; check this host's clock",
    ))
}

impl MetadataServer {
    fn token(&self) -> Result<String> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        match &*latest {
            Some((at, outcome)) if at.elapsed() < REUSE => outcome.clone(),
            _ => {
                let outcome = self.ask().map_err(|reason| self.unavailable(&reason));
                *latest = Some((Instant::now(), outcome.clone()));
                outcome
            }
        }
    }

    fn ask(&self) -> Result<String, String> {
        // The server is local to this host, so a proxy could not reach it.
        let agent = http::agent(TIMEOUT, RootCerts::PlatformVerifier).proxy(None).build().new_agent();
        let request =
            agent.get(&self.url).query_pairs(self.query.clone()).header(self.header.0, self.header.1);
        let answer = Answer::read(request.call()).map_err(|error| http::reason(&error, TIMEOUT))?;
        // Azure answers with JSON, and Google with the bare token.
        match answer.json["access_token"].as_str().unwrap_or(answer.body.trim()) {
            token if answer.status.is_success() && is_token(token) => Ok(token.to_owned()),
            _ => Err(format!("its answer has no token ({})", answer.reason(&[]))),
        }
    }

    fn unavailable(&self, reason: &str) -> Failure {
        let cloud = self.cloud;
        Failure::transient(
            Code::TokenUnavailable,
            format!("cannot get a token for MongoDB from the metadata server of {cloud}: {reason}"),
            format!(
                "check that this host is in {cloud} and has an identity attached, and TOKEN_RESOURCE in --uri"
            ),
        )
    }
}

fn variable(name: &str, default: &str) -> String {
    std::env::var(name).ok().filter(|value| !value.is_empty()).unwrap_or_else(|| default.to_owned())
}
