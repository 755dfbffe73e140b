//! What `verify` needs of the stored schemas and of the registry. The methods block.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::rows::RowCodec;
use super::target::Target;
use super::wait::with_retries;
use crate::config::{KafkaSettings, Settings};
use crate::failure::Result;
use crate::format::avro::{self, SchemaId};
use crate::kafka::KafkaReadBack;
use crate::schema::SchemaCatalog;
use crate::sink::Access;

pub struct Schemas {
    catalog: SchemaCatalog,
    timeout: Duration,
    /// Those that records have named.
    by_id: RefCell<HashMap<SchemaId, Option<Value>>>,
}

impl Schemas {
    pub fn new(settings: &Settings, kafka: &KafkaSettings, timeout: Duration) -> Self {
        let catalog =
            SchemaCatalog::new(settings, Some(&KafkaReadBack(Arc::new(kafka.clone()))), Access::ReadOnly);
        Self { catalog, timeout, by_id: RefCell::default() }
    }

    /// Gives the target's codec what is stored and registered by now.
    pub fn update(&self, target: &mut Target) -> Result<()> {
        if target.route.value.needs_schemas() {
            target.codec.key_schema = self.retrying(|| self.catalog.key_schema(&target.route))?;
            let published = self.retrying(|| self.catalog.published_rows(&target.route))?;
            target.codec.rows =
                published.map(|(schema, encoding)| RowCodec::new(schema, &target.route.plan, encoding));
        }
        Ok(())
    }

    /// A value in Avro as Kafka Connect would write it in JSON. Any other value is left as it is.
    pub fn as_json(&self, value: &[u8]) -> Result<Vec<u8>> {
        let Some((registry, (id, datum))) = self.catalog.registry().zip(avro::split_header(value)) else {
            return Ok(value.to_vec());
        };
        let mut by_id = self.by_id.borrow_mut();
        let schema = match by_id.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => unknown.insert(self.retrying(|| registry.schema(id))?),
        };
        let payload = schema.as_ref().and_then(|schema| avro::read_datum(datum, schema));
        Ok(payload
            .map_or_else(|| value.to_vec(), |payload| json!({ "payload": payload }).to_string().into_bytes()))
    }

    fn retrying<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let attempt = async || tokio::task::block_in_place(&attempt);
        Handle::current().block_on(with_retries(self.timeout, attempt))
    }
}
