//! Membership of the consumer group `{name}-pool`. The group's topic holds no records: each partition stands for a
//! slot.
//!
//! Invariant: a lease is marked as revoked before its group member rejoins the group. A revocation also blocks the
//! rebalance until the daemon has stopped the slot's task, so the slot reaches another daemon earlier only if the group
//! has expelled this member.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;
use tracing::warn;

use super::members::{GroupMember, list_members};
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Result};
use crate::kafka::client::{ClientEvents, Clients, SignedIn, probe, renew_password};
use crate::kafka::cluster::{GroupEvent, GroupEvents};

const POLL_TIME: Duration = Duration::from_secs(1);
/// A daemon that is still listed after this time exits anyway, and the group's session timeout removes it.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(10);

/// The first may still have the old token, and the second may be made just before the new one comes.
const SIGN_IN_TRIES: usize = 3;

const DEFAULTS: &[(&str, &str)] = &[
    ("session.timeout.ms", "10000"),
    // The other daemons learn from a heartbeat that a daemon has left, so this interval is most of the pause of `optail
    // drain`.
    ("heartbeat.interval.ms", "250"),
    // The daemons learn of a new shard's slot from the topic's metadata.
    ("topic.metadata.refresh.interval.ms", "1000"),
];

type GroupConsumer = SignedIn<BaseConsumer<GroupContext>>;

/// A daemon's hold on one slot, from its assignment to its revocation.
pub struct Lease {
    pub slot: i32,
    member: Weak<GroupConsumer>,
    is_revoked: AtomicBool,
}

/// A daemon's consumers in the group. It has as many as its `--pool-weight`.
pub struct Group {
    clients: Clients,
    daemon: String,
    members: Vec<Arc<GroupConsumer>>,
}

struct GroupContext {
    settings: Arc<KafkaSettings>,
    context: ClientEvents,
    events: mpsc::UnboundedSender<GroupEvent<Arc<Lease>>>,
    member: OnceLock<Weak<GroupConsumer>>,
    leases: Mutex<BTreeMap<i32, Arc<Lease>>>,
}

impl Group {
    /// The group shows each member under the name of its `daemon`.
    pub fn join(clients: &Clients, daemon: &str, weight: u8) -> Result<(Self, GroupEvents<Arc<Lease>>)> {
        let settings = &clients.settings;
        let mut config = clients.plain();
        for (key, value) in DEFAULTS.iter().filter(|(key, _)| !settings.client_options.contains_key(*key)) {
            config.set(*key, *value);
        }
        config
            .set("client.id", daemon)
            .set("group.id", settings.pool_name())
            // The newer protocol leaves the session timeout to the broker, whose minimum is 45 s.
            .set("group.protocol", "classic")
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set("enable.auto.commit", "false")
            .remove("message.max.bytes");

        let (events, receiver) = mpsc::unbounded_channel();
        let mut group = Self { clients: clients.clone(), daemon: daemon.to_owned(), members: Vec::new() };
        for _ in 0..weight {
            let listener = GroupContext {
                settings: Arc::clone(settings),
                context: ClientEvents::default(),
                events: events.clone(),
                member: OnceLock::new(),
                leases: Mutex::default(),
            };
            let member: Arc<GroupConsumer> = Arc::new(clients.create_without_waiting(&config, listener)?);
            member.context().member.get_or_init(|| Arc::downgrade(&member));
            member.subscribe(&[&settings.pool_name()]).map_err(|error| member.context().explain(&error))?;
            group.members.push(Arc::clone(&member));
            let clients = clients.clone();
            std::thread::spawn(move || poll_group(&clients, &member));
        }
        Ok((group, receiver))
    }

