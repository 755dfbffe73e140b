//! A replica set of [`Mongod`]s.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

use anyhow::Result;
use bson::{Document, Timestamp, doc};

use super::{MongoClient, Mongod, default_mongodb, start_each};
use crate::{wait_for, wait_until};

pub struct ReplicaSetPlan {
    pub name: String,
    pub version: &'static str,
    /// Each member's entry in the replica set's config, less `_id` and `host`.
    pub members: Vec<Document>,
    pub election_timeout: Duration,
    pub cache_gigabytes: f64,
    pub oplog_megabytes: u32,
    pub options: Vec<String>,
}

impl ReplicaSetPlan {
    pub fn of(members: usize) -> Self {
        Self {
            name: "rs0".to_owned(),
            version: default_mongodb(),
            members: vec![Document::new(); members],
            // No election happens by accident, however busy the machine is.
            election_timeout: Duration::from_secs(3600),
            // Only a ceiling. A server aborts a transaction that dirties much of its cache, as 40 MB do at 0.5 GB.
            cache_gigabytes: 2.0,
            oplog_megabytes: 4096,
            options: Vec::new(),
        }
    }

    /// Returns once the first member is primary and the others have joined.
    pub fn start(self) -> Result<ReplicaSet> {
        let mut options = self.options;
        options.extend([
            format!("--replSet={}", self.name),
            // Without chaining, a new member would insist on a primary, and there is none yet.
            "--setParameter=initialSyncSourceReadPreference=nearest".to_owned(),
            format!("--wiredTigerCacheSizeGB={}", self.cache_gigabytes),
            format!("--oplogSize={}", self.oplog_megabytes),
        ]);
        let members = start_each(self.members.len(), |_| Mongod::start(self.version, options.clone()))?;

        let mut entries = self.members;
        for (id, (entry, member)) in (0..).zip(entries.iter_mut().zip(&members)) {
            entry.extend(doc! { "_id": id, "host": member.address() });
        }
        let settings = doc! {
            "electionTimeoutMillis": i64::try_from(self.election_timeout.as_millis())?,
            "heartbeatIntervalMillis": 500,
            // Without these two, a frozen member holds up the replica set itself for many seconds.
            "catchUpTimeoutMillis": 1000,
            "chainingAllowed": false,
        };
        let mongo = MongoClient::at(&uri_of(&self.name, &members))?;
        let replica_set = ReplicaSet { name: self.name, members, mongo };
        replica_set.initiate(doc! { "members": entries, "settings": settings })?;
        Ok(replica_set)
    }
}

pub struct ReplicaSet {
    pub name: String,
    pub members: Vec<Mongod>,
    mongo: MongoClient,
}

impl Deref for ReplicaSet {
    type Target = MongoClient;

    fn deref(&self) -> &MongoClient {
        &self.mongo
    }
}

impl DerefMut for ReplicaSet {
    fn deref_mut(&mut self) -> &mut MongoClient {
        &mut self.mongo
    }
}

impl ReplicaSet {
    pub fn initiate(&self, mut config: Document) -> Result<()> {
        config.insert("_id", &self.name);
        // A server listens before it answers, and on a busy machine that takes longer than its client waits.
        let answers = |member: &Mongod| member.admin(doc! { "hello": 1 }).is_ok();
        wait_until("all members to answer", || Ok(self.members.iter().all(answers)))?;
        self.members[0].admin(doc! { "replSetInitiate": config })?;
        self.wait_until_all_joined()?;
        self.elect(0)
    }

    /// Starts another server, and lists it in the config with this entry.
    pub fn add(&mut self, mut entry: Document) -> Result<()> {
        let member = Mongod::start(self.members[0].version, self.members[0].options.clone())?;
        entry.extend(doc! { "_id": i32::try_from(self.members.len())?, "host": member.address() });
        self.reconfigure(|members| members.push(entry.into()))?;
        self.members.push(member);
        self.wait_until_all_joined()
    }

    pub fn wait_until_all_joined(&self) -> Result<()> {
        let joined =
            |member: &Mongod| ["isWritablePrimary", "secondary", "arbiterOnly"].iter().any(|r| member.is(r));
        wait_until("all members to join the replica set", || Ok(self.members.iter().all(joined)))
    }

    pub fn uri(&self) -> String {
        uri_of(&self.name, &self.members)
    }

    /// As a cluster names it.
    pub(super) fn connection_string(&self) -> String {
        format!("{}/{}", self.name, addresses(&self.members))
    }

    pub fn elect(&self, index: usize) -> Result<()> {
        let candidate = &self.members[index];
        wait_until("a member to win an election", || Ok(candidate.wins_election()))?;
        wait_until("the winner to take writes", || Ok(candidate.is("isWritablePrimary")))
    }

    /// For when it is not known which members can win. None may be frozen.
    pub fn elect_any(&self) -> Result<()> {
        wait_until("a member to win an election", || Ok(self.members.iter().any(Mongod::wins_election)))?;
        self.primary().map(drop)
    }

    /// The index of the primary. No member may be frozen.
    pub fn primary(&self) -> Result<usize> {
        wait_for("a primary", || Ok(self.members.iter().position(|member| member.is("isWritablePrimary"))))
    }

    /// Edits the list of members in the replica set's config.
    pub fn reconfigure(&self, edit: impl FnOnce(&mut bson::Array)) -> Result<()> {
        let mut config = self.admin(doc! { "replSetGetConfig": 1 })?.get_document("config")?.clone();
        edit(config.get_array_mut("members")?);
        // The server bumps the version itself after adding a voter, so a fixed step could fall behind.
        config.insert("version", config.get_i32("version")? + 100);
        config.remove("term");
        self.admin(doc! { "replSetReconfig": config }).map(drop)
    }

    /// Like [`mark`](MongoClient::mark), but waits until every member has come that far.
    pub fn mark_on_all(&self) -> Result<Timestamp> {
        self.note(i32::try_from(self.members.len())?.into())?;
        self.mark()
    }
}

fn uri_of(name: &str, members: &[Mongod]) -> String {
    format!("mongodb://{}/?replicaSet={name}", addresses(members))
}

fn addresses(members: &[Mongod]) -> String {
    Vec::from_iter(members.iter().map(Mongod::address)).join(",")
}
