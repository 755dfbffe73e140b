//! The schema that a stream would give a collection's rows, for a command that must change nothing.

use tokio::task::block_in_place;

use super::catalog::SchemaCatalog;
use super::growth::{extended, redacted_documents};
use crate::failure::Result;
use crate::format::row::RowSchema;
use crate::mongo::Deployment;
use crate::raw::DocumentBuf;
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
        let sample =
            if stored.is_none() { server.sample(name).await?.unwrap_or_default() } else { Vec::new() };
        let documents = redacted_documents(&route.plan, sample.iter().map(DocumentBuf::view));
        let schema = extended(&route.plan, stored.as_ref(), validator.as_ref(), None, &documents);
        Ok(Self { is_stored: stored.is_some(), schema })
    }
}
