//! Finds the keys for the sweeps or the repairs that are due, on a thread of its own. A topic is read once for all the
//! sweeps of a round, however many collections share it.

use std::collections::{BTreeMap, VecDeque};

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;
use tracing::info;

use super::context::SweepContext;
use super::live_keys::{LiveKeys, RecordSorter};
use super::ownership::Ownership;
use super::repair;
use super::search::{Step, TopicSearch, applies};
use super::stale_keys::{StaleKey, StaleKeys};
use super::tail::TopicTail;
use super::topics::{TopicToRead, topics_of};
use crate::code::Code;
use crate::event::{Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::runtime::on_own_thread;
use crate::sink::{PublishedTopics, Route, TopicState};
use crate::state::{CollectionSelector, Job, Repair, Sweep, SweepCause};

/// It also keeps a lookup well within the size of a command.
const KEY_BYTES_AT_ONCE: usize = 1 << 20;
const MESSAGES_IN_FLIGHT: usize = 2;

pub enum Work {
    Sweeps(Vec<Sweep>),
    Repairs(Vec<Repair>),
}

pub enum Found {
    Keys(StaleKeys),
    /// All keys of this topic have been given.
    EndOfTopic(String),
    End,
}

/// The round begins once `committed` fires, which says that the topics have all that was published before. It stops when
/// the receiver is dropped.
pub fn start_round(
    context: SweepContext,
    work: Work,
    committed: oneshot::Receiver<()>,
) -> mpsc::Receiver<Result<Found>> {
    let (found, receiver) = mpsc::channel(MESSAGES_IN_FLIGHT);
    on_own_thread(move || async move {
        let all = async {
            drop(committed.await);
            if let Some(end) = context.overlap_ends {
                sleep_until(end).await;
            }
            let topics = context.read_back.reader()?;
            let round = Round { context: &context, topics: &*topics, found: &found };
            match &work {
                Work::Sweeps(sweeps) => round.sweep(sweeps).await,
                Work::Repairs(repairs) => round.repair(repairs).await,
            }
        };
        tokio::select! {
            biased;
            () = found.closed() => {}
            outcome = all => drop(found.send(outcome.map(|()| Found::End)).await),
        }
    });
    receiver
}

struct Round<'a> {
    context: &'a SweepContext,
    topics: &'a dyn PublishedTopics,
    found: &'a mpsc::Sender<Result<Found>>,
}

