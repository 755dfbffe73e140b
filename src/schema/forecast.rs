//! The schema that a stream would give a collection's rows, for a command that must change nothing.

use tokio::task::block_in_place;

use super::catalog::SchemaCatalog;
use super::growth::extended;
use super::sample::first_schema;
use crate::failure::Result;
use crate::format::row::RowSchema;
use crate::mongo::Deployment;
use crate::sink::Route;

pub struct Forecast {
    /// Whether the stream has begun the schema.
    pub is_stored: bool,
    /// With the columns that the rules and the validator add, and for a new schema those of a sample.
    pub schema: RowSchema,
}

impl Forecast {
    pub async fn of(route: &Route, catalog: &SchemaCatalog, deployment: &Deployment) -> Result<Self> {
        let (stored, name) = (block_in_place(|| catalog.current(route))?, &route.destination.namespace);
        let server = deployment.default_server().await?;
        let validator = server.validator(name).await?;
        let schema = match &stored {
            Some(stored) => extended(&route.plan, Some(stored), validator.as_ref(), None, &[]),
            None => first_schema(
                &route.plan,
                validator.as_ref(),
                &server.sample_by_id(name).await?,
                None,
                Vec::new(),
            ),
        };
        Ok(Self { is_stored: stored.is_some(), schema })
    }
}
