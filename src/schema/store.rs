//! The stored schemas of one stream's rows.
//!
//! Invariant: a column is durable before any row has it, and what the output keeps beats the state directory. So a crash
//! or a new host cannot give a field a second type. For an output that keeps schemas, the state directory has a copy, from
//! which a deleted checkpoint topic gets them back.

use std::collections::BTreeMap;

use crate::failure::{Result, Severity};
use crate::format::row::RowSchema;
use crate::sink::{Access, SchemaLog};
use crate::store::SchemaFile;

/// The methods block.
pub struct SchemaStore {
    pub log: Option<Box<dyn SchemaLog>>,
    file: SchemaFile,
    access: Access,
    /// What the file has, or with read-only access would have. `None` until it is read.
    local: Option<BTreeMap<String, RowSchema>>,
}

impl SchemaStore {
    pub fn new(log: Option<Box<dyn SchemaLog>>, file: SchemaFile, access: Access) -> Self {
        Self { log, file, access, local: None }
    }

    /// Gives the output whatever only the state directory has.
    pub fn open(&mut self) -> Result<&mut BTreeMap<String, RowSchema>> {
        let local = match self.local.take() {
            Some(local) => local,
            None => self.restore()?,
        };
        Ok(self.local.insert(local))
    }

    pub fn get(&mut self, name: &str) -> Result<Option<RowSchema>> {
        let local = self.open()?.get(name).cloned();
        let Some(log) = &mut self.log else { return Ok(local) };
        log.catch_up()?;
        let Some(mut schema) = log.schema(name).cloned() else { return Ok(local) };
        // With write access the log has them all already.
        schema.extend(local.iter().flat_map(|local| &local.columns));
        self.keep_locally(name, schema).map(Some)
    }

    /// Returns the schema afterwards. It lacks those of the `wanted` columns that another daemon's have forestalled.
    pub fn extend(&mut self, name: &str, wanted: &RowSchema) -> Result<RowSchema> {
        let known = self.get(name)?;
        let additions = wanted.additions_to(known.as_ref());
        let mut schema = known.unwrap_or_else(|| wanted.clone());
        match (additions, &mut self.log) {
            (None, _) => Ok(schema),
            (Some(additions), Some(log)) if self.access == Access::ReadWrite => {
                log.append(&[(name, additions)])?;
                self.get(name).map(|stored| stored.unwrap_or(schema))
            }
            (Some(additions), _) => {
                schema.extend(&additions.columns);
                self.keep_locally(name, schema)
            }
        }
    }

    fn restore(&mut self) -> Result<BTreeMap<String, RowSchema>> {
        let is_writer = self.access == Access::ReadWrite;
        let local = match self.file.read() {
            // It is only a copy, and is made again.
            Err(failure) if failure.severity == Severity::Corrupt && self.log.is_some() => {
                is_writer.then(|| self.file.remove()).transpose().map(|_| BTreeMap::new())?
            }
            read => read?,
        };
        is_writer.then(|| self.file.create()).transpose()?;
        if let Some(log) = self.log.as_mut().filter(|_| is_writer && !local.is_empty()) {
            log.catch_up()?;
            let lost =
                local.iter().filter_map(|(name, it)| Some((&name[..], it.additions_to(log.schema(name))?)));
            let lost = Vec::from_iter(lost);
            if !lost.is_empty() {
                log.append(&lost)?;
            }
        }
        Ok(local)
    }

    fn keep_locally(&mut self, name: &str, schema: RowSchema) -> Result<RowSchema> {
        let earlier = self.open()?.get(name).cloned();
        if earlier.as_ref() != Some(&schema) {
            if self.access == Access::ReadWrite {
                self.file.append(name, earlier.as_ref(), &schema)?;
            }
            self.open()?.insert(name.to_owned(), schema.clone());
        }
        Ok(schema)
    }
}