impl Round<'_> {
    async fn sweep(&self, sweeps: &[Sweep]) -> Result<()> {
        let (context, mut by_topic) = (self.context, BTreeMap::<String, (bool, Vec<Sweep>)>::new());
        for sweep in sweeps {
            let topics = context
                .faults
                .retrying(async || topics_of(&context.settings, &sweep.selector, self.topics))
                .await?;
            for TopicToRead { name, is_guess } in topics.into_iter().filter(|topic| topic.name > sweep.after)
            {
                let (is_only_guess, of_topic) = by_topic.entry(name).or_insert((true, Vec::new()));
                *is_only_guess &= is_guess;
                of_topic.push(sweep.clone());
            }
        }
        let ownership = Ownership::new(&context.settings, context.deployment.as_ref());
        for (name, (is_guess, sweeps)) in by_topic {
            let topic = TopicToRead { name, is_guess };
            self.sweep_topic(&topic, &sweeps, &ownership).await.map_err(|it| explain(&topic.name, it))?;
            self.send(Found::EndOfTopic(topic.name)).await;
        }
        Ok(())
    }

    async fn sweep_topic(
        &self,
        topic: &TopicToRead,
        sweeps: &[Sweep],
        ownership: &Ownership<'_>,
    ) -> Result<()> {
        let (context, name) = (self.context, &topic.name);
        let Some(state) =
            context.faults.retrying(async || self.state_if_worth_reading(topic, sweeps)).await?
        else {
            return Ok(());
        };
        info!(code = %Code::SweepStarted, topic = name, "reading topic {name} for keys that MongoDB no longer has");
        let read = async || {
            let mut search = TopicSearch::new(context, self.topics, sweeps, name, state);
            let mut sorter = RecordSorter::new()?;
            let read_to = self.topics.read_all(name, &mut |record| {
                if self.found.is_closed() { Err(abandoned()) } else { search.add(&record, &mut sorter) }
            })?;
            search.settle_ownership(ownership)?;
            Ok((search, sorter.sorted()?, read_to))
        };
        let (mut search, keys, read_to) = context.faults.retrying(read).await?;
        let is_shared = context.settings.may_share_topics() || search.has_other_writer;
        let tail = is_shared.then(|| TopicTail::follow(context.read_back.clone(), name.clone(), read_to));
        self.send_stale_keys(&mut search, keys, sweeps, state, OptionFuture::from(tail).await).await?;
        search.warn_of_skipped_keys();
        Ok(())
    }

    /// Most topics are spared the reading: those where a record tells of the drop, those that the snapshot was the first
    /// to write to, and those that only have a name like the stream's.
    fn state_if_worth_reading(&self, topic: &TopicToRead, sweeps: &[Sweep]) -> Result<Option<TopicState>> {
        let settings = &*self.context.settings;
        let Some(state) = self.topics.describe(&topic.name)? else { return Ok(None) };
        let route = |name: &str| Route::new(settings, Namespace::parse(name.as_bytes()));
        let (named, others): (Vec<_>, Vec<_>) =
            sweeps.iter().partition(|sweep| sweep.selector.name().is_some());
        if named
            .iter()
            .any(|it| it.selector.name().is_some_and(|name| applies(it, settings, &route(name), state)))
        {
            return Ok(Some(state));
        }
        let has_drop_records = !state.may_be_compacted && settings.tells_of_every_drop();
        let is_for_drop = |sweep: &Sweep| matches!(sweep.cause, SweepCause::Drop | SweepCause::Rename);
        let mut others = others.iter().filter(|sweep| !(is_for_drop(sweep) && has_drop_records));
        let Some(fresh_from) = others.clone().map(|sweep| sweep.fresh_from()).max() else { return Ok(None) };

        // Added partitions are followed by a request for a snapshot, and leave even the newest records misplaced.
        let is_requested = others.any(|sweep| matches!(sweep.selector, CollectionSelector::Matching(_)));
        let (mut may_be_stale, mut is_confirmed) = (is_requested, !topic.is_guess);
        topic.read_first(self.topics, &mut |record| {
            may_be_stale |= record.stream != Some(settings.name.as_bytes()) || record.id < Some(fresh_from);
            is_confirmed |= TopicToRead::is_confirmed_by(&record, settings);
            Ok(())
        })?;
        Ok((may_be_stale && is_confirmed).then_some(state))
    }

    async fn send_stale_keys(
        &self,
        search: &mut TopicSearch<'_>,
        mut keys: LiveKeys,
        sweeps: &[Sweep],
        state: TopicState,
        tail: Option<TopicTail>,
    ) -> Result<()> {
        let (mut by_step, mut bytes, mut earliest) = (BTreeMap::<Step, VecDeque<StaleKey>>::new(), 0, None);
        loop {
            let next = search.next_stale(&mut keys)?;
            let is_last = next.is_none() || self.found.is_closed();
            for (step, key) in next.into_iter().flatten() {
                bytes += key.bytes();
                by_step.entry(step).or_default().push_back(key);
            }
            if is_last || bytes >= KEY_BYTES_AT_ONCE {
                for (step, keys) in std::mem::take(&mut by_step) {
                    let (Step::Restore(collection) | Step::Sweep(collection)) = step;
                    let earliest = match earliest {
                        Some(known) => known,
                        None => *earliest.insert(self.earliest_lookup(sweeps).await?),
                    };
                    let ((collection, schemas), partitions) =
                        (search.collection(collection), state.partitions);
                    self.send(Found::Keys(StaleKeys {
                        collection,
                        partitions,
                        schemas,
                        keys,
                        publishes_documents: matches!(step, Step::Restore(_)),
                        earliest,
                        tail: tail.clone(),
                    }))
                    .await;
                }
                bytes = 0;
            }
            if is_last {
                return Ok(());
            }
        }
    }

    async fn repair(&self, repairs: &[Repair]) -> Result<()> {
        let earliest = self.earliest_lookup(&[]).await?;
        for repair in repairs {
            if let Some(keys) = repair::keys_of(repair, self.context, self.topics, earliest).await? {
                self.send(Found::Keys(keys)).await;
            }
        }
        Ok(())
    }

    /// The deployment's last write, once every shard has carried out the renames that these sweeps follow.
    async fn earliest_lookup(&self, sweeps: &[Sweep]) -> Result<Timestamp> {
        let (context, mut time) = (self.context, Timestamp::ZERO);
        let renames = sweeps.iter().filter_map(Sweep::rename).filter(|_| context.collections.is_sharded());
        for job in renames.map(Job::after_rename).map(Some).chain([None]) {
            time = context
                .faults
                .retrying(async || context.collections.list(job.as_ref(), Timestamp::ZERO).await)
                .await?
                .time;
        }
        Ok(time)
    }

    /// If the receiver has gone, the round ends at its next step.
    async fn send(&self, found: Found) {
        drop(self.found.send(Ok(found)).await);
    }
}

fn abandoned() -> Failure {
    Failure::transient(
        Code::SweepStalled,
        "the sweep was interrupted",
        "look for an earlier error in the log",
    )
}

/// Nobody asked for the sweep, and the principal may never have had to read an event topic before.
fn explain(topic: &str, failure: Failure) -> Failure {
    if failure.code != Code::KafkaUnauthorized {
        return failure;
    }
    Failure {
        cause: format!("topic {topic} may hold documents that MongoDB no longer has, but {}", failure.cause),
        fix: format!(
            "add an ACL that allows Read on topic {topic}, and restart; the sweep stays owed, and nothing is lost"
        ),
        ..failure.with_topic(topic)
    }
}
