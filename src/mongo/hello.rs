//! Asks a server about itself and its replica set, with `hello`, `replSetGetConfig` and `buildInfo`.

use std::collections::HashMap;

use bson::oid::ObjectId;
use bson::{Document, doc};
use mongodb::Client;
use mongodb::error::ErrorKind;
use serde::Deserialize;
use tokio::time::Instant;
use tracing::warn;

use super::error::UNAUTHORIZED;
use super::heartbeat::Heartbeat;
use super::server::Server;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::order::Role;
use crate::state::SetIdentity;

const OLDEST_TESTED: [i32; 2] = [5, 0];
const NEWEST_TESTED: [i32; 2] = [8, 3];

/// With these codes a server, or a managed service's proxy, says that the account may not read the replica set's
/// configuration.
const CONFIG_DENIED: [i32; 5] = [UNAUTHORIZED, 59, 115, 303, 8000];

#[derive(Debug, Clone)]
pub struct HelloResponse {
    pub identity: SetIdentity,
    /// The member's name in the replica set, which need not be the address that reached it.
    pub name: String,
    pub role: Role,
    pub is_arbiter: bool,
    pub knows_a_primary: bool,
    pub heartbeat: Heartbeat,
    pub config_version: i64,
    /// The members that hold data. Hidden ones are among them only if the configuration could be read.
    pub data_members: Vec<String>,
}

/// The reply to `hello`, from a member or a `mongos`.
#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Hello {
    msg: Option<String>,
    /// Set by a mongod that runs with `--replSet` but is in no set.
    isreplicaset: bool,
    set_name: Option<String>,
    set_version: i64,
    me: Option<String>,
    primary: Option<String>,
    hosts: Vec<String>,
    passives: Vec<String>,
    is_writable_primary: bool,
    secondary: bool,
    arbiter_only: bool,
    secondary_delay_secs: i64,
    last_write: Option<LastWrite>,
    topology_version: Option<TopologyVersion>,
    operation_time: Option<bson::Timestamp>,
    pub local_time: Option<bson::DateTime>,
    pub max_wire_version: Option<i32>,
}

impl Hello {
    pub fn is_of_mongos(&self) -> bool {
        self.msg.as_deref() == Some("isdbgrid")
    }

    pub fn knows_a_primary(&self) -> bool {
        self.primary.is_some()
    }

