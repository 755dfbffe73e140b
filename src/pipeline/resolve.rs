//! The third stage: gives each event the schemas that its record is written under.
//!
//! A document that calls for a new column gets it first, so the schema is stored, and registered, before any record needs
//! it. While the registry is down the stream waits here, and a collection whose schemas are known never asks it.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::OptionFuture;
use tracing::info;

use super::encode::{EnrichedEvent, FailedAt};
use crate::code::Code;
use crate::config::{Format, Settings};
use crate::event::Namespace;
use crate::failure::Result;
use crate::format::RecordSchemas;
use crate::format::row::{Layout, RowSchema};
use crate::raw::{DocumentBuf, Value};
use crate::runtime::{Faults, blocking};
use crate::schema::{self, SchemaCatalog};
use crate::sink::Route;
use crate::snapshot::Collections;

const MAX_KNOWN_COLLECTIONS: usize = 10_000;

pub struct SchemaResolver {
    settings: Arc<Settings>,
    catalog: Arc<SchemaCatalog>,
    /// For validators. `None` in a replay.
    collections: Option<Arc<dyn Collections>>,
    faults: Faults,
    /// By collection.
    known: HashMap<String, Resolved>,
}

struct Resolved {
    /// The unique name of its topic.
    topic: String,
    /// `None` unless the format is rows, and the topic has had a document.
    stored: Option<(RowSchema, Layout)>,
    schemas: RecordSchemas,
    /// Another collection or task may have added columns.
    may_be_outdated: bool,
}

/// What one collection's events in a batch may add to its schema.
struct Pending<'a> {
    route: &'a Route,
    first_id: Option<Value<'a>>,
    /// Those that want a column, redacted.
    documents: Vec<DocumentBuf>,
}

impl SchemaResolver {
    pub fn new(
        settings: Arc<Settings>,
        catalog: Arc<SchemaCatalog>,
        collections: Option<Arc<dyn Collections>>,
        faults: Faults,
    ) -> Self {
        Self { settings, catalog, collections, faults, known: HashMap::new() }
    }

    /// For a task of a pool, before it publishes documents that another task has published before. A sink writes only the
    /// columns that a row has, so a row that lacked one would leave the other task's value there.
    pub fn expect_columns_of_other_tasks(&mut self) {
        self.known.values_mut().for_each(|known| known.may_be_outdated = true);
    }

