//! Implements [`Member`] and [`Router`] with the MongoDB driver, and discovers what kind of deployment a URI names.

use std::time::Duration;

use mongodb::error::ErrorKind;
use mongodb::options::{ClientOptions, ServerAddress};

use super::client::ClientSettings;
use super::clock::Clock;
use super::deployment::Deployment;
use super::error::of_shard;
use super::find::find_after;
use super::heartbeat::Heartbeat;
use super::member::{Found, Member, Query, Router};
use super::mongos::Mongos;
use super::monitor::{Reach, monitor_replica_set};
use super::replica_set::{ReplicaSet, no_readable_member};
use super::server::Server;
use super::topology::Shard;
use crate::code::Code;
use crate::config::ConnectionSettings;
use crate::event::Timestamp;
use crate::failure::{Failure, Result, Severity};
use crate::raw::DocumentBuf;
use crate::runtime::RoundTrip;
use crate::state::ShardAddress;

impl Member for Server {
    type Router = Mongos;

    fn address(&self) -> &str {
        Server::address(self)
    }

    async fn heartbeat(&self) -> Result<Heartbeat> {
        Server::heartbeat(self).await
    }

    async fn find(&self, query: Query<'_>) -> Result<Found> {
        find_after(self, query).await
    }

    fn timeout(&self) -> Duration {
        Server::timeout(self)
    }

    fn round_trip(&self) -> RoundTrip {
        Server::round_trip(self)
    }
}

impl Router<Server> for Mongos {
    async fn shards(&self, after: Option<Timestamp>) -> Result<Vec<ShardAddress>> {
        Mongos::shards(self, after).await
    }

    async fn connect(&self, shard: &ShardAddress) -> Result<ReplicaSet> {
        connect(&self.shard_settings, shard).await
    }

    async fn find(&self, query: Query<'_>) -> Result<Found> {
        find_after(self.server().await?, query).await
    }

    async fn sharded_beyond_id(&self) -> Result<Vec<String>> {
        Mongos::sharded_beyond_id(self).await
    }

    async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>> {
        Mongos::collection_name(self, uuid, time).await
    }

    fn round_trip(&self) -> RoundTrip {
        self.unsynchronised().round_trip()
    }

    fn known_cluster_time(&self) -> Timestamp {
        self.unsynchronised().clock().time()
    }

    async fn fresh_cluster_time(&self) -> Result<Timestamp> {
        Mongos::fresh_cluster_time(self).await
    }

    fn logs_moves_as_drops(&self) -> bool {
        self.logs_moves_as_drops
    }
}

impl Deployment {
    /// Connects to every member of a replica set, or to a cluster's `mongos` and config server.
    pub async fn discover(connection: &ConnectionSettings) -> Result<Self> {
        Self::discover_unless_refused(connection).await?
    }

    /// The inner error is for a cluster whose `mongos` has answered, but whose config server cannot be had.
    pub async fn discover_unless_refused(connection: &ConnectionSettings) -> Result<Result<Self>> {
        let settings = client_settings(connection).await?;
        let mongos = match replica_set_or_mongos(&settings, Reach::AllMembers).await? {
            Ok(replica_set) => return Ok(Ok(Self::new(Shard::new(None, replica_set), None))),
            Err(mongos) => mongos,
        };
        let behind_mongos = async {
            let address = mongos.config_server().await?;
            let config_server = connect(&settings, &address).await.map_err(|it| of_shard(&address, it))?;
            Ok(Self::new(Shard::new(Some(address), config_server), Some(mongos)))
        };
        Ok(behind_mongos.await)
    }

    /// Connects to the hosts in the URI, and to no others. It takes no privilege.
    pub async fn at_uri_hosts(connection: &ConnectionSettings) -> Result<Self> {
        Ok(match replica_set_or_mongos(&client_settings(connection).await?, Reach::Seeds).await? {
            Ok(replica_set) => Self::without_oplog(Some(Shard::new(None, replica_set)), None),
            Err(mongos) => Self::without_oplog(None, Some(mongos)),
        })
    }

    /// Where collections are listed and documents are read: the `mongos`, or else the primary if there is one.
    pub async fn default_server(&self) -> Result<Server> {
        match self.router() {
            Some(mongos) => Ok(mongos.unsynchronised().clone()),
            None => {
                self.identity_shard().ok_or_else(no_readable_member)?.replica_set.primary_preferred().await
            }
        }
    }
}

async fn client_settings(connection: &ConnectionSettings) -> Result<ClientSettings> {
    let options = ClientOptions::parse(connection.uri.clone()).await.map_err(|error| match &*error.kind {
        kind @ ErrorKind::InvalidArgument { .. } => {
            Failure::usage(Code::UriInvalid, format!("--uri is not valid: {kind}"), "correct its options")
        }
        kind => Failure::transient(
            Code::MongodbDnsFailed,
            format!("cannot resolve --uri: {kind}"),
            "check the name and its DNS SRV record",
        ),
    })?;
    Ok(ClientSettings { options, connection: connection.clone(), clock: Clock::default() })
}

async fn replica_set_or_mongos(
    settings: &ClientSettings,
    reach: Reach,
) -> Result<Result<ReplicaSet, Mongos>> {
    match monitor_replica_set(settings.clone(), reach).await {
        // A server answered, but it is not a member of a replica set. It may be a `mongos`.
        Err(failure) if failure.severity == Severity::Fatal => {
            let mut shard_settings = settings.clone();
            if let Some(connection) = &settings.connection.for_shards {
                shard_settings.options.credential.clone_from(&connection.uri.credential);
                shard_settings.connection.clone_from(connection);
            }
            Mongos::discover(settings, shard_settings).await?.map(Err).ok_or(failure)
        }
        monitored => monitored.map(Ok),
    }
}

/// The connections to the shard inherit TLS, credentials and compression from `settings`.
async fn connect(settings: &ClientSettings, shard: &ShardAddress) -> Result<ReplicaSet> {
    let mut settings = settings.clone();
    let options = &mut settings.options;
    let hosts = shard.hosts.rsplit('/').next().unwrap_or_default().split(',');
    options.hosts = hosts.filter_map(|host| ServerAddress::parse(host).ok()).collect();
    (options.direct_connection, options.load_balanced, options.repl_set_name) = (None, None, None);
    monitor_replica_set(settings, Reach::AllMembers).await
}
