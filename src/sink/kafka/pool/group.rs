//! Membership of the consumer group `{name}-pool`. Its topic holds no records: each partition stands for a slot.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tokio::sync::{mpsc, oneshot};

use crate::config::KafkaSettings;
use crate::failure::{Failure, Result};
use crate::sink::kafka::KafkaOutput;
use crate::sink::kafka::client::Feedback;

const POLL_TIME: Duration = Duration::from_millis(100);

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
    is_leaving: Arc<AtomicBool>,
    members: Vec<JoinHandle<()>>,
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
        &self,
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
        let mut group = Group { is_leaving: Arc::default(), members: Vec::new() };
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
            let is_leaving = Arc::clone(&group.is_leaving);
            group.members.push(std::thread::spawn(move || attend(&member, &is_leaving)));
        }
        Ok((group, receiver))
    }
}

impl Group {
    /// Returns once the group has been told.
    pub fn leave(self) {
        self.is_leaving.store(true, Ordering::Release);
        self.members.into_iter().for_each(|member| drop(member.join()));
    }
}

fn attend(member: &BaseConsumer<Listener>, is_leaving: &AtomicBool) {
    while !is_leaving.load(Ordering::Acquire) {
        let Some(Err(error)) = member.poll(POLL_TIME) else { continue };
        // The client gets over any other by itself.
        if matches!(error, KafkaError::MessageConsumptionFatal(_))
            || error.rdkafka_error_code().is_some_and(is_refusal)
        {
            let failure = member.context().explain(&error);
            drop(member.context().events.send(GroupEvent::Failed(failure)));
        }
    }
}

fn is_refusal(code: Code) -> bool {
    matches!(
        code,
        Code::GroupAuthorizationFailed
            | Code::TopicAuthorizationFailed
            | Code::InvalidSessionTimeout
            | Code::InconsistentGroupProtocol
            | Code::GroupMaxSizeReached
    )
}

impl Tenure {
    /// The coordinator takes an offset only from a current member, and a member rejoins only after its revocations.
    pub(super) fn confirm(&self) -> Result<()> {
        let over = |detail: &str| {
            Failure::passing(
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
