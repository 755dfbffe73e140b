//! Discovers the members of a replica set, and keeps their addresses and states current in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mongodb::options::ServerAddress;
use tokio::task::JoinSet;
use tracing::{debug, info, warn};

use super::client::ClientSettings;
use super::error::CHECK_ADVERTISED;
use super::hello::HelloResponse;
use super::majority::MajorityWatch;
use super::replica_set::{ReplicaSet, ReplicaSetUpdater, ServerDescription};
use super::restore::has_replaced;
use super::server::Server;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::order::Role;
use crate::state::SetIdentity;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Which members are connected to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    AllMembers,
    /// Only those that the URI names.
    Seeds,
}

/// Returns as soon as one address in the URI answers as a member, so a frozen member causes no delay. The monitor runs
/// for as long as anyone holds the result.
pub async fn monitor_replica_set(settings: ClientSettings, reach: Reach) -> Result<ReplicaSet> {
    let mut monitor = Monitor::new(settings, reach)?;
    let identity = monitor.first_response().await?;
    let (replica_set, updater) = ReplicaSet::new(identity, monitor.members());
    tokio::spawn(monitor.run(updater));
    Ok(replica_set)
}

/// An address that is probed: one from the URI, or one that the replica set advertises.
struct Endpoint {
    member: Server,
    is_seed: bool,
    /// The member name that this address last reported. It is kept through an outage, so that the member is still
    /// sought at this address.
    name: Option<String>,
    /// After the first probe, exactly one of `hello` and `failure` is set.
    hello: Option<HelloResponse>,
    failure: Option<Arc<Failure>>,
}

impl Endpoint {
    fn failed(&mut self, mut failure: Failure) {
        let is_unreachable = !self.is_seed && failure.code == Code::MongodbUnreachable;
        if is_unreachable {
            CHECK_ADVERTISED.clone_into(&mut failure.fix);
        }
        // The tail reports failed reads, but only the monitor knows that an advertised name has never worked.
        if is_unreachable && self.name.is_none() && self.failure.is_none() {
            warn!(code = %failure.code, "{}; {}", failure.cause, failure.fix);
        } else {
            debug!("{}", failure.cause);
        }
        self.failure = Some(Arc::new(failure));
    }
}

struct Monitor {
    settings: ClientSettings,
    reach: Reach,
    /// The response of the member with the newest configuration.
    view: Option<HelloResponse>,
    endpoints: BTreeMap<String, Endpoint>,
    probes: JoinSet<(String, Result<HelloResponse>)>,
    /// Addresses with a probe under way, which may outlive their endpoint.
    probing: Vec<String>,
    majority: MajorityWatch,
}

impl Monitor {
    fn new(settings: ClientSettings, reach: Reach) -> Result<Self> {
        let seeds = settings.options.hosts.clone();
        let mut monitor = Self {
            settings,
            reach,
            view: None,
            endpoints: BTreeMap::new(),
            probes: JoinSet::new(),
            probing: Vec::new(),
            majority: MajorityWatch::default(),
        };
        seeds.iter().try_for_each(|seed| monitor.add(seed, true))?;
        Ok(monitor)
    }

    fn add(&mut self, address: &ServerAddress, is_seed: bool) -> Result<()> {
        let member = Server::new(&self.settings, address)?;
        let address = member.address().to_owned();
        self.endpoints
            .insert(address.clone(), Endpoint { member, is_seed, name: None, hello: None, failure: None });
        self.probe(address, Duration::ZERO);
        Ok(())
    }

    fn probe(&mut self, address: String, delay: Duration) {
        let Some(endpoint) = self.endpoints.get(&address).filter(|_| !self.probing.contains(&address)) else {
            return;
        };
        let (member, previous) = (endpoint.member.clone(), endpoint.hello.clone());
        self.probing.push(address.clone());
        self.probes.spawn(async move {
            tokio::time::sleep(delay).await;
            (address, member.describe(previous.as_ref()).await)
        });
    }

    async fn next_probe(&mut self) -> Option<(String, Result<HelloResponse>)> {
        let (address, outcome) = self.probes.join_next().await?.ok()?;
        self.probing.retain(|other| *other != address);
        let outcome = outcome.and_then(|hello| self.validate(&address, hello));
        Some((address, outcome))
    }

    async fn first_response(&mut self) -> Result<SetIdentity> {
        let mut failures = Vec::new();
        while let Some((address, outcome)) = self.next_probe().await {
            match outcome {
                Ok(hello) => {
                    let identity = hello.identity.clone();
                    self.note(&address, Ok(hello));
                    // The seeds that have already failed must be probed again too.
                    for seed in Vec::from_iter(self.endpoints.keys().cloned()) {
                        self.probe(seed, PROBE_INTERVAL);
                    }
                    return Ok(identity);
                }
                Err(failure) => failures.push(failure),
            }
        }
        // A fatal failure tells the operator more than a timeout does.
        Err(failures
            .into_iter()
            .min_by_key(Failure::is_transient)
            .unwrap_or_else(|| Failure::usage(Code::UriInvalid, "--uri names no host", "add one")))
    }

