//! All that one session, or one command, knows of schemas.
//!
//! A schema's id is among the bytes of a key, and so chooses its partition. A subject's latest version is therefore used
//! whenever it has the right layout, even if another program has registered it in its own words.

use std::collections::HashMap;
use std::sync::Mutex;

use serde_json::Value;
use tracing::warn;

use super::growth::visible;
use super::registry::{Registration, Registry};
use super::store::SchemaStore;
use crate::code::Code;
use crate::config::{Format, Framing, Settings};
use crate::failure::{Failure, Result};
use crate::format::avro::{self, SchemaId};
use crate::format::connect::{Schemas, Wrapper};
use crate::format::metadata::{MetadataFormat, MetadataKind};
use crate::format::row::{self, RowEncoding, RowSchema, RowWriter};
use crate::format::{KeySchema, RecordSchemas, ValueSchema, debezium};
use crate::runtime::locked;
use crate::sink::{Access, ReadBack, Route};
use crate::store::SchemaFile;

const MAX_KNOWN_TOPICS: usize = 100_000;

/// An id that no record has.
const UNREGISTERED: SchemaId = SchemaId::MAX;

/// The methods block, unless the format needs no schemas.
pub struct SchemaCatalog {
    access: Access,
    has_rows: bool,
    /// That of rows, unless there is a registry.
    json_encoding: RowEncoding,
    rows_name_their_collection: bool,
    store: Mutex<SchemaStore>,
    registry: Option<Registry>,
    /// By the unique name of the topic.
    key_ids: Mutex<HashMap<String, SchemaId>>,
}

/// A subject, with the schema that it needs.
pub struct Subject {
    pub name: String,
    pub schema: Value,
}

impl SchemaCatalog {
    pub fn new(settings: &Settings, output: Option<&dyn ReadBack>, access: Access) -> Self {
        let (has_rows, registry) =
            (settings.format == Format::Row, settings.registry.clone().map(Registry::new));
        let log =
            output.filter(|_| has_rows || registry.is_some()).and_then(|output| output.schema_log(access));
        let json_encoding = match settings.schemas.wraps(Schemas::Value) {
            true => RowEncoding::ConnectJson { is_for_stdout: settings.framing() == Framing::Lines },
            false => RowEncoding::PlainJson,
        };
        Self {
            store: Mutex::new(SchemaStore::new(
                log,
                SchemaFile::new(&settings.state_dir, &settings.name),
                access,
            )),
            rows_name_their_collection: settings.rows_name_their_collection(),
            key_ids: Mutex::default(),
            access,
            has_rows,
            json_encoding,
            registry,
        }
    }

    pub fn registry(&self) -> Option<&Registry> {
        self.registry.as_ref()
    }

    /// Fails if the stored schemas cannot be read.
    pub fn open(&self) -> Result<()> {
        if self.has_rows { locked(&self.store).open().map(drop) } else { Ok(()) }
    }

    /// The topic that the collection's records go to.
    pub fn topic_of(&self, route: &Route) -> Result<String> {
        match &mut locked(&self.store).log {
            Some(log) => log.topic_of(&route.destination),
            None => Ok(route.destination.topic.clone()),
        }
    }

    /// `None` unless the format is rows, and the topic has a schema.
    pub fn stored(&self, route: &Route) -> Result<Option<RowSchema>> {
        if self.has_rows { locked(&self.store).get(route.destination.unique_name()) } else { Ok(None) }
    }

    /// The stored schema, after it has taken on the registry's columns. Those may be an earlier stream's, or may have been
    /// registered by hand, and the registry would refuse other types for them.
    pub fn current(&self, route: &Route) -> Result<Option<RowSchema>> {
        let Some(registry) = self.registry.as_ref().filter(|_| self.has_rows) else {
            return self.stored(route);
        };
        match latest_rows(registry, &value_subject(&self.topic_of(route)?))? {
            Some((registered, _)) => self.extend(route, &registered).map(Some),
            None => self.stored(route),
        }
    }

