//! Tries the schema registry, and each collection's schemas against what is stored and registered.

use std::sync::Arc;

use tokio::task::block_in_place;

use super::Report;
use super::report::counted;
use crate::config::{Format, Settings};
use crate::failure::Result;
use crate::format::row::RowSchema;
use crate::kafka::{Brokers, KafkaCluster};
use crate::mongo::{Deployment, Inventory};
use crate::runtime::retrying;
use crate::schema::{Forecast, SchemaCatalog, Subject, check_declared_columns, stale_columns};
use crate::sink::{Access, Route};

/// Each takes several requests, and a stream may have thousands.
const COLLECTIONS_TRIED: usize = 100;

/// `kafka` is `None` for stdout, and if the brokers are out of reach.
pub async fn examine(
    settings: &Settings,
    mongodb: Option<(&Deployment, &Inventory)>,
    kafka: Option<&Arc<Brokers>>,
    report: &mut Report,
) {
    let read_back = kafka.map(KafkaCluster::read_back);
    let catalog = SchemaCatalog::new(settings, read_back.as_deref(), Access::ReadOnly);
    if let Some(registry) = catalog.registry() {
        let Some(()) = report.require(retrying(false, async || block_in_place(|| registry.probe())).await)
        else {
            return;
        };
        report.ok("the schema registry answers");
    }
    let has_schemas = settings.format == Format::Row || settings.registry.is_some();
    let Some((deployment, inventory)) =
        mongodb.filter(|_| has_schemas && kafka.is_some() == settings.kafka.is_some())
    else {
        return;
    };
    let (mut fitting, mut unregistered) = (0, 0);
    for collection in inventory.watched(&settings.decoder.filter).take(COLLECTIONS_TRIED) {
        let route = Route::new(settings, collection.namespace());
        let tried = retrying(false, || try_collection(settings, &route, &catalog, deployment)).await;
        let is_outage = tried.as_ref().is_err_and(|failure| failure.is_transient());
        match report.require(tried) {
            Some((schema, missing)) => {
                (fitting, unregistered) = (fitting + 1, unregistered + missing);
                stale_columns(&route, &schema).into_iter().for_each(|warning| report.fail_if(false, warning));
            }
            None if is_outage => return,
            None => {}
        }
    }
    if fitting > 0 {
        report.ok(&format!(
            "the schemas of {} conflict with nothing that is stored",
            counted(fitting, "collection")
        ));
    }
    if unregistered > 0 {
        report.ok(&format!(
            "`run` has {} to register, for which its account must be able to write",
            counted(unregistered, "schema")
        ));
    }
}

/// Returns the schema of its rows, and how many of its schemas the registry lacks.
async fn try_collection(
    settings: &Settings,
    route: &Route,
    catalog: &SchemaCatalog,
    deployment: &Deployment,
) -> Result<(RowSchema, usize)> {
    let mut schema = RowSchema::default();
    if settings.format == Format::Row {
        schema = Forecast::of(route, catalog, deployment).await?.schema;
        check_declared_columns(route, &schema)?;
    }
    let Some(registry) = catalog.registry() else { return Ok((schema, 0)) };
    block_in_place(|| {
        let mut missing = 0;
        for Subject { name, schema } in catalog.subjects(route, &schema)? {
            if registry.find(&name, &schema)?.is_none() {
                registry.check_compatible(&name, &schema)?;
                missing += 1;
            }
        }
        Ok((schema, missing))
    })
}
