//! Gathers formatted events into batches: lines for stdout, keyed and routed records for Kafka.

use std::collections::HashMap;
use std::sync::Arc;

use tracing::warn;

use crate::admin::Progress;
use crate::event::{Change, Event, Namespace};
use crate::format::{Json, JsonMode, change_event, key};
use crate::raw::Malformed;
use crate::route::{Filter, Topics};
use crate::sink::{Destination, Record, Records};

/// Small enough to be still in the CPU's cache when the sink takes it.
const BATCH_BYTES: usize = 512 << 10;
const MAX_KNOWN_NAMESPACES: usize = 10_000;

#[must_use]
#[derive(PartialEq, Eq)]
pub enum Encoded {
    Added,
    /// Nothing was added: take the batch, and offer the event again.
    NeedsNewBatch,
}

pub struct Encoder<'a> {
    mode: JsonMode,
    /// `None` for stdout.
    router: Option<Router>,
    records: Records,
    progress: &'a Progress,
}

impl<'a> Encoder<'a> {
    pub fn new(mode: JsonMode, topics: Option<Topics>, progress: &'a Progress) -> Self {
        let router = topics.map(|topics| Router { topics, known: HashMap::new(), name: Vec::new() });
        Self { mode, router, records: Records::default(), progress }
    }

    pub fn take(&mut self) -> Records {
        // A full batch is likely to be followed by another. A trickle of events gets small buffers.
        let capacity =
            if self.records.bytes.len() >= BATCH_BYTES { BATCH_BYTES + BATCH_BYTES / 8 } else { 0 };
        std::mem::replace(
            &mut self.records,
            Records { bytes: Vec::with_capacity(capacity), ..Records::default() },
        )
    }

    /// After an error the batch holds the events before this one, and no part of it.
    #[inline]
    pub fn encode(&mut self, event: &Event<'_>, filter: &Filter) -> Result<Encoded, Malformed> {
        let start = self.records.bytes.len();
        if start >= BATCH_BYTES {
            return Ok(Encoded::NeedsNewBatch);
        }
        let encoded = self.append(event, filter);
        match encoded {
            Ok(Encoded::Added) => self.records.events += 1,
            _ => self.records.bytes.truncate(start),
        }
        encoded
    }

    #[inline]
    fn append(&mut self, event: &Event<'_>, filter: &Filter) -> Result<Encoded, Malformed> {
        let Records { bytes, index, .. } = &mut self.records;
        let start = bytes.len();
        let mut json = Json::new(bytes, self.mode);
        change_event::write(&mut json, event)?;
        let repaired_text = json.repaired_text();

        if let Some(router) = &mut self.router {
            let value = start..bytes.len();
            key::write(bytes, event)?;
            if start > 0 && bytes.len() - start >= Record::LARGE {
                return Ok(Encoded::NeedsNewBatch);
            }
            let record = Record {
                id: event.id,
                operation: event.change.operation(),
                destination: router.destination(event.namespace),
                broadcast: event.change.key().is_none(),
                key: value.end..bytes.len(),
                value,
            };
            match event.change {
                Change::Rename { to, .. } => {
                    index.extend(router.renames(record, [event.namespace, to], filter))
                }
                _ => index.push(record),
            }
        } else {
            bytes.push(b'\n');
        }
        if repaired_text {
            self.report_repair(event)?;
        }
        Ok(Encoded::Added)
    }

    #[cold]
    fn report_repair(&self, event: &Event<'_>) -> Result<(), Malformed> {
        let mut document_key = Vec::new();
        key::write(&mut document_key, event)?;
        let total = self.progress.repaired_events.add(1);
        warn!(
            "invalid UTF-8 in {} of {} was replaced with U+FFFD (event {}; such events so far: {total})",
            key::abridged(&document_key),
            event.namespace,
            event.id
        );
        Ok(())
    }
}

struct Router {
    topics: Topics,
    known: HashMap<Vec<u8>, Arc<Destination>>,
    name: Vec<u8>,
}

impl Router {
    fn destination(&mut self, namespace: Namespace<'_>) -> Arc<Destination> {
        self.name.clear();
        namespace.write_full_name(&mut self.name);
        if let Some(known) = self.known.get(&self.name) {
            return Arc::clone(known);
        }
        if self.known.len() >= MAX_KNOWN_NAMESPACES {
            self.known.clear();
        }
        let destination =
            Arc::new(Destination { topic: self.topics.topic(namespace), namespace: namespace.full_name() });
        self.known.insert(self.name.clone(), Arc::clone(&destination));
        destination
    }

    /// A rename empties one collection and replaces another, so the topic of each that is watched gets it.
    fn renames(
        &self,
        record: Record,
        ends: [Namespace<'_>; 2],
        filter: &Filter,
    ) -> impl Iterator<Item = Record> {
        let mut topics: Vec<_> =
            ends.into_iter().filter(|end| filter.watches(*end)).map(|end| self.topics.topic(end)).collect();
        topics.dedup();
        topics.into_iter().map(move |topic| {
            let destination =
                Arc::new(Destination { topic, namespace: record.destination.namespace.clone() });
            Record { destination, ..record.clone() }
        })
    }
}
