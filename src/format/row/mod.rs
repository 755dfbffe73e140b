//! One flat, typed record for each document.
//!
//! Invariant: every value of a document that is not null is in its row, in a column or else in `_rest`. So a schema that
//! lacks a column, or has one of the wrong type, loses nothing, and never has to change what it has.

mod cell;
mod column;
mod connect_schema;
mod decimal;
mod id;
mod infer;
mod layout;
mod plain;
mod schema;
mod shape;
mod sql;
#[cfg(test)]
mod tests;
mod validator;
mod writer;

pub use self::column::{Column, ColumnType, ID, MAX_NAME_BYTES, REST, VERSION};
pub use self::connect_schema::{avro_schema, from_avro_schema};
pub use self::id::{IdStyle, read_id, write_id};
pub use self::infer::Inference;
pub use self::layout::Layout;
pub use self::plain::write_iso_date;
pub use self::schema::{MAX_COLUMNS, RowSchema};
pub use self::shape::Shape;
pub use self::sql::create_table;
pub use self::writer::{RowEncoding, RowWriter};
