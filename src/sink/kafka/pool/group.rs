//! Membership of the consumer group `{name}-pool`. Its topic holds no records: each partition stands for a slot.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tokio::sync::{mpsc, oneshot};

use super::PoolMember;
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Result};
use crate::sink::kafka::KafkaOutput;
use crate::sink::kafka::client::{Feedback, renew_password};

const POLL_TIME: Duration = Duration::from_secs(1);
/// After this, the group's timeout will do.
const TIME_TO_LEAVE: Duration = Duration::from_secs(10);

const DEFAULTS: &[(&str, &str)] = &[
    ("session.timeout.ms", "10000"),
    // The others learn from a heartbeat that a daemon has left, so this is most of a drain's pause.
    ("heartbeat.interval.ms", "250"),
    // They learn of a new shard's slot from the metadata.
    ("topic.metadata.refresh.interval.ms", "1000"),
];

pub enum GroupEvent {
    Granted(Arc<Tenure>),
    /// The group waits until `released` is dropped, unless it has given the slots to others already.
    Revoked {
        slots: Vec<i32>,
        are_lost: bool,
        released: oneshot::Sender<()>,
    },
    /// It holds no records, so it looks unused to whoever cleans up.
    TopicMissing,
    Failed(Failure),
}

/// One slot, from its assignment to its revocation.
pub struct Tenure {
    pub slot: i32,
    member: Weak<BaseConsumer<Listener>>,
    is_over: AtomicBool,
}

/// A daemon joins once for each unit of its weight.
pub struct Group {
    output: Arc<KafkaOutput>,
    daemon: String,
    members: Vec<Arc<BaseConsumer<Listener>>>,
}

struct Listener {
    settings: Arc<KafkaSettings>,
    feedback: Feedback,
    events: mpsc::UnboundedSender<GroupEvent>,
    member: OnceLock<Weak<BaseConsumer<Self>>>,
    tenures: Mutex<BTreeMap<i32, Arc<Tenure>>>,
}

impl KafkaOutput {
    /// The group shows each member under the name of its `daemon`.
    pub fn join_group(
        self: &Arc<Self>,
        daemon: &str,
        weight: u8,
    ) -> Result<(Group, mpsc::UnboundedReceiver<GroupEvent>)> {
        let settings = &self.clients.settings;
        let mut config = self.clients.plain();
        for (key, value) in DEFAULTS.iter().filter(|(key, _)| !settings.client_options.contains_key(*key)) {
            config.set(*key, *value);
        }
        config
            .set("client.id", daemon)
            .set("group.id", settings.pool_name())
            // The newer protocol leaves the timeout to the broker, whose least is 45 s.
            .set("group.protocol", "classic")
            .set("partition.assignment.strategy", "cooperative-sticky")
            .set("enable.auto.commit", "false")
            .remove("message.max.bytes");

        let (events, receiver) = mpsc::unbounded_channel();
        let mut group = Group { output: Arc::clone(self), daemon: daemon.to_owned(), members: Vec::new() };
        for _ in 0..weight {
            let listener = Listener {
                settings: Arc::clone(settings),
                feedback: Feedback::default(),
                events: events.clone(),
                member: OnceLock::new(),
                tenures: Mutex::default(),
            };
            let member: Arc<BaseConsumer<_>> = Arc::new(self.clients.create_with(&config, listener)?);
            member.context().member.get_or_init(|| Arc::downgrade(&member));
            member.subscribe(&[&settings.pool_name()]).map_err(|error| member.context().explain(&error))?;
            group.members.push(Arc::clone(&member));
            std::thread::spawn(move || attend(&member));
        }
        Ok((group, receiver))
    }
}

impl Group {
    /// A member that is closed during a rebalance does not say goodbye, and its slots would wait for the timeout. One
    /// that unsubscribes does so when the rebalance is over.
    pub fn leave(self) {
        self.members.iter().for_each(|member| member.unsubscribe());
        let is_listed = |roll: Vec<PoolMember>| roll.iter().any(|member| member.daemon == self.daemon);
        let began = Instant::now();
        while self.output.pool_members().is_ok_and(is_listed) && began.elapsed() < TIME_TO_LEAVE {
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Until the process ends.
fn attend(member: &BaseConsumer<Listener>) {
    loop {
        let Some(Err(error)) = member.poll(POLL_TIME) else { continue };
        let event = match error.rdkafka_error_code() {
            Some(KafkaCode::UnknownTopicOrPartition) => GroupEvent::TopicMissing,
            Some(KafkaCode::Authentication) => {
                renew_password(&member.context().settings, member.client());
                continue;
            }
            code if code.is_some_and(is_refusal)
                || matches!(error, KafkaError::MessageConsumptionFatal(_)) =>
            {
                GroupEvent::Failed(member.context().explain(&error))
            }
            // The client gets over any other by itself.
            _ => continue,
        };
        drop(member.context().events.send(event));
    }
}

fn is_refusal(code: KafkaCode) -> bool {
    matches!(
        code,
        KafkaCode::GroupAuthorizationFailed
            | KafkaCode::TopicAuthorizationFailed
            | KafkaCode::InvalidSessionTimeout
            | KafkaCode::InconsistentGroupProtocol
            | KafkaCode::GroupMaxSizeReached
    )
}

impl Tenure {
    /// The coordinator takes an offset only from a current member, and a member rejoins only after its revocations.
    pub(super) fn confirm(&self) -> Result<()> {
        let over = |detail: &str| {
            Failure::transient(
                Code::TaskUnconfirmed,
                format!("the pool does not confirm that this daemon has the unit{detail}"),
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
            Err(error) if error.rdkafka_error_code().is_some_and(is_refusal) => {
                Err(member.context().explain(&error))
            }
            Err(error) => Err(over(&format!(" ({error})"))),
            Ok(()) if self.is_over.load(Ordering::Acquire) => Err(over("")),
            Ok(()) => Ok(()),
        }
    }
}

impl Listener {
    fn explain(&self, error: &KafkaError) -> Failure {
        self.feedback.explain(
            &self.settings,
            &format!("take part in group {}", self.settings.pool_name()),
            error,
        )
    }
}

impl ClientContext for Listener {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        self.feedback.log(level, facility, message);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.feedback.error(error, reason);
    }

    fn stats_raw(&self, _: &[u8]) {}
}

impl ConsumerContext for Listener {
    fn pre_rebalance(&self, member: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Revoke(partitions) = rebalance else { return };
        let slots = Vec::from_iter(partitions.elements().iter().map(|it| it.partition()));
        let mut tenures = self.tenures.lock().unwrap_or_else(PoisonError::into_inner);
        slots
            .iter()
            .filter_map(|slot| tenures.remove(slot))
            .for_each(|it| it.is_over.store(true, Ordering::Release));
        let (released, release) = oneshot::channel();
        drop(self.events.send(GroupEvent::Revoked { slots, are_lost: member.assignment_lost(), released }));
        drop(release.blocking_recv());
    }

    fn post_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &Rebalance<'_>) {
        let Rebalance::Assign(partitions) = rebalance else { return };
        for slot in partitions.elements().iter().map(|it| it.partition()) {
            let member = self.member.get().cloned().unwrap_or_default();
            let tenure = Arc::new(Tenure { slot, member, is_over: AtomicBool::new(false) });
            self.tenures.lock().unwrap_or_else(PoisonError::into_inner).insert(slot, Arc::clone(&tenure));
            drop(self.events.send(GroupEvent::Granted(tenure)));
        }
    }
}