    async fn run(mut self, updater: ReplicaSetUpdater) {
        while let Some((address, outcome)) = self.next_probe().await {
            let replacement = outcome
                .as_ref()
                .ok()
                .filter(|it| self.is_of_a_replacement(&address, it))
                .map(|it| it.identity.clone());
            if replacement.is_some() {
                (self.view, self.majority) = (None, MajorityWatch::default());
            }
            self.note(&address, outcome);
            self.probe(address, PROBE_INTERVAL);
            let responses: Vec<_> =
                self.endpoints.values().filter_map(|endpoint| endpoint.hello.as_ref()).collect();
            self.majority.observe(&responses);
            if !updater.report(replacement, self.members()) {
                return;
            }
        }
    }

    fn is_direct(&self) -> bool {
        self.settings.options.direct_connection == Some(true)
    }

    /// Whether the response comes from a newer replica set of the same name. That counts as a replacement only once no
    /// member of the former replica set answers.
    fn is_of_a_replacement(&self, address: &str, hello: &HelloResponse) -> bool {
        self.view.as_ref().is_some_and(|view| has_replaced(&hello.identity, &view.identity, 0))
            && self.endpoints.iter().all(|(other, endpoint)| other == address || endpoint.hello.is_none())
    }

    fn validate(&self, address: &str, hello: HelloResponse) -> Result<HelloResponse> {
        let (name, found) = (&hello.name, &hello.identity);
        match (&self.view, &self.settings.options.repl_set_name) {
            (Some(view), _)
                if !view.identity.is_same_as(found) && !self.is_of_a_replacement(address, &hello) =>
            {
                Err(Failure::fatal(
                    Code::ReplicaSetMismatch,
                    format!("{name:?} is in {found}, not {}", view.identity),
                    "check its address",
                ))
            }
            (None, Some(wanted)) if *wanted != found.name => Err(Failure::usage(
                Code::ReplicaSetMismatch,
                format!("--uri asks for replica set {wanted:?}, but {name:?} is in {:?}", found.name),
                "correct or remove replicaSet in --uri",
            )),
            _ if hello.is_arbiter && self.is_direct() => Err(Failure::usage(
                Code::NotAReplicaSet,
                format!("{name:?} is an arbiter, which has no oplog"),
                "point --uri at a member that holds data, or remove directConnection=true",
            )),
            _ => Ok(hello),
        }
    }

    fn note(&mut self, address: &str, outcome: Result<HelloResponse>) {
        let Some(endpoint) = self.endpoints.get_mut(address) else { return };
        let previous = endpoint.hello.take();
        let hello = match outcome {
            Ok(hello) => hello,
            Err(failure) => return endpoint.failed(failure),
        };
        endpoint.failure = None;
        if previous.is_none() {
            // The member may have been down for an upgrade.
            let member = endpoint.member.clone();
            tokio::spawn(async move { member.warn_if_untested().await });
        }
        endpoint.name = Some(hello.name.clone());
        endpoint.hello = Some(hello.clone());
        if let Some(view) = self.view.as_ref().filter(|view| view.config_version < hello.config_version)
            && view.data_members != hello.data_members
        {
            info!(
                code = %Code::MembersChanged,
                "the members that hold data are now {:?}",
                hello.data_members
            );
        }
        if self.view.as_ref().is_none_or(|view| view.config_version < hello.config_version) {
            self.view = Some(hello);
        }
        self.follow_view();
    }

    /// Probes the members that the configuration lists. A member that answered at an address from the URI is reached
    /// there, because the name that it advertises may not resolve outside a container.
    fn follow_view(&mut self) {
        let follows = self.reach == Reach::AllMembers && !self.is_direct();
        let Some(view) = self.view.as_ref().filter(|_| follows) else { return };
        let has_seed =
            |name: &String| self.endpoints.values().any(|e| e.is_seed && e.name.as_ref() == Some(name));
        let advertised = view.data_members.iter().filter(|name| !has_seed(name));
        let wanted: Vec<_> = advertised.filter_map(|name| ServerAddress::parse(name).ok()).collect();
        self.endpoints
            .retain(|address, endpoint| endpoint.is_seed || wanted.iter().any(|w| w.to_string() == *address));
        for address in wanted {
            if !self.endpoints.contains_key(&address.to_string())
                && let Err(failure) = self.add(&address, false)
            {
                warn!(code = %failure.code, member = %address, "{failure}");
            }
        }
    }

    fn members(&self) -> Arc<[ServerDescription]> {
        let listed = |name: &str| {
            self.view
                .iter()
                .flat_map(|view| &view.data_members)
                .any(|member| member.eq_ignore_ascii_case(name))
        };
        let mut by_name = BTreeMap::new();
        for (address, endpoint) in &self.endpoints {
            let name = endpoint.name.as_ref().unwrap_or(address);
            let hello = endpoint.hello.as_ref();
            // A hidden member is listed only in the configuration, which the account may not be allowed to read.
            let reports_holding_data = hello.is_some_and(|hello| !hello.is_arbiter);
            if !endpoint.is_seed || self.is_direct() || listed(name) || reports_holding_data {
                by_name.entry(name).or_insert_with(|| ServerDescription {
                    member: endpoint.member.clone(),
                    role: hello
                        .map(|hello| hello.role)
                        .or(endpoint.failure.is_some().then_some(Role::Unavailable)),
                    heartbeat: hello.map(|hello| hello.heartbeat),
                    failure: endpoint.failure.clone(),
                });
            }
        }
        by_name.into_values().collect()
    }
}
