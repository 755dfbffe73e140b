use std::sync::Arc;

use super::records::{Destination, Extras, Record, Records};
use crate::config::{Framing, Settings};
use crate::event::EventId;
use crate::format::metadata::{Metadata, MetadataFormat};
use crate::route::Placement;

/// Where the ends of transactions go, or the heartbeats, and in which form.
pub struct MetadataRoute {
    /// `None` for stdout.
    destination: Option<Arc<Destination>>,
    format: MetadataFormat,
}

impl MetadataRoute {
    pub fn new(settings: &Settings, topic: String, format: MetadataFormat) -> Self {
        let is_keyed = settings.framing() == Framing::Keyed;
        Self { destination: is_keyed.then(|| Arc::new(Destination::other(&settings.name, topic))), format }
    }

    /// A failure of the record is blamed on `event`.
    pub fn append(&self, records: &mut Records, metadata: Metadata, event: EventId, placement: Placement) {
        let start = records.bytes.len();
        self.format.write_value(&mut records.bytes, &metadata);
        let Some(destination) = &self.destination else { return records.bytes.push(b'\n') };
        let value = start..records.bytes.len();
        self.format.write_key(&mut records.bytes, &metadata);
        records.index.push(Record {
            id: event,
            operation: metadata.operation,
            destination: Arc::clone(destination),
            placement,
            is_moved: false,
            key: value.end..records.bytes.len(),
            value,
            extras: Some(Arc::new(Extras { id: Some(metadata.id), ..Extras::default() })),
        });
    }
}
