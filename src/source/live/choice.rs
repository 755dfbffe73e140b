//! Chooses the source that a command starts with, and says why.

use std::fmt;

use crate::code::Code;
use crate::config::{PoolMode, Settings, SourceChoice};
use crate::failure::{Failure, Result, Severity};
use crate::mongo::Deployment;
use crate::source::change_stream::ChangeStreams;
use crate::source::oplog::try_oplogs;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    Oplog,
    ChangeStream,
}

/// Why a source is read. Its name is a metric's label, and so never changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    /// A setting leaves no choice.
    Setting,
    /// Nothing speaks against the oplog.
    Preferred,
    Unauthorized,
    Unreachable,
    Unsupported,
    UnknownEntry,
}

#[derive(Debug, Clone)]
pub struct Choice {
    pub kind: SourceKind,
    pub reason: Reason,
    pub why: String,
    /// What it would take to read the other source.
    pub other_needs: String,
}

impl SourceKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Oplog => "oplog",
            Self::ChangeStream => "change-stream",
        }
    }
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Setting => "setting",
            Self::Preferred => "preferred",
            Self::Unauthorized => "unauthorized",
            Self::Unreachable => "unreachable",
            Self::Unsupported => "unsupported",
            Self::UnknownEntry => "unknown-entry",
        }
    }
}

impl Choice {
    fn oplog(reason: Reason, why: &str) -> Self {
        let other_needs = "the role `read` on the watched databases, and --source change-stream".to_owned();
        Self { kind: SourceKind::Oplog, reason, why: why.to_owned(), other_needs }
    }

    /// The change stream, because of what the oplog has failed with.
    pub(super) fn in_place_of_oplog(reason: Reason, Failure { cause, fix, .. }: &Failure) -> Self {
        Self {
            kind: SourceKind::ChangeStream,
            reason,
            why: cause.trim_end_matches('.').to_owned(),
            other_needs: fix.clone(),
        }
    }

    /// Adds to a refusal of the change stream why the oplog is not read either.
    pub fn explain(&self, failure: Failure) -> Failure {
        if failure.is_transient() || self.reason == Reason::Setting {
            return failure;
        }
        Failure {
            cause: format!("{}; and the oplog cannot be read in its place: {}", failure.cause, self.why),
            fix: format!("{}. For the oplog: {}", failure.fix, self.other_needs),
            ..failure
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { why, other_needs, .. } = self;
        match self.kind {
            SourceKind::Oplog => {
                write!(f, "the source is the oplog, as {why}. For the change stream: {other_needs}")
            }
            SourceKind::ChangeStream => {
                write!(f, "the source is the change stream, as {why}. For the oplog: {other_needs}")
            }
        }
    }
}

/// Connects to the deployment as the source needs. Only a definite answer rules the oplog out, with one exception: a
/// cluster whose `mongos` answers and whose shards do not. That is an outage if the stream `has_read_shards` until now,
/// and otherwise most likely a firewall.
pub async fn reach(
    settings: &Settings,
    has_read_shards: impl AsyncFn() -> Result<bool>,
) -> Result<(Deployment, Choice)> {
    let connection = &settings.connection;
    if let Some(choice) = by_setting(settings) {
        return Ok(match choice.kind {
            SourceKind::Oplog => (Deployment::discover(connection).await?, choice),
            SourceKind::ChangeStream => (Deployment::at_uri_hosts(connection).await?, choice),
        });
    }
    let preferred = Choice::oplog(Reason::Preferred, "it is the faster one, and nothing rules it out");
    let (discovered, failure) = match Deployment::discover_unless_refused(connection).await? {
        Ok(deployment) => match try_oplogs(&deployment, settings).await {
            Ok(()) => return Ok((deployment, preferred)),
            Err(failure) => (Some(deployment), failure),
        },
        Err(failure) => (None, failure),
    };
    let is_cluster = discovered.as_ref().is_none_or(Deployment::is_cluster);
    let reason = match refusal(settings, &failure) {
        None if is_cluster && failure.code == Code::MongodbUnreachable && !has_read_shards().await? => {
            Some(Reason::Unreachable)
        }
        None if is_cluster && discovered.is_none() && failure.code == Code::MongodbUnsupported => {
            Some(Reason::Unsupported)
        }
        reason => reason,
    };
    if let Some(reason) = reason {
        let at_uri_hosts = Deployment::at_uri_hosts(connection).await?;
        // If `mongos` cannot reach the shard either, it is down, and no firewall is to blame.
        let is_outage = reason == Reason::Unreachable
            && ChangeStreams::connect(&at_uri_hosts, settings).await.is_err_and(|it| it.is_transient());
        if !is_outage {
            let mut choice = Choice::in_place_of_oplog(reason, &failure);
            if reason == Reason::Unauthorized && discovered.is_none() {
                choice.other_needs += ", and `find` on local.oplog.rs there and in a user on each shard";
            }
            return Ok((at_uri_hosts, choice));
        }
    }
    // The stream meets the same failure, and knows best whether to wait.
    discovered.map(|deployment| (deployment, preferred)).ok_or(failure)
}

/// For a command that only asks, and can do so through either source.
pub async fn reach_any(settings: &Settings) -> Result<Deployment> {
    Ok(reach(settings, async || Ok(false)).await?.0)
}

fn by_setting(settings: &Settings) -> Option<Choice> {
    Some(match settings.source {
        SourceChoice::Oplog => Choice::oplog(Reason::Setting, "--source says so"),
        SourceChoice::Auto if settings.pool_mode() == PoolMode::Shards => {
            Choice::oplog(Reason::Setting, "--pool shards can read no other")
        }
        SourceChoice::Auto => return None,
        SourceChoice::ChangeStream => Choice {
            kind: SourceKind::ChangeStream,
            reason: Reason::Setting,
            why: "--source says so".to_owned(),
            other_needs: "a connection to every member, `find` on local.oplog.rs there, and --source auto"
                .to_owned(),
        },
    })
}

/// Whether the failure is a server's refusal to have its oplog read. An account that was made for the shards and does
/// not work is a mistake, which a slower source would only hide.
pub(super) fn refusal(settings: &Settings, failure: &Failure) -> Option<Reason> {
    match failure.severity {
        Severity::Denied if settings.connection.for_shards.is_none() => Some(Reason::Unauthorized),
        Severity::Fatal if failure.code == Code::MongodbCommandFailed => Some(Reason::Unsupported),
        _ => None,
    }
}
