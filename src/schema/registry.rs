//! A client of Confluent's schema registry API. The methods block.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use ureq::Agent;
use ureq::http::{Request, StatusCode, Uri};

use crate::auth::http::{self, Answer};
use crate::code::Code;
use crate::config::RegistrySettings;
use crate::failure::{Failure, Result};
use crate::format::avro::{SchemaId, has_same_layout};

const TIMEOUT: Duration = Duration::from_secs(10);
const CONTENT_TYPE: &str = "application/vnd.schemaregistry.v1+json";

const SUBJECT_NOT_FOUND: u64 = 40401;
/// Confluent's error for a write to a subject in the mode `READONLY`.
const OPERATION_NOT_PERMITTED: u64 = 42205;

pub struct Registry {
    settings: RegistrySettings,
    /// One for each URL.
    agents: Vec<Agent>,
    /// Counts the failures. Each makes the next URL the one to ask.
    failovers: AtomicUsize,
}

pub struct Registered {
    pub id: SchemaId,
    /// `Null` if it is not JSON, as one of Protobuf is not.
    pub schema: Value,
}

pub enum Registration {
    Done(SchemaId),
    /// The account may only look up. This is the registry's reason.
    Forbidden(String),
}

/// An answer that is no outage.
struct Reply<'a> {
    answer: Answer,
    url: &'a Uri,
    /// It has no secret in it.
    reason: String,
}

impl Registry {
    pub fn new(settings: RegistrySettings) -> Self {
        let agent = |url| {
            http::agent(TIMEOUT, settings.authorities.clone()).proxy(http::proxy_for(url)).build().new_agent()
        };
        Self { agents: settings.urls.iter().map(agent).collect(), failovers: AtomicUsize::new(0), settings }
    }

    /// Fails unless a registry answers at the URL, and knows the account.
    pub fn probe(&self) -> Result<()> {
        let reply = self.ask("subjects/optail-check-value/versions/latest", None)?;
        // An account may be confined to its own subjects.
        match reply.answer.json["error_code"] == SUBJECT_NOT_FOUND
            || reply.answer.status == StatusCode::FORBIDDEN
        {
            true => Ok(()),
            false => reply.id("read a subject").map(drop),
        }
    }

    /// `None` if the subject has no version.
    pub fn latest(&self, subject: &str) -> Result<Option<Registered>> {
        let reply = self.ask(&format!("subjects/{subject}/versions/latest"), None)?;
        let id = reply.id_if_found(&format!("read subject {subject}"))?;
        Ok(id.map(|id| Registered { id, schema: reply.schema() }))
    }

    /// `None` if no schema has this id.
    pub fn schema(&self, id: SchemaId) -> Result<Option<Value>> {
        let reply = self.ask(&format!("schemas/ids/{id}"), None)?;
        match reply.answer.status {
            _ if reply.is_absent() => Ok(None),
            StatusCode::OK => Ok(Some(reply.schema())),
            _ => Err(reply.unexpected(&format!("read schema {id}"))),
        }
    }

    /// The subject's latest version if that has the same layout, or else the version that is exactly this schema.
    pub fn find(&self, subject: &str, schema: &Value) -> Result<Option<SchemaId>> {
        if let Some(latest) = self.latest(subject)?.filter(|latest| has_same_layout(&latest.schema, schema)) {
            return Ok(Some(latest.id));
        }
        let reply = self.ask(&format!("subjects/{subject}"), Some(schema))?;
        // A proxy that allows only reading may refuse every POST.
        if reply.is_forbidden() {
            Ok(None)
        } else {
            reply.id_if_found(&format!("look up a schema of subject {subject}"))
        }
    }

    pub fn register(&self, subject: &str, schema: &Value) -> Result<Registration> {
        let reply = self.ask(&format!("subjects/{subject}/versions"), Some(schema))?;
        match reply.answer.status {
            _ if reply.is_forbidden() => Ok(Registration::Forbidden(reply.reason)),
            StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY | StatusCode::BAD_REQUEST => {
                Err(rejected(subject, &reply.reason))
            }
            _ => reply.id(&format!("register a schema of subject {subject}")).map(Registration::Done),
        }
    }

    /// Fails if the registry says that it would refuse the schema. It changes nothing.
    pub fn check_compatible(&self, subject: &str, schema: &Value) -> Result<()> {
        let reply = self.ask(&format!("compatibility/subjects/{subject}/versions/latest"), Some(schema))?;
        match reply.answer.json["is_compatible"] == false {
            true => Err(rejected(subject, "it is not compatible with the subject's latest version")),
            false => Ok(()),
        }
    }

