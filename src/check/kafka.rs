//! The brokers, the checkpoint topic, transactions, and the topics that events would go to.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Report;
use super::report::{counted, listed};
use super::timeout::with_timeout;
use crate::code::Code;
use crate::config::{Delivery, KafkaSettings, OnHistoryLost, PoolSettings, Settings};
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::format::metadata::MetadataKind;
use crate::kafka::{Brokers, DryRun, KafkaTopics, TopicFacts};
use crate::mongo::Inventory;
use crate::runtime::{blocking, outcome_of, retrying};
use crate::sink::{Destination, Routes};
use crate::state::Checkpoint;
use crate::sweep::find_lost_checkpoint;

const LARGEST_DOCUMENT: usize = 16 << 20;

/// Each topic takes several requests, and there may be thousands.
const TIME_FOR_TOPICS: Duration = Duration::from_secs(5);
const TIME_FOR_READING: Duration = Duration::from_secs(2);

/// In place of the name of a topic that was tried only as a sample. No topic can have it.
const ANY_NEW_TOPIC: &str = "*";

pub struct Kafka {
    settings: KafkaSettings,
    brokers: Arc<Brokers>,
    dry_run: Arc<DryRun>,
}

impl Kafka {
    /// Starts to connect at once. The result is `None` if the output is stdout.
    pub fn connect(settings: Option<KafkaSettings>) -> impl Future<Output = Result<Option<Self>>> {
        let connect_or_ask = move || {
            let settings = settings.clone();
            blocking(move || {
                let Some(settings) = settings else { return Ok(None) };
                let brokers = Brokers::connect(settings.clone(), Arc::default())?;
                let dry_run = Arc::new(brokers.dry_run()?);
                Ok(Some(Self { settings, brokers, dry_run }))
            })
        };
        let task = tokio::spawn(with_timeout("reaching Kafka", retrying(false, connect_or_ask)));
        async { outcome_of(task.await).await }
    }

    pub fn brokers(&self) -> &Arc<Brokers> {
        &self.brokers
    }

    pub fn report_brokers(&self, report: &mut Report) {
        for broker in &self.dry_run.brokers {
            match broker {
                Ok(address) => report.ok(&format!("the Kafka broker {address} answers")),
                Err(failure) => report.warn(failure.code, &failure.cause, &failure.fix),
            }
        }
    }

    /// The outer `None` means that the topic cannot be read. The inner value is the checkpoint in Kafka, if there is
    /// one.
    pub async fn examine_checkpoint_topic(&self, report: &mut Report) -> Option<Option<Checkpoint>> {
        let topic = &self.settings.checkpoint_topic;
        let exists = report.require(self.ask("trying the checkpoint topic", DryRun::checkpoint_topic).await);
        report.require(self.ask("making a producer", DryRun::producer).await);
        if !exists? {
            report.ok(&format!("topic {topic} can be created"));
            return Some(None);
        }
        let brokers = Arc::clone(&self.brokers);
        let in_kafka = report
            .require(self.ask("reading the checkpoint topic", move |_| brokers.read_checkpoint()).await)?;
        report.ok(&format!("topic {topic} holds {} checkpoint", if in_kafka.is_some() { "a" } else { "no" }));
        Some(in_kafka)
    }

    /// A pool's settings, and a pool that is running, can be known only from a checkpoint topic that exists.
    pub async fn examine_pool(&self, settings: &Settings, has_run: bool, report: &mut Report) {
        let (brokers, is_member) = (Arc::clone(&self.brokers), self.settings.pool.is_some());
        let pool_settings = Arc::new(PoolSettings::of(settings));
        let request = move |dry_run: &DryRun| match (is_member, has_run) {
            (true, true) => {
                dry_run.pool_topic().and(brokers.matching_pool_settings(&pool_settings).map(drop))
            }
            (true, false) => dry_run.pool_topic(),
            (false, true) => brokers.check_no_pool_runs(),
            (false, false) => Ok(()),
        };
        match self.ask("looking for a pool", request).await {
            Ok(()) if is_member => report.ok("no running daemon of the pool has other settings"),
            Ok(()) => {}
            Err(failure) => report.fail_if(failure.code != Code::PoolSettingsPending, failure),
        }
    }

