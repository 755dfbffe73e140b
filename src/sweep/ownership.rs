//! Decides whose a record is, so that nothing is deleted which another stream or program has written.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::Value;

use crate::config::{Format, Settings};
use crate::consumer;
use crate::failure::Result;
use crate::format::{avro, debezium};
use crate::sink::{ConsumedRecord, PublishedTopics, Route};
use crate::state::{Checkpoint, SetIdentity};

/// Who wrote a record. The names are those of its collection.
#[derive(Debug, PartialEq, Eq)]
pub enum Writer<'a> {
    /// This stream, or the Debezium connector that it has replaced.
    Own {
        name: Cow<'a, [u8]>,
        is_delete: bool,
    },
    /// The first release of optail, whose records do not name their stream.
    Unnamed {
        name: &'a [u8],
        is_delete: bool,
    },
    OtherStream {
        name: Cow<'a, [u8]>,
    },
    /// Another program.
    Unknown,
}

/// The fields of Debezium's envelope that say where a record comes from.
#[derive(Deserialize)]
struct Envelope {
    /// With a schema, the other fields are in here.
    payload: Option<Box<Envelope>>,
    source: Option<EnvelopeSource>,
    op: Option<String>,
}

#[derive(Deserialize)]
struct EnvelopeSource {
    name: String,
    db: String,
    collection: String,
}

impl<'a> Writer<'a> {
    pub fn of(record: &ConsumedRecord<'a>, settings: &Settings) -> Self {
        let is_delete = record.is_delete();
        match (record.stream, record.namespace) {
            (Some(stream), Some(name)) if stream == settings.name.as_bytes() => {
                Self::Own { name: name.into(), is_delete }
            }
            (Some(_), Some(name)) => Self::OtherStream { name: name.into() },
            (_, name) => (settings.format == Format::Debezium)
                .then(|| Self::of_envelope(record.value, &settings.name))
                .flatten()
                .unwrap_or(name.map_or(Self::Unknown, |name| Self::Unnamed { name, is_delete })),
        }
    }

    /// The record's collection, if the record may be this stream's.
    pub fn own_collection(&self) -> Option<&[u8]> {
        match self {
            Self::Own { name, .. } => Some(name),
            Self::Unnamed { name, .. } => Some(name),
            Self::OtherStream { .. } | Self::Unknown => None,
        }
    }

    /// Debezium's format names its connector, and a stream that takes a connector's place has the same name.
    fn of_envelope(value: &[u8], stream: &str) -> Option<Self> {
        static AVRO_SCHEMA: LazyLock<Value> =
            LazyLock::new(|| avro::from_connect(&debezium::value_schema("")));
        let mut outer: Envelope = match avro::split_header(value) {
            Some((_, datum)) => serde_json::from_value(avro::read_datum(datum, &AVRO_SCHEMA)?).ok()?,
            None => serde_json::from_slice(value).ok()?,
        };
        let Envelope { source, op, .. } = outer.payload.take().map_or(outer, |payload| *payload);
        let EnvelopeSource { name: connector, db, collection } = source?;
        let name = format!("{db}.{collection}").into_bytes().into();
        Some(if connector == stream {
            Self::Own { name, is_delete: op? == "d" }
        } else {
            Self::OtherStream { name }
        })
    }
}

/// The collection that a `rename` event replaces. The record's header has only the source.
pub fn rename_target(event: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Rename {
        to: consumer::Namespace,
    }
    let Rename { to } = serde_json::from_slice(event).ok()?;
    Some(format!("{}.{}", to.db, to.coll?))
}

/// Decides whether the records that do not name their stream are this stream's.
pub struct Ownership<'a> {
    settings: &'a Settings,
    deployment: Option<&'a SetIdentity>,
    /// It is read only if a topic's name does not settle the question.
    other_streams: OnceCell<Vec<(String, Option<Checkpoint>)>>,
}

impl<'a> Ownership<'a> {
    pub fn new(settings: &'a Settings, deployment: Option<&'a SetIdentity>) -> Self {
        Self { settings, deployment, other_streams: OnceCell::new() }
    }

    /// Another stream that may have written this collection's unnamed records, as a log line shows it.
    /// `has_other_stream` says that the topic has a record of that collection which names another stream.
    pub fn other_writer(
        &self,
        topics: &dyn PublishedTopics,
        route: &Route,
        has_other_stream: bool,
    ) -> Result<Option<String>> {
        if route.plan.topic.as_ref().unwrap_or(&self.settings.topics.template).has_stream_name() {
            return Ok(None);
        }
        if has_other_stream {
            return Ok(Some("another stream, which also writes that collection there".to_owned()));
        }
        if self.other_streams.get().is_none() {
            _ = self.other_streams.set(topics.other_streams()?);
        }
        let mut others = self.other_streams.get().into_iter().flatten();
        let other =
            others.find(|(_, it)| it.as_ref().is_none_or(|checkpoint| self.may_write(checkpoint, route)));
        Ok(other.map(|(name, _)| format!("the stream {name:?}")))
    }

    /// A stream of the same deployment has the same documents, so a key that is stale for one is stale for both. The
    /// first release does not store where it publishes.
    fn may_write(&self, other: &Checkpoint, route: &Route) -> bool {
        let is_same =
            other.deployment().zip(self.deployment).is_some_and(|(other, own)| other.is_same_as(own));
        let namespace = route.namespace();
        let has_topic = |template: &str| {
            template
                .parse()
                .is_ok_and(|it| self.settings.topics.topic(namespace, Some(&it)) == route.destination.topic)
        };
        !is_same && other.scope().is_none_or(|scope| scope.output.topic_of(namespace).is_some_and(has_topic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::settings;

    #[test]
    fn a_record_belongs_to_the_stream_that_its_header_or_its_envelope_names() {
        let settings = settings(&["--name", "shop", "--format", "debezium"]);
        let envelope = |name: &str, op: &str| {
            format!(
                r#"{{"schema":{{}},"payload":{{"source":{{"name":"{name}","db":"a","collection":"b"}},"op":"{op}"}}}}"#
            )
        };
        let name = || Cow::from(&b"a.b"[..]);
        let (ours, theirs) = (envelope("shop", "d"), envelope("crm", "c"));
        for (stream, namespace, value, writer) in [
            (Some("shop"), Some("a.b"), "{}", Writer::Own { name: name(), is_delete: false }),
            (Some("crm"), Some("a.b"), &*ours, Writer::OtherStream { name: name() }),
            (None, None, &*ours, Writer::Own { name: name(), is_delete: true }),
            (None, Some("a.b"), &*theirs, Writer::OtherStream { name: name() }),
            (None, Some("a.b"), "", Writer::Unnamed { name: b"a.b", is_delete: true }),
            (None, None, "{}", Writer::Unknown),
        ] {
            let (stream, namespace) = (stream.map(str::as_bytes), namespace.map(str::as_bytes));
            let record = ConsumedRecord { stream, namespace, value: value.as_bytes(), ..Default::default() };
            assert_eq!(Writer::of(&record, &settings), writer, "{value}");
        }
    }
}