    /// A group member that is closed during a rebalance sends no `LeaveGroup` request, so its slots would be idle until
    /// the session timeout. A group member that unsubscribes sends the request once the rebalance is over.
    pub fn leave(self) {
        self.members.iter().for_each(|member| member.unsubscribe());
        let is_listed = |members: Vec<GroupMember>| members.iter().any(|member| member.daemon == self.daemon);
        let began = Instant::now();
        while list_members(&self.clients).is_ok_and(is_listed) && began.elapsed() < LEAVE_TIMEOUT {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Polls until the process ends. The rebalance callbacks run within the polls.
fn poll_group(clients: &Clients, member: &BaseConsumer<GroupContext>) {
    loop {
        let Some(Err(error)) = member.poll(POLL_TIME) else { continue };
        let event = match error.rdkafka_error_code() {
            Some(KafkaCode::UnknownTopicOrPartition) => GroupEvent::TopicMissing,
            Some(KafkaCode::Authentication) => {
                renew_password(&clients.settings, member.client());
                let Err(rejection) = check_sign_in(clients) else { continue };
                GroupEvent::Failed(rejection)
            }
            code if code.is_some_and(is_fatal) || matches!(error, KafkaError::MessageConsumptionFatal(_)) => {
                GroupEvent::Failed(member.context().explain(&error))
            }
            // librdkafka recovers from any other error by itself.
            _ => continue,
        };
        drop(member.context().events.send(event));
    }
}

/// Fails if the brokers also reject a new client, with renewed credentials. A daemon that has no task makes no other
/// client, and the group's own would go on trying in silence.
fn check_sign_in(clients: &Clients) -> Result<()> {
    for _ in 0..SIGN_IN_TRIES {
        match probe(clients, "sign in to Kafka") {
            Err(failure) if !failure.is_transient() => return Err(failure),
            Err(Failure { code: code @ Code::KafkaAuthFailed, cause, fix, .. }) => {
                warn!(code = %code, "{cause}; will keep trying. If it persists: {fix}")
            }
            _ => break,
        }
    }
    Ok(())
}

fn is_fatal(code: KafkaCode) -> bool {
    matches!(
        code,
        KafkaCode::GroupAuthorizationFailed
            | KafkaCode::TopicAuthorizationFailed
            | KafkaCode::InvalidSessionTimeout
            | KafkaCode::InconsistentGroupProtocol
            | KafkaCode::GroupMaxSizeReached
    )
}

impl Lease {
    /// Commits an offset for the slot as a proof of ownership. The group's coordinator accepts a commit only from a
    /// current group member, and a group member rejoins only after its revoked leases have been marked.
    pub fn confirm(&self) -> Result<()> {
        let over = |detail: &str| {
            Failure::transient(
                Code::TaskUnconfirmed,
                format!("the pool's consumer group does not confirm this daemon's lease on the task{detail}"),
                "check the brokers",
            )
        };
        let member = self.member.upgrade().ok_or_else(|| over(""))?;
        let mut offsets = TopicPartitionList::new();
        let added = offsets.add_partition_offset(
            &member.context().settings.pool_name(),
            self.slot,
            Offset::Offset(0),
        );
        match added.and_then(|()| member.commit(&offsets, CommitMode::Sync)) {
            Err(error) if error.rdkafka_error_code().is_some_and(is_fatal) => {
                Err(member.context().explain(&error))
            }
            Err(error) => Err(over(&format!(" ({error})"))),
            Ok(()) if self.is_revoked.load(Ordering::Acquire) => Err(over("")),
            Ok(()) => Ok(()),
        }
    }
}

impl GroupContext {
    fn explain(&self, error: &KafkaError) -> Failure {
        self.context.explain(
            &self.settings,
            &format!("take part in group {}", self.settings.pool_name()),
            error,
        )
    }
}

impl ClientContext for GroupContext {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.context.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.context.error(error, reason);
    }

    fn stats_raw(&self, _: &[u8]) {}
}

impl ConsumerContext for GroupContext {
    fn pre_rebalance(&self, member: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Revoke(partitions) = rebalance else { return };
        let slots = Vec::from_iter(partitions.elements().iter().map(|it| it.partition()));
        let mut leases = self.leases.lock().unwrap_or_else(PoisonError::into_inner);
        slots
            .iter()
            .filter_map(|slot| leases.remove(slot))
            .for_each(|it| it.is_revoked.store(true, Ordering::Release));
        let (released, release) = oneshot::channel();
        drop(self.events.send(GroupEvent::Revoked { slots, are_lost: member.assignment_lost(), released }));
        drop(release.blocking_recv());
    }

    fn post_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(partitions) = rebalance else { return };
        for slot in partitions.elements().iter().map(|it| it.partition()) {
            let member = self.member.get().cloned().unwrap_or_default();
            let lease = Arc::new(Lease { slot, member, is_revoked: AtomicBool::new(false) });
            self.leases.lock().unwrap_or_else(PoisonError::into_inner).insert(slot, Arc::clone(&lease));
            drop(self.events.send(GroupEvent::Assigned { slot, lease }));
        }
    }
}
