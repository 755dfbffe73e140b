//! The catalog as a session's loop uses it. Each question is asked on another thread, and again until it has an answer.

use std::sync::Arc;

use tracing::{info, warn};

use super::catalog::SchemaCatalog;
use super::growth::{check_declared_columns, extended, stale_columns};
use super::sample::first_schema;
use crate::code::Code;
use crate::config::Settings;
use crate::event::Namespace;
use crate::failure::Result;
use crate::format::RecordSchemas;
use crate::format::metadata::MetadataKind;
use crate::format::row::RowSchema;
use crate::raw::{DocumentBuf, Value};
use crate::runtime::{Faults, blocking};
use crate::sink::{MetadataRoute, Route};
use crate::snapshot::Collections;

pub struct SessionSchemas {
    pub settings: Arc<Settings>,
    pub catalog: Arc<SchemaCatalog>,
    /// For validators and samples. `None` in a replay.
    pub collections: Option<Arc<dyn Collections>>,
    pub faults: Faults,
}

impl SessionSchemas {
    pub async fn stored(&self, route: &Route) -> Result<Option<RowSchema>> {
        self.ask(route, SchemaCatalog::stored).await
    }

    /// Stores the columns that the rules, the validator and these redacted documents call for, and returns the schema.
    /// `None` if there is none, and no `id` of a document to begin one for.
    pub async fn grow(
        &self,
        route: &Route,
        id: Option<Value<'_>>,
        documents: Vec<DocumentBuf>,
    ) -> Result<Option<RowSchema>> {
        // Under a misspelt rule, the schema would name the fields that it was meant to hide.
        route.check_spelling(&self.settings.unmatched)?;
        let (before, name) = (self.ask(route, SchemaCatalog::current).await?, &route.destination.namespace);
        if before.is_none() && id.is_none() {
            return Ok(None);
        }
        let (mut validator, mut sample) = (None, Vec::new());
        if let Some(collections) = &self.collections {
            validator = self.faults.retrying(|| collections.validator(name)).await?;
            if before.is_none() {
                sample = self.faults.retrying(|| collections.sample(name)).await?;
            }
        }
        let wanted = match &before {
            Some(before) => extended(&route.plan, Some(before), validator.as_ref(), id, &documents),
            None => first_schema(&route.plan, validator.as_ref(), &sample, id, documents),
        };
        check_declared_columns(route, &wanted)?;
        if before.as_ref() == Some(&wanted) {
            return Ok(before);
        }
        let after = self.ask(route, move |catalog, route| catalog.extend(route, &wanted)).await?;
        log_new_columns(route, &after, before.map_or(0, |it| it.columns.len()));
        Ok(Some(after))
    }

    /// See [`SchemaCatalog::record_schemas`].
    pub async fn record_schemas(&self, route: &Route, stored: Option<&RowSchema>) -> Result<RecordSchemas> {
        let stored = stored.cloned().unwrap_or_default();
        self.ask(route, move |catalog, route| catalog.record_schemas(route, &stored)).await
    }

    /// `None` if the stream has no such records.
    pub async fn metadata_route(&self, kind: MetadataKind) -> Result<Option<MetadataRoute>> {
        let Some(topic) = self.settings.metadata_topic(kind) else { return Ok(None) };
        let attempt = || {
            let (settings, catalog, topic) =
                (Arc::clone(&self.settings), Arc::clone(&self.catalog), topic.clone());
            blocking(move || catalog.metadata_format(&settings, kind, &topic))
        };
        let format = self.faults.retrying(attempt).await?;
        Ok(Some(MetadataRoute::new(&self.settings, topic, format)))
    }

    /// The loop's routes cannot leave its thread, so the other thread makes its own.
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

pub fn warn_of_stale_columns(route: &Route, stored: &RowSchema) {
    if let Some(failure) = stale_columns(route, stored) {
        warn!(code = %failure.code, ns = route.destination.namespace, "{}; {}", failure.cause, failure.fix);
    }
}

fn log_new_columns(route: &Route, schema: &RowSchema, earlier: usize) {
    let added =
        Vec::from_iter(schema.columns.iter().skip(earlier).map(|it| format!("{} {}", it.name(), it.kind)));
    if !added.is_empty() {
        let ns = &route.destination.namespace;
        info!(code = %Code::ColumnsAdded, ns, "the rows of {} have new columns: {}", route.namespace(), added.join(", "));
    }
}