    pub fn examine_first_start(&self, settings: &Settings, report: &mut Report) {
        let topics = KafkaTopics::new(self.settings.clone(), Duration::ZERO);
        match topics.and_then(|topics| find_lost_checkpoint(settings, &topics)) {
            Ok(None) => {}
            Ok(Some(loss)) => report.fail_if(settings.on_history_lost == OnHistoryLost::Stop, loss),
            Err(failure) => report.fail_if(!failure.is_transient(), failure),
        }
    }

    pub async fn examine_transactions(&self, report: &mut Report) {
        if self.settings.delivery == Delivery::ExactlyOnce
            && report.require(self.ask("starting transactions", DryRun::transactions).await).is_some()
        {
            report.ok("Kafka can start transactions, for --delivery exactly-once");
        }
    }

    pub async fn examine_topics(
        &self,
        settings: &Settings,
        inventory: Option<&Inventory>,
        report: &mut Report,
    ) {
        let existing = inventory.iter().flat_map(|it| it.watched(&settings.decoder.filter));
        let existing = existing.filter(|it| settings.rules.plan(it.namespace()).outbox.is_none());
        let mut wanted = destinations_of(settings, existing.map(|collection| collection.name.as_str()));
        // The options for new topics are worth trying before there is any collection.
        let sample = (wanted.is_empty() && self.settings.create_topics).then(|| sample_topic(settings));
        let metadata = MetadataKind::ALL.map(|kind| settings.metadata_topic(kind));
        let others = sample.iter().chain(&self.settings.dead_letter_topic).chain(metadata.iter().flatten());
        wanted.extend(others.map(|topic| Destination::other(&settings.name, topic.clone())));

        let (began, mut topics, mut failures) = (Instant::now(), Vec::new(), Vec::<(String, Failure)>::new());
        for (done, destination) in wanted.iter().enumerate() {
            if began.elapsed() > TIME_FOR_TOPICS {
                let cause =
                    format!("there was time to check only {done} of {}", counted(wanted.len(), "topic"));
                report.warn(Code::CheckTimedOut, &cause, "check the rest with a narrower --include");
                break;
            }
            let (name, destination) = (&destination.topic, destination.clone());
            let request = move |it: &DryRun| {
                it.event_topic(&it.topic_of(&destination)?, destination.gets_partial_updates)
            };
            match self.ask("trying a topic", request).await {
                Ok(facts) => topics.push(facts),
                Err(failure) => failures.push((name.clone(), failure)),
            }
        }
        report_failures(failures, report);
        let is_of_events = |it: &&TopicFacts| it.exists && !settings.topics.reserved.contains(&it.name);
        let to_read_back = Vec::from_iter(topics.iter().filter(is_of_events).map(|it| it.name.clone()));
        topics
            .iter_mut()
            .filter(|it| Some(&it.name) == sample.as_ref())
            .for_each(|it| it.name = ANY_NEW_TOPIC.to_owned());
        self.report_topics(&topics, report);
        // A topic that failed or was not tried may have events, so the report must not say that none has.
        if !to_read_back.is_empty() || topics.len() == wanted.len() {
            self.examine_read_back(to_read_back, report).await;
        }
    }

    /// A stream can start without it, and stops at its first sweep. Kafka answers only for a topic that exists.
    async fn examine_read_back(&self, topics: Vec<String>, report: &mut Report) {
        let (settings, began) = (self.settings.clone(), Instant::now());
        let request = move |_: &DryRun| {
            let reader = KafkaTopics::new(settings, Duration::ZERO)?.reader;
            let in_time = topics.iter().take_while(|_| began.elapsed() < TIME_FOR_READING);
            in_time.map(|topic| reader.try_to_read(topic)).collect::<Result<Vec<_>>>()
        };
        match self.ask("reading the topics back", request).await {
            Ok(tried) if tried.is_empty() => {
                report.ok("no topic has events yet, so the Read ACL that a sweep needs could not be tried")
            }
            Ok(tried) => report.ok(&format!("a sweep can read {} back", counted(tried.len(), "topic"))),
            Err(Failure { code: code @ Code::KafkaUnauthorized, cause, .. }) => report.warn(
                code,
                &format!("the stream would stop at its first sweep, as after a drop or a rename: {cause}"),
                "add an ACL that allows Read on the topics of the events",
            ),
            Err(failure) => report.fail(failure),
        }
    }