    /// See [`SchemaStore::extend`].
    pub fn extend(&self, route: &Route, wanted: &RowSchema) -> Result<RowSchema> {
        locked(&self.store).extend(route.destination.unique_name(), wanted)
    }

    /// What the collection's keys are written with. With read-only access, its id may be [`UNREGISTERED`].
    pub fn key_schema(&self, route: &Route) -> Result<KeySchema> {
        Ok(KeySchema { id: self.key_id(route)?, ids: self.stored(route)?.unwrap_or_default().ids })
    }

    /// The schema and the encoding that the stream writes the collection's rows with. `None` if it has written none. The
    /// encoding of Avro has no real id.
    pub fn published_rows(&self, route: &Route) -> Result<Option<(RowSchema, RowEncoding)>> {
        let Some(stored) = self.stored(route)? else { return Ok(None) };
        let Some(registry) = &self.registry else {
            return Ok(Some((visible(&route.plan, &stored), self.json_encoding)));
        };
        let subject = self.value_subject(route, &stored)?;
        let latest = match registry.find(&subject.name, &subject.schema)? {
            Some(_) => None,
            None => latest_rows(registry, &subject.name)?,
        };
        let schema = latest
            .map_or_else(|| visible(&route.plan, &stored), |(it, _)| RowSchema { ids: stored.ids, ..it });
        Ok(Some((schema, RowEncoding::Avro(UNREGISTERED))))
    }

    /// A row's delete is a tombstone, which needs only the key's schema.
    pub fn schemas_for_deletes(&self, route: &Route) -> Result<RecordSchemas> {
        match self.has_rows {
            true => Ok(RecordSchemas { key: self.key_schema(route)?, value: ValueSchema::None }),
            false => self.record_schemas(route, &RowSchema::default()),
        }
    }

    /// Registers what is missing. `stored` is for rows.
    pub fn record_schemas(&self, route: &Route, stored: &RowSchema) -> Result<RecordSchemas> {
        let (key, schema) =
            (KeySchema { id: self.key_id(route)?, ids: stored.ids }, visible(&route.plan, stored));
        let writer = |schema: &RowSchema, encoding| {
            let namespace = self.rows_name_their_collection.then_some(&route.destination.namespace[..]);
            let writer =
                RowWriter::new(schema, &route.plan.shape, &route.destination.topic, namespace, encoding);
            ValueSchema::Row(Box::new(writer))
        };
        let Some(registry) = &self.registry else {
            return Ok(RecordSchemas { key, value: writer(&schema, self.json_encoding) });
        };
        let subject = self.value_subject(route, stored)?;
        let value = match find_or_register(registry, &subject)? {
            Registration::Done(id) if self.has_rows => writer(&schema, RowEncoding::Avro(id)),
            Registration::Done(id) => ValueSchema::Envelope(id),
            Registration::Forbidden(reason) => {
                let failure = not_registered(route, &subject.name, &reason);
                let latest = latest_rows(registry, &subject.name)?.filter(|_| self.has_rows);
                let Some((registered, id)) = latest else { return Err(failure) };
                warn!(
                    code = %failure.code,
                    ns = route.destination.namespace,
                    "{}. Its latest version is used, and the fields that it lacks go to _rest; for their columns, {}",
                    failure.cause,
                    failure.fix
                );
                writer(&RowSchema { ids: stored.ids, ..registered }, RowEncoding::Avro(id))
            }
        };
        Ok(RecordSchemas { key, value })
    }