    /// With a `schema`, the request is a POST. A subject needs no escapes in a path, as it is named after a topic.
    fn ask(&self, path: &str, schema: Option<&Value>) -> Result<Reply<'_>> {
        let server = self.failovers.load(Ordering::Relaxed) % self.agents.len();
        let (agent, url) = (&self.agents[server], &self.settings.urls[server]);
        let address = format!("{}/{path}", url.to_string().trim_end_matches('/'));
        let mut request =
            Request::builder().uri(address).header("Accept", format!("{CONTENT_TYPE}, application/json"));
        let mut secrets = Vec::new();
        if let Some((user, password)) = &self.settings.account {
            let password = password()?;
            let basic = BASE64_STANDARD.encode(format!("{user}:{password}"));
            request = request.header("Authorization", format!("Basic {basic}"));
            secrets.extend([basic, password].into_iter().filter(|secret| !secret.is_empty()));
        }
        let response = match schema.map(|schema| json!({ "schema": schema.to_string() }).to_string()) {
            Some(body) => {
                request.method("POST").header("Content-Type", CONTENT_TYPE).body(body).map(|it| agent.run(it))
            }
            None => request.body(()).map(|it| agent.run(it)),
        };
        let answer = Answer::read(response.unwrap_or_else(|error| Err(error.into())));
        let answer = answer.map_err(|error| self.unreachable(url, &http::reason(&error, TIMEOUT)))?;
        let reason = answer.reason(&Vec::from_iter(secrets.iter().map(String::as_str)));
        if answer.status.is_server_error() || matches!(answer.status.as_u16(), 408 | 429) {
            return Err(self.unreachable(url, &reason));
        }
        Ok(Reply { answer, url, reason })
    }

    fn unreachable(&self, url: &Uri, reason: &str) -> Failure {
        self.failovers.fetch_add(1, Ordering::Relaxed);
        Failure::transient(
            Code::RegistryUnreachable,
            format!("cannot use the schema registry at {url}: {reason}"),
            "check --schema-registry and that the registry runs; for a private CA, give --schema-registry-ca-file",
        )
    }
}

impl Reply<'_> {
    fn is_forbidden(&self) -> bool {
        matches!(self.answer.status.as_u16(), 401 | 403 | 405)
            || self.answer.json["error_code"] == OPERATION_NOT_PERMITTED
    }

    /// A 404 without a JSON object is not the registry's own, and says nothing about what the registry has.
    fn is_absent(&self) -> bool {
        self.answer.status == StatusCode::NOT_FOUND && self.answer.json.is_object()
    }

    fn id_if_found(&self, action: &str) -> Result<Option<SchemaId>> {
        (!self.is_absent()).then(|| self.id(action)).transpose()
    }

    fn id(&self, action: &str) -> Result<SchemaId> {
        let id = self.answer.json["id"].as_u64().filter(|_| self.answer.status.is_success());
        id.and_then(|id| id.try_into().ok()).ok_or_else(|| self.unexpected(action))
    }

    fn schema(&self) -> Value {
        serde_json::from_str(self.answer.json["schema"].as_str().unwrap_or_default()).unwrap_or_default()
    }

    fn unexpected(&self, action: &str) -> Failure {
        let Self { url, reason, .. } = self;
        match self.answer.status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Failure::fatal(
                Code::RegistryAuthFailed,
                format!("the schema registry at {url} does not let this account {action}: {reason}"),
                "check --schema-registry-username and its password, and that it may read the stream's subjects",
            ),
            // A gateway before a registry that is down may answer with any status.
            _ => Failure::transient(
                Code::RegistryRequestFailed,
                format!("cannot {action} at {url}, whose answer is not that of a schema registry: {reason}"),
                "give --schema-registry the root of Confluent's API; Apicurio has that under /apis/ccompat/v7, or v6",
            ),
        }
    }
}

fn rejected(subject: &str, reason: &str) -> Failure {
    Failure::fatal(
        Code::SchemaRejected,
        format!("the schema registry refuses the schema of subject {subject}: {reason}"),
        "give the collection another topic; or if the subject's schemas are no longer needed, delete it or relax its \
         compatibility. Nothing is lost. `optail schema NS --avro` prints the schema",
    )
}
