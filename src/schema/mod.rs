//! Finds the schemas that records are written under: the stored columns of rows, and ids in a schema registry. What a
//! schema is, and how it grows, is in `format/row/`.

mod catalog;
mod forecast;
mod growth;
mod registry;
mod store;

pub use self::catalog::{SchemaCatalog, Subject};
pub use self::forecast::Forecast;
pub use self::growth::{check_declared_columns, extended, redacted_documents, visible, wants_column};
