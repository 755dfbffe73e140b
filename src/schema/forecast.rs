//! The schema of a collection's rows, for a command that must change nothing.

use tokio::task::block_in_place;

use super::catalog::SchemaCatalog;
use super::growth::{extended, redacted_documents};
use crate::event::Collection;
use crate::failure::Result;
use crate::format::row::RowSchema;
use crate::mongo::Deployment;
use crate::raw::DocumentBuf;
use crate::sink::Route;

pub struct Forecast {
    /// What the stream has chosen so far.
    pub stored: Option<RowSchema>,
    /// That, with the columns that the rules and the validator add. Without a stored schema, a sample of the documents
    /// adds its own.
    pub expected: RowSchema,
}

impl Forecast {
    pub async fn of(
        route: &Route,
        collection: Option<&Collection>,
        catalog: &SchemaCatalog,
        deployment: &Deployment,
    ) -> Result<Self> {
        let (stored, server) =
            (block_in_place(|| catalog.current(route))?, deployment.default_server().await?);
        let validator = server.validator(&route.destination.namespace).await?;
        let sample = match collection.filter(|_| stored.is_none()) {
            Some(collection) => server.sample(collection).await?.unwrap_or_default(),
            None => Vec::new(),
        };
        let first_id = sample.first().and_then(|document| document.view().at(b"_id"));
        let documents = redacted_documents(&route.plan, sample.iter().map(DocumentBuf::view));
        let expected = extended(&route.plan, stored.as_ref(), validator.as_ref(), first_id, &documents);
        Ok(Self { stored, expected })
    }
}
