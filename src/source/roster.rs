//! Who the members are, how to reach them, and what state they are in, kept current in the background.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use mongodb::options::ServerAddress;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tracing::{debug, info, warn};

use super::client::ClientSettings;
use super::error::{CHECK_ADDRESS, CHECK_ADVERTISED};
use super::majority::MajorityWatch;
use super::member::Member;
use super::restore::has_replaced;
use super::sighting::{Pulse, Sighting};
use crate::checkpoint::SetIdentity;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result, Severity};
use crate::order::Role;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A member that holds data.
#[derive(Clone)]
pub struct Seat {
    pub member: Member,
    /// `None` until it has first answered, or failed to.
    pub role: Option<Role>,
    /// `None` while it does not answer.
    pub pulse: Option<Pulse>,
    /// Why it does not answer.
    pub trouble: Option<Arc<Failure>>,
}

impl Seat {
    pub fn is_readable(&self) -> bool {
        self.role.is_some_and(|role| role != Role::Unavailable)
    }

    pub fn last_write(&self) -> Timestamp {
        self.pulse.map_or(Timestamp::ZERO, |pulse| pulse.last_write)
    }
}

#[derive(Clone)]
pub struct Roster {
    /// The set that its holder is reading.
    pub identity: SetIdentity,
    /// It differs once the members have been initiated as a new set.
    latest_identity: watch::Receiver<SetIdentity>,
    seats: watch::Receiver<Arc<[Seat]>>,
}

impl Roster {
    /// Returns as soon as one address in the URI answers as a member, so a frozen one costs no time.
    pub async fn discover(settings: ClientSettings) -> Result<Self> {
        let mut monitor = Monitor::new(settings)?;
        let identity = monitor.first_sighting().await?;
        let (publisher, seats) = watch::channel(monitor.seats());
        let (announcer, latest_identity) = watch::channel(identity.clone());
        tokio::spawn(monitor.run(publisher, announcer));
        Ok(Self { identity, latest_identity, seats })
    }

    pub fn latest_identity(&self) -> SetIdentity {
        self.latest_identity.borrow().clone()
    }

    pub fn is_of_a_replaced_set(&self) -> bool {
        *self.latest_identity.borrow() != self.identity
    }

    pub fn seats(&self) -> Arc<[Seat]> {
        self.seats.borrow().clone()
    }

    /// The latest that any member has told of, which may be a second or so old.
    pub fn last_write(&self) -> Timestamp {
        self.seats.borrow().iter().map(Seat::last_write).max().unwrap_or_default()
    }

    /// A refusal of the credentials, if most members give one and none can be read. Those that refuse cannot say
    /// which is the primary, and a few may only be syncing the users.
    pub fn denial(&self) -> Option<Failure> {
        let seats = self.seats.borrow();
        let troubles = seats.iter().filter_map(|seat| seat.trouble.as_deref());
        let mut denials = troubles.filter(|failure| failure.severity == Severity::Denied);
        let is_final = 2 * denials.clone().count() > seats.len() && !seats.iter().any(Seat::is_readable);
        denials.next().filter(|_| is_final).cloned()
    }

    /// The members, once each has answered or failed to.
    pub async fn roll_call(&self) -> Arc<[Seat]> {
        let mut roster = self.clone();
        loop {
            let seats = roster.seats();
            if seats.iter().all(|seat| seat.role.is_some()) {
                return seats;
            }
            roster.changed().await;
        }
    }

