//! Finds the schemas that records are written under: the stored columns of rows, and ids in a schema registry. What a
//! schema is, and how it grows, is in `format/row/`.

mod catalog;
mod forecast;
mod growth;
mod registry;
mod sample;
mod session;
mod store;

pub use self::catalog::{SchemaCatalog, Subject};
pub use self::forecast::Forecast;
pub use self::growth::{
    check_declared_columns, extended, redacted_documents, stale_columns, visible, wants_column,
};
pub use self::session::{SessionSchemas, warn_of_stale_columns};
