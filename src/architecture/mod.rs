//! Tests that hold the source to docs/architecture.md.

mod rules;
mod source_file;
