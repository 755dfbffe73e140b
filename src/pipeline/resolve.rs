//! The stage that gives each event the schemas that its record is written under.
//!
//! A document that calls for a new column gets it first, so the schema is stored, and registered, before any record needs
//! it. While the registry is down the stream waits here, and a collection whose schemas are known never asks it.
//!
//! Invariant: a row has every column that an earlier row of its key had. A sink writes only the columns that a row has, and
//! would keep the old value of any other. So the stored schema is read again wherever another writer may have had the key:
//! a collection that shares the topic, the donor of a migration, or the root task during a hold.

use std::collections::HashMap;

use super::enriched::{EnrichedEvent, FailedAt};
use crate::config::Format;
use crate::failure::Result;
use crate::format::RecordSchemas;
use crate::format::metadata::MetadataKind;
use crate::format::row::{Layout, RowSchema};
use crate::raw::{DocumentBuf, Value};
use crate::schema::{self, SessionSchemas};
use crate::sink::{MetadataRoute, Route};

const MAX_KNOWN_COLLECTIONS: usize = 10_000;

pub struct SchemaResolver {
    source: SessionSchemas,
    has_rows: bool,
    /// By collection.
    resolved: HashMap<String, Resolved>,
    was_held: bool,
}

struct Resolved {
    /// The unique name of its topic.
    topic: String,
    /// `None` unless the format is rows, and the topic has had a document.
    row_schema: Option<RowSchema>,
    layout: Layout,
    schemas: RecordSchemas,
    /// Another writer may have added columns.
    may_be_outdated: bool,
}

/// What one collection's events in a batch may add to its schema.
struct Pending<'a> {
    route: &'a Route,
    /// Set if the collection has no schema of rows yet.
    first_id: Option<Value<'a>>,
    /// Those that want a column, redacted.
    documents: Vec<DocumentBuf>,
}

impl SchemaResolver {
    pub fn new(source: SessionSchemas) -> Self {
        Self {
            has_rows: source.settings.format == Format::Row,
            source,
            resolved: HashMap::new(),
            was_held: false,
        }
    }

    /// See [`SessionSchemas::metadata_route`].
    pub async fn metadata_route(&self, kind: MetadataKind) -> Result<Option<MetadataRoute>> {
        self.source.metadata_route(kind).await
    }

    /// For a task of a pool, before it publishes documents that another task has published.
    pub fn expect_columns_of_other_tasks(&mut self) {
        self.resolved.values_mut().for_each(|resolved| resolved.may_be_outdated = true);
    }

    /// For each turn of the loop. Only under a hold do the root task and a shard's publish the same documents.
    pub fn note_hold(&mut self, is_held: bool) {
        if std::mem::replace(&mut self.was_held, is_held) || is_held {
            self.expect_columns_of_other_tasks();
        }
    }

    pub async fn resolve<'a>(
        &'a mut self,
        mut events: Vec<EnrichedEvent<'a>>,
    ) -> Result<Vec<EnrichedEvent<'a>>, FailedAt> {
        let needs_schemas = self.has_rows || self.source.settings.registry.is_some();
        let Some(first) = events.first().filter(|_| needs_schemas).map(|it| it.event.id) else {
            return Ok(events);
        };
        if self.resolved.len() >= MAX_KNOWN_COLLECTIONS {
            self.resolved.clear();
        }
        // A change to one collection's schema outdates those that share its topic.
        while self.update_all(&events).await.map_err(|failure| FailedAt { event: first, failure })? {}
        for run in events.chunk_by_mut(is_of_same_route).filter(|run| run[0].route.value.needs_schemas()) {
            let schemas = &self.resolved[&run[0].route.destination.namespace].schemas;
            run.iter_mut().for_each(|event| event.schemas = schemas);
        }
        Ok(events)
    }

    /// Returns whether any schema has changed. Each change adds a collection or a column, so there is an end to them.
    async fn update_all(&mut self, events: &[EnrichedEvent<'_>]) -> Result<bool> {
        let mut has_changed = false;
        for pending in self.pending(events) {
            let route = pending.route;
            let row_schema = if self.has_rows { self.row_schema_for(pending).await? } else { None };
            has_changed |= self.update(route, row_schema).await?;
        }
        Ok(has_changed)
    }

    /// In the order of their first events.
    fn pending<'a>(&self, events: &[EnrichedEvent<'a>]) -> Vec<Pending<'a>> {
        let (mut all, mut places) = (Vec::<Pending<'a>>::new(), HashMap::new());
        for run in events.chunk_by(is_of_same_route).filter(|run| run[0].route.value.needs_schemas()) {
            let (route, rows) = (run[0].route, if self.has_rows { run } else { &[] });
            let resolved = self.resolved.get(&route.destination.namespace);
            let known = resolved.and_then(|it| Some((it.row_schema.as_ref()?, &it.layout)));
            let documents = rows.iter().filter_map(EnrichedEvent::document).filter(|&document| {
                known.is_none_or(|(schema, layout)| {
                    schema::wants_column(&route.plan, schema, layout, document)
                })
            });
            let documents = schema::redacted_documents(&route.plan, documents);
            let first_id =
                known.is_none().then(|| rows.iter().find_map(|it| it.event.change.key()?.id())).flatten();
            if resolved.is_some_and(|it| !it.may_be_outdated) && documents.is_empty() && first_id.is_none() {
                continue;
            }
            let place = *places.entry(&route.destination.namespace).or_insert_with(|| {
                all.push(Pending { route, first_id: None, documents: Vec::new() });
                all.len() - 1
            });
            all[place].first_id = all[place].first_id.or(first_id);
            all[place].documents.extend(documents);
        }
        all
    }

    async fn row_schema_for(
        &self,
        Pending { route, first_id, documents }: Pending<'_>,
    ) -> Result<Option<RowSchema>> {
        // A field that seems to want a column may be gone after redaction.
        let has_all_columns =
            |known: &RowSchema| schema::extended(&route.plan, Some(known), None, None, &documents) == *known;
        match self
            .resolved
            .get(&route.destination.namespace)
            .filter(|it| it.row_schema.as_ref().is_some_and(has_all_columns))
        {
            Some(resolved) if resolved.may_be_outdated => self.source.stored(route).await,
            Some(resolved) => Ok(resolved.row_schema.clone()),
            None => self.source.grow(route, first_id, documents).await,
        }
    }

    /// Returns whether the collection's schemas have changed.
    async fn update(&mut self, route: &Route, row_schema: Option<RowSchema>) -> Result<bool> {
        let name = &route.destination.namespace;
        match self.resolved.get_mut(name) {
            Some(resolved) if resolved.row_schema == row_schema => {
                resolved.may_be_outdated = false;
                return Ok(false);
            }
            Some(_) => {}
            None => row_schema.iter().for_each(|stored| schema::warn_of_stale_columns(route, stored)),
        }
        let schemas = self.source.record_schemas(route, row_schema.as_ref()).await?;
        let topic = route.destination.unique_name().to_owned();
        for sharer in self.resolved.values_mut().filter(|it| it.topic == topic) {
            sharer.may_be_outdated |= sharer.row_schema != row_schema;
        }
        let layout = Layout::new(&row_schema.clone().unwrap_or_default(), &route.plan.shape);
        self.resolved
            .insert(name.clone(), Resolved { topic, row_schema, layout, schemas, may_be_outdated: false });
        Ok(true)
    }
}

fn is_of_same_route(one: &EnrichedEvent<'_>, other: &EnrichedEvent<'_>) -> bool {
    std::ptr::eq(one.route, other.route)
}