    fn report_topics(&self, topics: &[TopicFacts], report: &mut Report) {
        let mut alike = BTreeMap::<_, Vec<&str>>::new();
        topics.iter().for_each(|it| {
            alike.entry((!it.exists, it.limit, it.may_be_compacted)).or_default().push(&it.name)
        });
        let client_limit =
            self.settings.client_options.get("message.max.bytes").and_then(|it| it.parse().ok());
        for ((is_missing, limit, may_be_compacted), names) in alike {
            let which = match names[..] {
                [ANY_NEW_TOPIC] => "new topics".to_owned(),
                [name] => format!("topic {name:?}"),
                _ => format!("the topics {}", listed(&names)),
            };
            let fact = match (is_missing, may_be_compacted) {
                (true, true) => format!(
                    "{which} can be created (the brokers' log.cleanup.policy could not be read, and must not be compact)"
                ),
                (true, false) => format!("{which} can be created"),
                (false, _) => format!("{which} can be used"),
            };
            let Some(limit) = limit.or(client_limit) else {
                report.ok(&format!("{fact}; the limit on a record's size could not be read"));
                continue;
            };
            let raise_topic = if is_missing {
                "add --topic-option max.message.bytes=N"
            } else {
                "raise the topic's max.message.bytes"
            };
            let others = [
                (client_limit, "raise --kafka-option message.max.bytes"),
                (self.dry_run.request_limit(), "raise the brokers' socket.request.max.bytes"),
            ];
            let (limit, fix) = others.into_iter().fold((limit, raise_topic), |lowest, (other, fix)| {
                other.filter(|&other| other <= lowest.0).map_or(lowest, |other| (other, fix))
            });
            let fact = format!("{fact}, for records of up to {limit} bytes");
            if limit < LARGEST_DOCUMENT && self.settings.dead_letter_topic.is_none() {
                report.warn(
                    Code::RecordLimitLow,
                    &format!("{fact}: a larger one would stop the stream"),
                    &format!("if documents can be that large, {fix}, or give --dead-letter-topic"),
                );
            } else {
                report.ok(&fact);
            }
        }
    }

    async fn ask<T: Send + 'static>(
        &self,
        step: &str,
        request: impl FnOnce(&DryRun) -> Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        let connect_or_ask = || {
            let (dry_run, request) = (Arc::clone(&self.dry_run), request.clone());
            blocking(move || request(&dry_run))
        };
        with_timeout(step, retrying(false, connect_or_ask)).await
    }
}

/// One destination for each topic. It gets partial updates if any collection of that topic has them.
fn destinations_of<'a>(settings: &Settings, collections: impl Iterator<Item = &'a str>) -> Vec<Destination> {
    let (mut routes, mut destinations) = (Routes::new(settings), BTreeMap::new());
    for name in collections {
        let destination = &routes.get(Namespace::parse(name.as_bytes())).destination;
        let known = destinations.entry(destination.unique_name().to_owned());
        known.or_insert_with(|| Destination::clone(destination)).gets_partial_updates |=
            destination.gets_partial_updates;
    }
    destinations.into_values().collect()
}

/// The topic of an imaginary collection that would be watched, so that the sample falls under the same ACLs.
fn sample_topic(settings: &Settings) -> String {
    let pattern = settings.decoder.filter.include.first().map_or("*.*", |pattern| pattern.as_str());
    let name = pattern.replace('*', "any");
    Routes::new(settings).get(Namespace::parse(name.as_bytes())).destination.topic.clone()
}

/// Reports the topics that have the same fix in one line.
fn report_failures(failures: Vec<(String, Failure)>, report: &mut Report) {
    let mut alike = Vec::<(Failure, Vec<String>)>::new();
    for (topic, failure) in failures {
        match alike.iter_mut().find(|(first, _)| first.fix == failure.fix) {
            Some((_, others)) => others.push(topic),
            None => alike.push((failure, Vec::new())),
        }
    }
    for (mut failure, others) in alike {
        if !others.is_empty() {
            failure.cause += &format!(" (likewise {})", listed(&others));
        }
        report.fail(failure);
    }
}