    /// Waits for news of any member.
    pub async fn changed(&mut self) {
        if self.seats.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// An address that is probed: one from the URI, or one that the set advertises.
struct Endpoint {
    member: Member,
    is_seed: bool,
    /// The name that it last gave. It is kept through an outage, as the way to reach that member.
    name: Option<String>,
    /// After its first probe, it has one of these two.
    sighting: Option<Sighting>,
    trouble: Option<Arc<Failure>>,
}

impl Endpoint {
    fn failed(&mut self, mut failure: Failure) {
        let is_out_of_reach = !self.is_seed && failure.fix == CHECK_ADDRESS;
        if is_out_of_reach {
            CHECK_ADVERTISED.clone_into(&mut failure.fix);
        }
        // The tail reports the failures that matter to it, but cannot tell a name that has never worked.
        if is_out_of_reach && self.name.is_none() && self.trouble.is_none() {
            warn!(code = %failure.code, "{}; {}", failure.cause, failure.fix);
        } else {
            debug!("{}", failure.cause);
        }
        self.trouble = Some(Arc::new(failure));
    }
}

struct Monitor {
    settings: ClientSettings,
    /// The view of the member with the newest configuration.
    view: Option<Sighting>,
    endpoints: BTreeMap<String, Endpoint>,
    probes: JoinSet<(String, Result<Sighting>)>,
    /// Addresses with a probe under way, which may outlive their endpoint.
    probing: Vec<String>,
    majority: MajorityWatch,
}

impl Monitor {
    fn new(settings: ClientSettings) -> Result<Self> {
        let seeds = settings.options.hosts.clone();
        let mut monitor = Self {
            settings,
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
        let member = Member::new(&self.settings, address)?;
        let address = member.address().to_owned();
        self.endpoints
            .insert(address.clone(), Endpoint { member, is_seed, name: None, sighting: None, trouble: None });
        self.probe(address, Duration::ZERO);
        Ok(())
    }

    fn probe(&mut self, address: String, delay: Duration) {
        let Some(endpoint) = self.endpoints.get(&address).filter(|_| !self.probing.contains(&address)) else {
            return;
        };
        let (member, previous) = (endpoint.member.clone(), endpoint.sighting.clone());
        self.probing.push(address.clone());
        self.probes.spawn(async move {
            tokio::time::sleep(delay).await;
            (address, member.sight(previous.as_ref()).await)
        });
    }

    async fn next_probe(&mut self) -> Option<(String, Result<Sighting>)> {
        let (address, outcome) = self.probes.join_next().await?.ok()?;
        self.probing.retain(|other| *other != address);
        let outcome = outcome.and_then(|sighting| self.vet(&address, sighting));
        Some((address, outcome))
    }

    async fn first_sighting(&mut self) -> Result<SetIdentity> {
        let mut failures = Vec::new();
        while let Some((address, outcome)) = self.next_probe().await {
            match outcome {
                Ok(sighting) => {
                    let identity = sighting.identity.clone();
                    self.note(&address, Ok(sighting));
                    // Seeds that have already failed get their next turn too.
                    for seed in Vec::from_iter(self.endpoints.keys().cloned()) {
                        self.probe(seed, PROBE_INTERVAL);
                    }
                    return Ok(identity);
                }
                Err(failure) => failures.push(failure),
            }
        }
        // A refusal says more than a silence.
        Err(failures
            .into_iter()
            .min_by_key(Failure::is_transient)
            .unwrap_or_else(|| Failure::usage(Code::UriInvalid, "--uri names no host", "add one")))
    }

    async fn run(mut self, publisher: watch::Sender<Arc<[Seat]>>, announcer: watch::Sender<SetIdentity>) {
        while let Some((address, outcome)) = self.next_probe().await {
            if let Some(first) = outcome.as_ref().ok().filter(|it| self.is_of_a_replacement(&address, it)) {
                (self.view, self.majority) = (None, MajorityWatch::default());
                announcer.send_replace(first.identity.clone());
            }
            self.note(&address, outcome);
            self.probe(address, PROBE_INTERVAL);
            let sightings: Vec<_> =
                self.endpoints.values().filter_map(|endpoint| endpoint.sighting.as_ref()).collect();
            self.majority.observe(&sightings);
            if publisher.send(self.seats()).is_err() {
                return;
            }
        }
    }

    fn is_direct(&self) -> bool {
        self.settings.options.direct_connection == Some(true)
    }

    /// While any member of the former set answers, the newer set is a stranger.
    fn is_of_a_replacement(&self, address: &str, sighting: &Sighting) -> bool {
        self.view.as_ref().is_some_and(|view| has_replaced(&sighting.identity, &view.identity, 0))
            && self.endpoints.iter().all(|(other, endpoint)| other == address || endpoint.sighting.is_none())
    }

    fn vet(&self, address: &str, sighting: Sighting) -> Result<Sighting> {
        let (name, found) = (&sighting.name, &sighting.identity);
        match (&self.view, &self.settings.options.repl_set_name) {
            (Some(view), _)
                if !view.identity.is_same_as(found) && !self.is_of_a_replacement(address, &sighting) =>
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
            _ if sighting.is_arbiter && self.is_direct() => Err(Failure::usage(
                Code::NotAReplicaSet,
                format!("{name:?} is an arbiter, which has no oplog"),
                "point --uri at a member that holds data, or remove directConnection=true",
            )),
            _ => Ok(sighting),
        }
    }

    fn note(&mut self, address: &str, outcome: Result<Sighting>) {
        let Some(endpoint) = self.endpoints.get_mut(address) else { return };
        let previous = endpoint.sighting.take();
        let sighting = match outcome {
            Ok(sighting) => sighting,
            Err(failure) => return endpoint.failed(failure),
        };
        endpoint.trouble = None;
        if previous.is_none() {
            // It may have been away for an upgrade.
            let member = endpoint.member.clone();
            tokio::spawn(async move { member.warn_if_untested().await });
        }
        endpoint.name = Some(sighting.name.clone());
        endpoint.sighting = Some(sighting.clone());
        if let Some(view) = self.view.as_ref().filter(|view| view.config_version < sighting.config_version)
            && view.data_members != sighting.data_members
        {
            info!(
                code = %Code::MembersChanged,
                "the members that hold data are now {:?}",
                sighting.data_members
            );
        }
        if self.view.as_ref().is_none_or(|view| view.config_version < sighting.config_version) {
            self.view = Some(sighting);
        }
        self.follow_view();
    }

    /// A member that answered at an address from the URI is reached there, whatever name it advertises: from
    /// outside a container that name may not resolve.
    fn follow_view(&mut self) {
        let Some(view) = self.view.as_ref().filter(|_| !self.is_direct()) else { return };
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

    fn seats(&self) -> Arc<[Seat]> {
        let listed = |name: &str| {
            self.view
                .iter()
                .flat_map(|view| &view.data_members)
                .any(|member| member.eq_ignore_ascii_case(name))
        };
        let mut by_name = BTreeMap::new();
        for (address, endpoint) in &self.endpoints {
            let name = endpoint.name.as_ref().unwrap_or(address);
            let sighting = endpoint.sighting.as_ref();
            // A hidden member named in the URI is listed nowhere that we may be able to read.
            let says_it_holds_data = sighting.is_some_and(|sighting| !sighting.is_arbiter);
            if !endpoint.is_seed || self.is_direct() || listed(name) || says_it_holds_data {
                by_name.entry(name).or_insert_with(|| Seat {
                    member: endpoint.member.clone(),
                    role: sighting
                        .map(|sighting| sighting.role)
                        .or(endpoint.trouble.is_some().then_some(Role::Unavailable)),
                    pulse: sighting.map(|sighting| sighting.pulse),
                    trouble: endpoint.trouble.clone(),
                });
            }
        }
        by_name.into_values().collect()
    }
}