    pub fn role(&self) -> Role {
        match self {
            Self { is_writable_primary: true, .. } => Role::Primary,
            Self { secondary: true, secondary_delay_secs: 0, .. } => Role::Secondary,
            Self { secondary: true, .. } => Role::Delayed,
            _ => Role::Unavailable,
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TopologyVersion {
    process_id: ObjectId,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LastWrite {
    op_time: OpTime,
    majority_op_time: Option<OpTime>,
}

#[derive(Deserialize)]
struct OpTime {
    ts: bson::Timestamp,
    #[serde(rename = "t")]
    term: i64,
}

#[derive(Deserialize)]
struct ConfigReply {
    config: Config,
}

#[derive(Deserialize)]
struct Config {
    members: Vec<ConfigMember>,
    settings: ConfigSettings,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigMember {
    host: String,
    #[serde(default)]
    arbiter_only: bool,
    /// The member's other addresses, by the name of their split horizon.
    #[serde(default)]
    horizons: HashMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ConfigSettings {
    replica_set_id: Option<ObjectId>,
}

impl Config {
    /// With split horizons, each member has an address in each of several networks. `hello` answers with the addresses
    /// of the network that the connection came through. So `me`, the member's own address in that reply, identifies the
    /// network.
    fn data_members(&self, me: &str) -> Vec<String> {
        let mut addresses = self.members.iter().flat_map(|member| &member.horizons);
        let horizon = addresses.find(|(_, address)| address.eq_ignore_ascii_case(me)).map(|(name, _)| name);
        let address = |member: &ConfigMember| {
            horizon.and_then(|name| member.horizons.get(name)).unwrap_or(&member.host).clone()
        };
        self.members.iter().filter(|member| !member.arbiter_only).map(address).collect()
    }
}

impl Server {
    /// The configuration is read again only if it has changed since `previous`, or the member has restarted.
    pub async fn describe(&self, previous: Option<&HelloResponse>) -> Result<HelloResponse> {
        let (hello, heartbeat) = self.hello().await?;
        let Some(set_name) = hello.set_name.clone() else { return Err(self.not_a_member(&hello)) };
        let (id, data_members) = match previous {
            Some(known)
                if known.config_version == hello.set_version
                    && known.heartbeat.process == heartbeat.process =>
            {
                (known.identity.id.clone(), known.data_members.clone())
            }
            _ => match self.config().await? {
                Some(config) => (
                    config.settings.replica_set_id.map(ObjectId::to_hex),
                    config.data_members(hello.me.as_deref().unwrap_or_default()),
                ),
                None => (None, [hello.hosts.as_slice(), &hello.passives].concat()),
            },
        };
        Ok(HelloResponse {
            identity: SetIdentity { name: set_name, id },
            role: hello.role(),
            is_arbiter: hello.arbiter_only,
            knows_a_primary: hello.knows_a_primary(),
            heartbeat,
            config_version: hello.set_version,
            name: hello.me.unwrap_or_else(|| self.address().to_owned()),
            data_members,
        })
    }

    pub async fn heartbeat(&self) -> Result<Heartbeat> {
        Ok(self.hello().await?.1)
    }

    pub(super) async fn hello(&self) -> Result<(Hello, Heartbeat)> {
        let asked_at = Instant::now();
        let hello: Hello = self.parse(self.admin_command(doc! { "hello": 1 }).await?)?;
        let written = hello.last_write.as_ref().map(|write| &write.op_time);
        let committed = hello.last_write.as_ref().and_then(|write| write.majority_op_time.as_ref());
        let term = |op_time: Option<&OpTime>| op_time.map_or(0, |op_time| op_time.term);
        let time = |op_time: Option<&OpTime>| op_time.map_or(Timestamp::ZERO, |op_time| op_time.ts.into());
        let heartbeat = Heartbeat {
            process: hello.topology_version.as_ref().map(|version| version.process_id),
            // A mongos has no oplog, but its operation time is later than every write that it has returned.
            last_write: hello.operation_time.filter(|_| self.is_router()).map_or(time(written), Into::into),
            last_committed: time(committed),
            last_write_term: term(written),
            last_committed_term: term(committed),
            asked_at,
            round_trip: asked_at.elapsed(),
        };
        Ok((hello, heartbeat))
    }

    pub async fn version(&self) -> Result<String> {
        let reply = self.admin_command(doc! { "buildInfo": 1 }).await?;
        Ok(reply.get_str("version").map_err(|error| self.unexpected_reply(error))?.to_owned())
    }

    pub async fn warn_if_untested(&self) {
        if let Some(warning) = self.version().await.ok().and_then(|version| untested(&version)) {
            warn!(
                code = %Code::MongodbVersionUntested,
                member = self.address(),
                "MongoDB at {} {warning}",
                self.address()
            );
        }
    }

    async fn config(&self) -> Result<Option<Config>> {
        let reply = self.call(self.timeout(), |client| async move {
            match client.database("admin").run_command(doc! { "replSetGetConfig": 1 }).await {
                Err(error) if matches!(&*error.kind, ErrorKind::Command(c) if CONFIG_DENIED.contains(&c.code)) => Ok(None),
                outcome => outcome.map(Some),
            }
        });
        reply.await?.map(|reply| Ok(self.parse::<ConfigReply>(reply)?.config)).transpose()
    }

    async fn admin_command(&self, command: Document) -> Result<Document> {
        let asked_at = Instant::now();
        let run = |client: Client| async move { client.database("admin").run_command(command).await };
        self.call(self.timeout(), run).await.inspect(|_| self.note_answer(asked_at))
    }

    fn parse<T: serde::de::DeserializeOwned>(&self, reply: Document) -> Result<T> {
        bson::deserialize_from_document(reply).map_err(|error| self.unexpected_reply(error))
    }

    fn not_a_member(&self, hello: &Hello) -> Failure {
        let address = self.address();
        if hello.is_of_mongos() {
            Failure::fatal(
                Code::NotAReplicaSet,
                format!("{address} is a mongos, where a member of a replica set was expected"),
                "name only members of one replica set in --uri, or only mongos",
            )
        } else if hello.isreplicaset {
            Failure::transient(
                Code::MemberNotReady,
                format!("MongoDB at {address} is not yet, or no longer, a member of a replica set"),
                "run rs.initiate() on it, or point --uri at a current member",
            )
        } else {
            Failure::fatal(
                Code::NotAReplicaSet,
                format!("MongoDB at {address} is a standalone server, which has no oplog"),
                "restart it with `--replSet rs0` and run rs.initiate() once; a replica set of one member is enough",
            )
        }
    }
}

/// A warning if optail is not tested with this version. The oplog's format is internal to MongoDB, and may change in
/// any release.
pub fn untested(version: &str) -> Option<String> {
    let mut numbers = version.split('.').map(|number| number.parse().ok());
    let release = [numbers.next()??, numbers.next()??];
    let (relation, [major, minor]) = match release {
        _ if release > NEWEST_TESTED => ("newer than the newest", NEWEST_TESTED),
        _ if release < OLDEST_TESTED => ("older than the oldest", OLDEST_TESTED),
        _ => return None,
    };
    Some(format!(
        "is version {version:?}, {relation} that optail is tested with ({major}.{minor}); \
         an oplog entry that is not understood stops the stream, unless it can go on through the change stream"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_named_as_in_the_horizon_that_the_connection_came_through() {
        let member =
            |name| doc! { "host": format!("{name}:1"), "horizons": { "out": format!("{name}.out:2") } };
        let config = doc! { "members": [member("a"), member("b")], "settings": {} };
        let config: Config = bson::deserialize_from_document(config).unwrap();
        assert_eq!(config.data_members("b.out:2"), ["a.out:2", "b.out:2"]);
        assert_eq!(config.data_members("b:1"), ["a:1", "b:1"]);
    }

    #[test]
    fn only_versions_outside_the_tested_range_get_a_warning() {
        assert_eq!((untested("5.0.3"), untested("8.3.99")), (None, None));
        assert!(untested("8.10.0").unwrap().contains("newer than the newest"));
        assert!(untested("9.0.0-rc1").unwrap().contains("newer than the newest"));
        assert!(untested("4.4.29").unwrap().contains("older than the oldest"));
    }
}
