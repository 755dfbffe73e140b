//! What a sink knows of its topics.
//!
//! A topic is looked up once, with others if many are new at once. After that, a fact is read again only when a record
//! depends on it, and then for many topics in one request. So the time spent waiting grows with neither the records nor the topics.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::debug;

use crate::failure::Result;
use crate::kafka::topics::{OutboxTopics, TopicAdmin, TopicConfig, TopicOwners, TopicSpec, topic_gone};
use crate::route::Placement;
use crate::runtime::unix_millis;
use crate::sink::{Destination, Record, TopicUse};

/// Added partitions and raised limits take effect within this time.
const FRESHNESS: Duration = Duration::from_secs(2);
/// Compaction that is turned on is noticed within this time.
const CONFIG_FRESHNESS: Duration = Duration::from_secs(15);
/// Where listing all topics is slow, the pause between two listings is this many times as long as one listing.
const TIME_PER_LISTING: u32 = 20;
/// The settings of one topic take some 3 KB.
const CONFIGS_PER_REQUEST: usize = 500;
/// Looking topics up together lists all that the cluster has, which is not worth it for fewer.
const LEAST_TOPICS_TOGETHER: usize = 8;
const MAX_KNOWN_TOPICS: usize = 100_000;

#[derive(Clone)]
pub struct Topic {
    pub name: String,
    pub partitions: i32,
    /// `None` if it cannot be read.
    pub record_limit: Option<usize>,
    /// See [`TopicConfig::timestamp_offsets`].
    timestamp_offsets: Option<RangeInclusive<i64>>,
    /// The topic is known not to be compacted.
    takes_partial_updates: bool,
    described: Instant,
}

pub struct TopicCache {
    pub admin: TopicAdmin,
    owners: TopicOwners,
    outbox_topics: OutboxTopics,
    /// The keys are the unique names of the destinations.
    topics: HashMap<String, Arc<Topic>>,
    counts_expire: Instant,
    /// The brokers' limit on a request, if they show it, and the time when it was read.
    request_limit: Option<(Option<usize>, Instant)>,
}

impl TopicCache {
    pub fn new(admin: TopicAdmin) -> Self {
        let (owners, counts_expire) = (TopicOwners::default(), Instant::now() + FRESHNESS);
        Self {
            admin,
            owners,
            outbox_topics: OutboxTopics::default(),
            topics: HashMap::new(),
            counts_expire,
            request_limit: None,
        }
    }

    /// The record's topic, which is created if it is missing. Fails if the record could be a partial update in a
    /// compacted topic. `size` is the record's size, if that is known.
    pub fn for_record(&mut self, record: &Record, size: Option<usize>, now: Instant) -> Result<Arc<Topic>> {
        let (destination, key) = (&record.destination, record.destination.unique_name());
        if record.placement != Placement::ByKey && now > self.counts_expire {
            self.refresh_partition_counts()?;
        }
        let mut topic = match self.topics.get(key) {
            Some(topic) => Arc::clone(topic),
            None => {
                let wanted = self.owners.topic_of(&self.admin, destination)?;
                if let TopicUse::Outbox { limit } = destination.topic_use {
                    self.outbox_topics.admit(&self.admin, destination, limit)?;
                }
                let create = match destination.topic_use {
                    TopicUse::Documents => TopicAdmin::create_event_topic,
                    TopicUse::Outbox { .. } | TopicUse::Other => TopicAdmin::create_uncompacted_topic,
                };
                self.look_up(key, &wanted, create)?
            }
        };
        let is_too_large = size.zip(topic.record_limit).is_some_and(|(size, limit)| size > limit);
        let freshness = if is_too_large || topic.refuses_timestamp_of(record) {
            Some(FRESHNESS)
        } else {
            destination.gets_partial_updates.then_some(CONFIG_FRESHNESS)
        };
        if freshness.is_some_and(|freshness| now > topic.described + freshness) {
            self.refresh_configs(key)?;
            topic = Arc::clone(&self.topics[key]);
        }
        if destination.gets_partial_updates && !topic.takes_partial_updates {
            let config = self.admin.config_for_partial_updates(&topic.name)?;
            topic = self.remember(key, Topic::new(topic.name.clone(), topic.partitions, Some(config)));
        }
        Ok(topic)
    }

    pub fn known(&self, destination: &Destination) -> Option<&Topic> {
        self.topics.get(destination.unique_name()).map(Arc::as_ref)
    }

