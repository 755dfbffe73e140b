//! What the URI leads to, and the way from there to each replica set.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use mongodb::error::ErrorKind;
use mongodb::options::{ClientOptions, ServerAddress};

use super::client::ClientSettings;
use super::cluster::Router;
use super::restore::has_replaced;
use super::{Roster, Shard, Topology};
use crate::checkpoint::{Checkpoint, SetIdentity, ShardAddress, Standing};
use crate::code::Code;
use crate::config::{Login, OnHistoryLost};
use crate::failure::{Failure, Result, Severity};
use crate::retry::Retries;

/// How long a shard that has been removed gets to answer, before its unread changes count as lost.
const REMOVED_SHARD_PATIENCE: Duration = Duration::from_secs(10);

pub struct Deployment {
    /// The replica set, or a cluster's config server.
    anchor: Shard,
    router: Option<Router>,
    shard_settings: ClientSettings,
}

impl Deployment {
    pub async fn discover(login: &Login) -> Result<Self> {
        let options = ClientOptions::parse(login.uri.clone()).await.map_err(|error| match &*error.kind {
            kind @ ErrorKind::InvalidArgument { .. } => {
                Failure::usage(Code::UriInvalid, format!("--uri is not valid: {kind}"), "correct its options")
            }
            kind => Failure::transient(
                Code::MongodbDnsFailed,
                format!("cannot resolve --uri: {kind}"),
                "check the name and its DNS SRV record",
            ),
        })?;
        let mut settings = ClientSettings { options, login: login.clone() };
        let (anchor, router) = match Roster::discover(settings.clone()).await {
            Ok(roster) => (Shard::new(None, roster), None),
            // Something answered, but as no member.
            Err(failure) if failure.severity == Severity::Fatal => {
                let router = Router::find(&settings).await?.ok_or(failure)?;
                (connect(&settings, router.config_server().await?).await?, Some(router))
            }
            Err(failure) => return Err(failure),
        };
        if let Some(login) = &login.for_shards {
            settings.options.credential.clone_from(&login.uri.credential);
            settings.login.clone_from(login);
        }
        Ok(Self { anchor, router, shard_settings: settings })
    }

    pub fn router(&self) -> Option<&Router> {
        self.router.as_ref()
    }

    pub fn is_cluster(&self) -> bool {
        self.router.is_some()
    }

    pub fn anchor(&self) -> &Shard {
        &self.anchor
    }

    pub fn identity(&self) -> SetIdentity {
        self.anchor.roster.latest_identity()
    }

    /// Fails if the checkpoint is another deployment's.
    pub fn vet(&self, checkpoint: &Checkpoint) -> Result<()> {
        checkpoint.check_belongs_to(&self.identity(), self.is_cluster(), self.anchor.roster.last_write())
    }

    /// Like [`vet`](Self::vet), but a deployment that was restored passes if `policy` allows a gap. The failure that
    /// the policy is to overrule is then returned. A divided stream has other checkpoints, which would stay behind.
    pub fn vet_for_run(&self, checkpoint: &Checkpoint, policy: OnHistoryLost) -> Result<Option<Failure>> {
        let Err(mut mismatch) = self.vet(checkpoint) else { return Ok(None) };
        let is_restored = |stored: &Standing| {
            stored.is_anchor()
                && stored.shard.is_some() == self.is_cluster()
                && has_replaced(&self.identity(), &stored.set, stored.position.ts().seconds)
        };
        if checkpoint.unit.is_some() || !checkpoint.standings().iter().any(is_restored) {
            return Err(mismatch);
        }
        if policy != OnHistoryLost::Stop {
            return Ok(Some(mismatch));
        }
        mismatch
            .fix
            .insert_str(0, "if the set was restored, run with --on-history-lost snapshot. Otherwise ");
        Err(mismatch)
    }

    /// The shards besides the config server. A replica set has none.
    pub async fn listed_shards(&self) -> Result<Vec<ShardAddress>> {
        let Some(router) = &self.router else { return Ok(Vec::new()) };
        router.shards(None).await
    }

    /// As it is now.
    pub async fn topology(&self) -> Result<Topology> {
        let shards = try_join_all(self.listed_shards().await?.into_iter().map(|address| self.shard(address)));
        self.with_shards(shards.await?)
    }

    /// As a checkpoint has it, however long that takes. Also returns the shards that have vanished since.
    pub async fn topology_of(&self, standings: &[Standing]) -> Result<(Topology, Vec<Standing>)> {
        let others = || standings.iter().filter(|standing| !standing.is_anchor());
        let listed = self.listed_shards().await?;
        let reached = try_join_all(others().map(|standing| self.reach(standing, listed.clone()))).await?;
        let vanished = others().zip(&reached).filter(|(_, shard)| shard.is_none());
        let vanished = vanished.map(|(standing, _)| standing.clone()).collect();
        Ok((self.with_shards(reached.into_iter().flatten().collect())?, vanished))
    }

    async fn reach(&self, standing: &Standing, mut listed: Vec<ShardAddress>) -> Result<Option<Shard>> {
        let Some(stored) = &standing.shard else { return Ok(None) };
        let (began, mut retries) = (Instant::now(), Retries::default());
        loop {
            let current =
                listed.into_iter().find(|it| it.name == stored.name && it.set_name() == stored.set_name());
            let is_removed = current.is_none();
            match self.shard(current.unwrap_or_else(|| stored.clone())).await {
                Ok(shard) => {
                    return Ok(
                        Some(shard).filter(|it| !is_removed || it.roster.identity.is_same_as(&standing.set))
                    );
                }
                Err(failure) if failure.severity == Severity::Denied => return Err(failure),
                Err(_) if is_removed && began.elapsed() >= REMOVED_SHARD_PATIENCE => return Ok(None),
                Err(failure) if is_removed || failure.is_transient() => retries.pause_after(&failure).await,
                Err(failure) => return Err(failure),
            }
            listed = self.listed_shards().await?;
        }
    }

    pub async fn shard(&self, address: ShardAddress) -> Result<Shard> {
        connect(&self.shard_settings, address).await
    }

    pub fn with_shards(&self, mut shards: Vec<Shard>) -> Result<Topology> {
        let mut anchor = self.anchor.clone();
        anchor.roster.identity = self.identity();
        shards.push(anchor);
        Topology::new(shards, self.router.clone())
    }
}

/// It inherits TLS, credentials and compression from `settings`.
async fn connect(settings: &ClientSettings, address: ShardAddress) -> Result<Shard> {
    let mut settings = settings.clone();
    let options = &mut settings.options;
    let hosts = address.hosts.rsplit('/').next().unwrap_or_default().split(',');
    options.hosts = hosts.filter_map(|host| ServerAddress::parse(host).ok()).collect();
    (options.direct_connection, options.load_balanced, options.repl_set_name) = (None, None, None);
    match Roster::discover(settings).await {
        Ok(roster) => Ok(Shard::new(Some(address), roster)),
        Err(failure) => Err(super::error::of_shard(&address, failure)),
    }
}
