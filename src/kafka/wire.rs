//! A record as the broker sees it: its headers, and the size that a topic's limit applies to.

use rdkafka::message::{BorrowedMessage, Header, Headers, Message, OwnedHeaders};

use crate::event::EventId;
use crate::sink::{ConsumedRecord, Record};

pub const ID_HEADER: &str = "optail.id";
const OPERATION_HEADER: &str = "optail.op";
const NAMESPACE_HEADER: &str = "optail.ns";
const STREAM_HEADER: &str = "optail.stream";
const MOVED_HEADER: &str = "optail.moved";

/// The most that a produce request adds to its one batch: the names of the client, the transaction and the topic.
pub const REQUEST_OVERHEAD: usize = 1024;

const BATCH_HEADER_BYTES: usize = 61;
/// Attributes, the two deltas of a batch's first record, and the number of headers.
const FIXED_RECORD_BYTES: usize = 4;

fn header_fields<'a>(record: &'a Record, id: &'a [u8]) -> impl Iterator<Item = (&'a str, Option<&'a [u8]>)> {
    let (extras, namespace) = (record.extras.as_deref(), record.destination.namespace.as_bytes());
    let own = [
        (ID_HEADER, extras.and_then(|it| it.id.as_deref()).map_or(id, str::as_bytes)),
        (OPERATION_HEADER, record.operation.as_bytes()),
        (NAMESPACE_HEADER, namespace),
        (STREAM_HEADER, record.destination.stream.as_bytes()),
        (MOVED_HEADER, if record.is_moved { b"true" } else { b"" }),
    ];
    let own = own.into_iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (key, Some(value)));
    own.chain(extras.into_iter().flat_map(|it| &it.headers).map(|(key, value)| (&key[..], value.as_deref())))
}

pub fn headers(record: &Record) -> OwnedHeaders {
    let add = |headers: OwnedHeaders, (key, value)| headers.insert(Header { key, value });
    header_fields(record, &record.id.text()).fold(OwnedHeaders::new_with_capacity(4), add)
}

/// Those of the record's transaction and of its outbox, if it has any. Its dead letter has them too.
pub fn extra_headers(record: &Record) -> Option<OwnedHeaders> {
    let add = |all: OwnedHeaders, (key, value): &(String, Option<Vec<u8>>)| {
        all.insert(Header { key, value: value.as_ref() })
    };
    Some(record.extras.as_ref()?.headers.iter().fold(OwnedHeaders::new(), add))
}

/// The size of an uncompressed batch that holds this record alone.
pub fn size(record: &Record) -> usize {
    let id = record.id.text();
    let headers =
        header_fields(record, &id).flat_map(|(key, value)| [key.len(), value.map_or(0, <[u8]>::len)]);
    let fields: usize = headers.chain([record.key.len(), record.value.len()]).map(with_length).sum();
    BATCH_HEADER_BYTES + with_length(FIXED_RECORD_BYTES + fields)
}

/// A length is written as a zigzag varint.
fn with_length(bytes: usize) -> usize {
    bytes + (bytes * 2).max(1).ilog2() as usize / 7 + 1
}

pub fn header<'a>(message: &'a impl Message, name: &str) -> Option<&'a [u8]> {
    message.headers()?.iter().find(|header| header.key == name)?.value
}

pub fn consumed_record<'a>(message: &'a BorrowedMessage<'_>) -> ConsumedRecord<'a> {
    let mut record = ConsumedRecord {
        partition: message.partition(),
        offset: message.offset(),
        key: message.key().unwrap_or_default(),
        value: message.payload().unwrap_or_default(),
        ..ConsumedRecord::default()
    };
    for Header { key, value } in message.headers().into_iter().flat_map(Headers::iter) {
        match key {
            ID_HEADER => record.id = value.and_then(|id| EventId::parse(str::from_utf8(id).ok()?)),
            OPERATION_HEADER => record.operation = value,
            NAMESPACE_HEADER => record.namespace = value,
            STREAM_HEADER => record.stream = value,
            _ => {}
        }
    }
    record
}
