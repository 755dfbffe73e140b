//! Debezium's records as Kafka Connect's Avro converters write them. The fields are in the order of `schema.rs`.

use super::java_json::{JavaJson, Style};
use super::source::{SourceFields, VERSION, op_of};
use crate::event::{Change, Event, Images, Namespace, TransactionPlace, UpdateDescription};
use crate::format::avro::Avro;
use crate::raw::{Document, Malformed, Value};

/// The parts that are the same in all the values of one collection.
pub struct AvroEnvelope {
    stream_name: String,
    db: Vec<u8>,
    collection: Vec<u8>,
}

impl AvroEnvelope {
    pub fn new(stream_name: &str, Namespace { db, coll }: Namespace<'_>) -> Self {
        Self {
            stream_name: stream_name.to_owned(),
            db: db.to_vec(),
            collection: coll.unwrap_or_default().to_vec(),
        }
    }

    pub fn write(
        &self,
        avro: &mut Avro<'_>,
        event: &Event<'_>,
        images: Images<'_>,
        place: Option<&TransactionPlace>,
        now_millis: u64,
    ) -> Result<(), Malformed> {
        document(avro, images.before)?;
        document(avro, event.change.document().or(images.after))?;
        match &event.change {
            Change::Update { description, .. } => update_description(avro, description)?,
            _ => avro.presence(false),
        }
        self.source(avro, SourceFields::of(event))?;
        avro.presence(true);
        avro.text(&[op_of(event)]);
        avro.optional_long(Some(now_millis.cast_signed()));
        avro.presence(place.is_some());
        if let Some(TransactionPlace { id, total_order, collection_order }) = place {
            avro.text(id.as_bytes());
            avro.long(total_order.cast_signed());
            avro.long(collection_order.cast_signed());
        }
        Ok(())
    }

    fn source(&self, avro: &mut Avro<'_>, source: SourceFields<'_>) -> Result<(), Malformed> {
        let [millis, micros, nanos] = source.times;
        [VERSION, "mongodb", &self.stream_name].iter().for_each(|text| avro.text(text.as_bytes()));
        avro.long(millis);
        // `snapshot` has a default, so its string is the union's first branch.
        avro.long(0);
        avro.text(if source.is_snapshot { b"true" } else { b"false" });
        avro.text(&self.db);
        // The `sequence`.
        avro.presence(false);
        avro.optional_long(Some(micros));
        avro.optional_long(Some(nanos));
        avro.text(&self.collection);
        avro.long(source.ord.cast_signed().into());
        document(avro, source.session)?;
        avro.optional_long(source.transaction_number);
        avro.optional_long(source.wall_millis);
        Ok(())
    }
}

pub fn write_avro_key(avro: &mut Avro<'_>, id: Value<'_>) -> Result<(), Malformed> {
    json_text(avro, Style::Key, |java| java.value(id))
}

fn json_text(
    avro: &mut Avro<'_>,
    style: Style,
    write: impl FnOnce(&mut JavaJson<'_, false>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    avro.repaired_text |= avro.text_with(|out| {
        let mut java = JavaJson::new(out, style);
        write(&mut java).map(|()| java.repaired_text)
    })?;
    Ok(())
}

fn document(avro: &mut Avro<'_>, document: Option<Document<'_>>) -> Result<(), Malformed> {
    avro.presence(document.is_some());
    document
        .map_or(Ok(()), |document| json_text(avro, Style::Document, |java| java.fields(document.fields())))
}

fn update_description(avro: &mut Avro<'_>, update: &UpdateDescription<'_>) -> Result<(), Malformed> {
    avro.presence(true);
    array(avro, Some(update.removed()), |avro, path| avro.text(path));
    avro.presence(true);
    json_text(avro, Style::UpdatedFields, |java| java.fields(update.updated().map(Ok)))?;
    array(avro, update.truncated(), |avro, (path, length)| {
        avro.text(path);
        avro.long(length.into());
    });
    Ok(())
}

/// An empty array is null.
fn array<T>(
    avro: &mut Avro<'_>,
    items: Option<impl ExactSizeIterator<Item = T>>,
    write: impl Fn(&mut Avro<'_>, T),
) {
    let items = items.filter(|items| items.len() > 0);
    avro.presence(items.is_some());
    if let Some(items) = items {
        avro.long(items.len() as i64);
        items.for_each(|item| write(avro, item));
        avro.long(0);
    }
}