    /// Finds or creates the collections' topics in a few requests, if many of them are new to this sink. Returns whether
    /// it has tried. A topic that it fails at is left to [`for_record`](Self::for_record), which says why.
    pub fn look_up_together<'d>(&mut self, destinations: impl Iterator<Item = &'d Arc<Destination>>) -> bool {
        let (mut latest, mut seen) = (None, HashSet::new());
        let changes = destinations.filter(|&it| latest.replace(Arc::as_ptr(it)) != Some(Arc::as_ptr(it)));
        let plain = changes.filter(|it| it.topic_use == TopicUse::Documents && it.contested.is_none());
        let names = plain.map(|it| it.topic.as_str());
        let new = Vec::from_iter(names.filter(|&name| !self.topics.contains_key(name) && seen.insert(name)));
        let is_worth_it =
            new.len() >= LEAST_TOPICS_TOGETHER && self.topics.len() + new.len() <= MAX_KNOWN_TOPICS;
        if is_worth_it
            && let Err(failure) = new.chunks(CONFIGS_PER_REQUEST).try_for_each(|it| self.look_up_all(it))
        {
            debug!("{}", failure.cause);
        }
        is_worth_it
    }

    fn look_up_all(&mut self, wanted: &[&str]) -> Result<()> {
        let counts = self.admin.ensure_event_topics(wanted)?;
        let found = Vec::from_iter(wanted.iter().copied().filter(|&name| counts.contains_key(name)));
        for (name, config) in found.iter().zip(self.admin.configs(&found)?).filter(|(_, it)| it.is_some()) {
            self.remember(name, Topic::new((*name).to_owned(), counts[*name], config));
        }
        Ok(())
    }

    /// Asks the brokers if the count that is known says so.
    pub fn lacks_partition(&self, topic: &Topic, partition: i32) -> Result<bool> {
        Ok(partition >= topic.partitions
            && self.admin.partitions(&topic.name)?.is_some_and(|count| partition >= count))
    }

    /// The topic of this name, which is created if it is missing.
    pub fn named(&mut self, name: &str) -> Result<Arc<Topic>> {
        match self.topics.get(name) {
            Some(topic) => Ok(Arc::clone(topic)),
            None => self.look_up(name, name, TopicAdmin::create_event_topic),
        }
    }

    /// The brokers' limit on a request, if they show it. The limit is read again before a record of `size` is rejected
    /// for exceeding it.
    ///
    /// A failure to read the limit does no harm: the broker then closes the connection on such a record, which is
    /// noticed too.
    pub fn request_limit(&mut self, size: usize) -> Option<usize> {
        self.request_limit
            .take_if(|(limit, read)| limit.is_some_and(|limit| size > limit) && read.elapsed() > FRESHNESS);
        self.request_limit
            .get_or_insert_with(|| (self.admin.request_limit().ok().flatten(), Instant::now()))
            .0
    }

    fn look_up(
        &mut self,
        key: &str,
        wanted: &str,
        create: impl FnOnce(&TopicAdmin, &str) -> Result<TopicSpec>,
    ) -> Result<Arc<Topic>> {
        let (name, partitions) = match self.admin.find(wanted)? {
            Some(found) => found,
            None => {
                let name = create(&self.admin, wanted)?.name;
                let partitions = self.admin.partitions(&name)?.ok_or_else(|| topic_gone(&name))?;
                (name, partitions)
            }
        };
        let config = self.admin.config(&name)?;
        if self.topics.len() >= MAX_KNOWN_TOPICS {
            self.topics.clear();
        }
        Ok(self.remember(key, Topic::new(name, partitions, config)))
    }

    fn remember(&mut self, key: &str, topic: Topic) -> Arc<Topic> {
        let topic = Arc::new(topic);
        self.topics.insert(key.to_owned(), Arc::clone(&topic));
        topic
    }

    /// A topic that is gone is forgotten, so its next record creates it again.
    fn refresh_partition_counts(&mut self) -> Result<()> {
        let began = Instant::now();
        if let Some(any) = self.topics.values().next() {
            let is_only = self.topics.values().all(|topic| topic.name == any.name);
            let counts = self.admin.partition_counts(is_only.then_some(&any.name))?;
            self.topics.retain(|_, topic| {
                counts.get(&topic.name).map(|&count| Arc::make_mut(topic).partitions = count).is_some()
            });
        }
        self.counts_expire = Instant::now() + FRESHNESS.max(began.elapsed() * TIME_PER_LISTING);
        Ok(())
    }

    /// Reads the settings of the topic under `key` again, and in the same request those of other topics that will soon
    /// be due.
    fn refresh_configs(&mut self, key: &str) -> Result<()> {
        let (own, others): (Vec<_>, Vec<_>) = self.topics.iter_mut().partition(|(other, _)| *other == key);
        let due = others.into_iter().filter(|(_, topic)| topic.described.elapsed() > CONFIG_FRESHNESS / 2);
        let topics =
            Vec::from_iter(own.into_iter().chain(due).map(|(_, topic)| topic).take(CONFIGS_PER_REQUEST));
        // Two keys can lead to one topic, and a request must not name it twice.
        let mut names = Vec::from_iter(topics.iter().map(|topic| topic.name.clone()));
        names.sort_unstable();
        names.dedup();
        let configs = self.admin.configs(&Vec::from_iter(names.iter().map(String::as_str)))?;
        let configs = HashMap::<_, _>::from_iter(names.into_iter().zip(configs));
        for topic in topics {
            *topic = Arc::new(Topic::new(topic.name.clone(), topic.partitions, configs[&topic.name].clone()));
        }
        Ok(())
    }
}

impl Topic {
    /// Only a record of an outbox has a timestamp of its own.
    #[inline]
    pub fn refuses_timestamp_of(&self, record: &Record) -> bool {
        let offset = || Some(record.extras.as_ref()?.timestamp? - unix_millis().cast_signed());
        offset().zip(self.timestamp_offsets.as_ref()).is_some_and(|(it, allowed)| !allowed.contains(&it))
    }

    fn new(name: String, partitions: i32, config: Option<TopicConfig>) -> Self {
        Self {
            name,
            partitions,
            record_limit: config.as_ref().and_then(|config| config.record_limit),
            timestamp_offsets: config.as_ref().and_then(|config| config.timestamp_offsets.clone()),
            takes_partial_updates: config.is_some_and(|config| !config.is_compacted()),
            described: Instant::now(),
        }
    }
}