    pub async fn resolve<'a>(
        &'a mut self,
        mut events: Vec<EnrichedEvent<'a>>,
    ) -> Result<Vec<EnrichedEvent<'a>>, FailedAt> {
        let Some(first) = events.first().filter(|it| it.route.value.needs_schemas()).map(|it| it.event.id)
        else {
            return Ok(events);
        };
        if self.known.len() >= MAX_KNOWN_COLLECTIONS {
            self.known.clear();
        }
        // A second round brings the collections that share a topic to the same columns.
        for _ in 0..2 {
            let mut has_changed = false;
            for pending in self.pending(&events) {
                has_changed |=
                    self.update(pending).await.map_err(|failure| FailedAt { event: first, failure })?;
            }
            if !has_changed {
                break;
            }
        }
        for run in events.chunk_by_mut(is_of_same_route) {
            let schemas = &self.known[&run[0].route.destination.namespace].schemas;
            run.iter_mut().for_each(|event| event.schemas = schemas);
        }
        Ok(events)
    }

    /// In the order of their first events.
    fn pending<'a>(&self, events: &[EnrichedEvent<'a>]) -> Vec<Pending<'a>> {
        let (mut all, mut places) = (Vec::<Pending<'a>>::new(), HashMap::new());
        for run in events.chunk_by(is_of_same_route) {
            let (route, has_rows) = (run[0].route, self.settings.format == Format::Row);
            let known = self.known.get(&route.destination.namespace);
            let stored = known.and_then(|known| known.stored.as_ref());
            let documents =
                run.iter().filter(|_| has_rows).filter_map(EnrichedEvent::document).filter(|&document| {
                    stored.is_none_or(|(stored, layout)| {
                        schema::wants_column(&route.plan, stored, layout, document)
                    })
                });
            let documents = schema::redacted_documents(&route.plan, documents);
            let first_id = run
                .iter()
                .filter(|_| has_rows && stored.is_none())
                .find_map(|it| it.event.change.key()?.id());
            if known.is_some_and(|it| !it.may_be_outdated) && documents.is_empty() && first_id.is_none() {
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

    /// Returns whether the collection's schemas have changed.
    async fn update(&mut self, pending: Pending<'_>) -> Result<bool> {
        let (route, name) = (pending.route, &pending.route.destination.namespace);
        let stored =
            if self.settings.format == Format::Row { self.row_schema_for(&pending).await? } else { None };
        if let Some(known) =
            self.known.get_mut(name).filter(|it| it.stored.as_ref().map(|it| &it.0) == stored.as_ref())
        {
            known.may_be_outdated = false;
            return Ok(false);
        }
        let (columns, topic) =
            (stored.clone().unwrap_or_default(), route.destination.unique_name().to_owned());
        let schemas = self.ask(route, move |catalog, route| catalog.record_schemas(route, &columns)).await?;
        let count = |schema: &RowSchema| schema.columns.len();
        for sharer in self.known.values_mut().filter(|it| it.topic == topic) {
            sharer.may_be_outdated |=
                sharer.stored.as_ref().map(|it| count(&it.0)) != stored.as_ref().map(count);
        }
        let stored = stored.map(|stored| (stored.clone(), Layout::new(&stored, &route.plan.shape)));
        self.known.insert(name.clone(), Resolved { topic, stored, schemas, may_be_outdated: false });
        Ok(true)
    }

    /// The stored schema, once it has the columns that these events call for.
    async fn row_schema_for(
        &self,
        Pending { route, first_id, documents }: &Pending<'_>,
    ) -> Result<Option<RowSchema>> {
        let extended = |stored: Option<&RowSchema>, validator: Option<&DocumentBuf>| {
            schema::extended(&route.plan, stored, validator, *first_id, documents)
        };
        let known = self.known.get(&route.destination.namespace);
        if let Some((known, (stored, _))) = known.and_then(|known| Some((known, known.stored.as_ref()?)))
            && extended(Some(stored), None) == *stored
        {
            return if known.may_be_outdated {
                self.ask(route, SchemaCatalog::stored).await
            } else {
                Ok(Some(stored.clone()))
            };
        }
        let current = self.ask(route, SchemaCatalog::current).await?;
        // Only a document can say how ids are to be written, and a drop has none.
        if current.is_none() && first_id.is_none() {
            return Ok(None);
        }
        let validator = |it: &'_ Arc<dyn Collections>| {
            let collections = Arc::clone(it);
            async move { self.faults.retrying(|| collections.validator(&route.destination.namespace)).await }
        };
        let validator =
            OptionFuture::from(self.collections.as_ref().map(validator)).await.transpose()?.flatten();
        let wanted = extended(current.as_ref(), validator.as_ref());
        schema::check_declared_columns(route, &wanted)?;
        if current.as_ref() == Some(&wanted) {
            return Ok(current);
        }
        let stored = self.ask(route, move |catalog, route| catalog.extend(route, &wanted)).await?;
        log_new_columns(route, &stored, current.map_or(0, |it| it.columns.len()));
        Ok(Some(stored))
    }

    /// Asks on another thread, until the answer is no transient failure.
    async fn ask<T: Send + 'static>(
        &self,
        route: &Route,
        question: impl Fn(&SchemaCatalog, &Route) -> Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let question = Arc::new(question);
        let attempt = || {
            let (settings, catalog) = (Arc::clone(&self.settings), Arc::clone(&self.catalog));
            let (name, question) = (route.destination.namespace.clone(), Arc::clone(&question));
            blocking(move || question(&catalog, &Route::new(&settings, Namespace::parse(name.as_bytes()))))
        };
        self.faults.retrying(attempt).await
    }
}

fn is_of_same_route(one: &EnrichedEvent<'_>, other: &EnrichedEvent<'_>) -> bool {
    std::ptr::eq(one.route, other.route)
}

fn log_new_columns(route: &Route, schema: &RowSchema, earlier: usize) {
    let added =
        Vec::from_iter(schema.columns.iter().skip(earlier).map(|it| format!("{} {}", it.name(), it.kind)));
    if !added.is_empty() {
        let ns = &route.destination.namespace;
        info!(code = %Code::ColumnsAdded, ns, "the rows of {} have new columns: {}", route.namespace(), added.join(", "));
    }
}
