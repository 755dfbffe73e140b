//! [`SchemaLog`] on real brokers.

use std::collections::HashMap;

use tokio::runtime::Handle;

use super::admin::TopicAdmin;
use super::owners::TopicOwners;
use crate::config::KafkaSettings;
use crate::failure::Result;
use crate::format::row::RowSchema;
use crate::kafka::checkpoint::{CheckpointTopic, Isolation, TopicConsumer, apply_schema, schema_record};
use crate::kafka::client::Clients;
use crate::sink::{Access, Destination, SchemaLog};

pub struct KafkaSchemaLog {
    clients: Clients,
    access: Access,
    admin: Option<TopicAdmin>,
    owners: TopicOwners,
    reader: Option<TopicConsumer>,
    next_offset: i64,
    schemas: HashMap<String, RowSchema>,
}

impl KafkaSchemaLog {
    pub fn new(settings: KafkaSettings, access: Access) -> Self {
        let owners =
            if access == Access::ReadOnly { TopicOwners::read_only() } else { TopicOwners::default() };
        let clients = Clients::new(settings);
        Self { clients, access, admin: None, owners, reader: None, next_offset: 0, schemas: HashMap::new() }
    }
}

impl SchemaLog for KafkaSchemaLog {
    fn catch_up(&mut self) -> Result<()> {
        let (topic, name) = (CheckpointTopic::new(&self.clients), &self.clients.settings.checkpoint_topic);
        let reader = match &mut self.reader {
            Some(reader) => reader,
            // A command may ask before the stream has run.
            None if self.access == Access::ReadOnly
                && admin(&mut self.admin, &self.clients)?.partitions(name)?.is_none() =>
            {
                return Ok(());
            }
            // Schemas are written outside transactions, so an open one need not hold this up.
            unopened => unopened.insert(topic.reader(Isolation::Uncommitted)?),
        };
        let mut applied = Ok(());
        let end = topic.read_from(reader, self.next_offset, |record| {
            if applied.is_ok() {
                applied = apply_schema(&mut self.schemas, record);
            }
        })?;
        applied.map(|()| self.next_offset = end)
    }

    fn schema(&self, name: &str) -> Option<&RowSchema> {
        self.schemas.get(name)
    }

    fn append(&mut self, additions: &[(&str, RowSchema)]) -> Result<()> {
        let records =
            Vec::from_iter(additions.iter().map(|(name, additions)| schema_record(name, additions)));
        CheckpointTopic::new(&self.clients).append_all(&records)
    }

    fn topic_of(&mut self, destination: &Destination) -> Result<String> {
        let admin = admin(&mut self.admin, &self.clients)?;
        let wanted = self.owners.topic_of(admin, destination)?;
        match admin.find(&wanted)? {
            Some((name, _)) => Ok(name),
            None if self.access == Access::ReadOnly => Ok(wanted),
            None => admin.create_event_topic(&wanted).map(|created| created.name),
        }
    }
}

fn admin<'a>(slot: &'a mut Option<TopicAdmin>, clients: &Clients) -> Result<&'a TopicAdmin> {
    match slot {
        Some(admin) => Ok(admin),
        None => Ok(slot.insert(TopicAdmin::new(clients, Handle::current())?)),
    }
}