    /// Registers what is missing.
    pub fn metadata_format(
        &self,
        settings: &Settings,
        kind: MetadataKind,
        topic: &str,
    ) -> Result<MetadataFormat> {
        let [key, value] = kind.schemas();
        let Some(registry) = &self.registry else {
            let wrapper = |part, schema| Wrapper::new(settings.schemas.wraps(part), || schema);
            return Ok(match settings.format {
                Format::ChangeEvent => MetadataFormat::ChangeEvent(settings.json),
                _ => MetadataFormat::Json([wrapper(Schemas::Key, key), wrapper(Schemas::Value, value)]),
            });
        };
        let register = |name, schema: Value| {
            let subject = Subject { name, schema: avro::from_connect(&schema) };
            match find_or_register(registry, &subject)? {
                Registration::Done(id) => Ok((id, schema)),
                Registration::Forbidden(reason) => Err(Failure::fatal(
                    Code::SchemaNotRegistered,
                    format!(
                        "subject {} lacks its schema, which this account may not register: {reason}",
                        subject.name
                    ),
                    format!(
                        "let the account register schemas; or register this one, and restart: {}",
                        subject.schema
                    ),
                )),
            }
        };
        Ok(MetadataFormat::Avro([
            register(format!("{topic}-key"), key)?,
            register(value_subject(topic), value)?,
        ]))
    }

    /// The key's subject and then the value's. `stored` is for rows.
    pub fn subjects(&self, route: &Route, stored: &RowSchema) -> Result<Vec<Subject>> {
        Ok(self.key_subject(route)?.into_iter().chain([self.value_subject(route, stored)?]).collect())
    }

    /// `None` for a format that has no schemas.
    fn key_subject(&self, route: &Route) -> Result<Option<Subject>> {
        let topic = self.topic_of(route)?;
        Ok(route.key.avro_schema(&topic).map(|schema| Subject { name: format!("{topic}-key"), schema }))
    }

    fn value_subject(&self, route: &Route, stored: &RowSchema) -> Result<Subject> {
        let topic = self.topic_of(route)?;
        let schema = match self.has_rows {
            true => row::avro_schema(&visible(&route.plan, stored), &topic),
            false => avro::from_connect(&debezium::value_schema(&topic)),
        };
        Ok(Subject { name: value_subject(&topic), schema })
    }

    fn key_id(&self, route: &Route) -> Result<Option<SchemaId>> {
        let (Some(registry), name) = (&self.registry, route.destination.unique_name()) else {
            return Ok(None);
        };
        if let Some(&known) = locked(&self.key_ids).get(name) {
            return Ok(Some(known));
        }
        let Some(subject) = self.key_subject(route)? else { return Ok(None) };
        if self.access == Access::ReadOnly {
            return registry.find(&subject.name, &subject.schema).map(|id| id.or(Some(UNREGISTERED)));
        }
        let id = match find_or_register(registry, &subject)? {
            Registration::Done(id) => id,
            Registration::Forbidden(reason) => return Err(not_registered(route, &subject.name, &reason)),
        };
        let mut known = locked(&self.key_ids);
        if known.len() >= MAX_KNOWN_TOPICS {
            known.clear();
        }
        Ok(Some(*known.entry(name.to_owned()).or_insert(id)))
    }
}

fn value_subject(topic: &str) -> String {
    format!("{topic}-value")
}

/// `None` unless the subject's latest version is a schema of rows.
fn latest_rows(registry: &Registry, subject: &str) -> Result<Option<(RowSchema, SchemaId)>> {
    Ok(registry.latest(subject)?.and_then(|latest| Some((row::from_avro_schema(&latest.schema)?, latest.id))))
}

fn find_or_register(registry: &Registry, Subject { name, schema }: &Subject) -> Result<Registration> {
    registry
        .find(name, schema)?
        .map_or_else(|| registry.register(name, schema), |id| Ok(Registration::Done(id)))
}

fn not_registered(route: &Route, subject: &str, reason: &str) -> Failure {
    Failure::fatal(
        Code::SchemaNotRegistered,
        format!(
            "subject {subject} lacks the schema of {}, which this account may not register: {reason}",
            route.namespace()
        ),
        "register what `optail schema NS --avro` prints, and restart; or let the account register schemas",
    )
    .with_ns(&*route.destination.namespace)
}
