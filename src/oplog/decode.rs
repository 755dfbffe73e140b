use super::cluster::Phase;
use super::command::{self, Decoded};
use super::entry::{Entry, EntryRole};
use super::error::excerpt;
use super::{DecodeError, Operation, known, update};
use crate::event::{Change, DocumentKey, Filter, Namespace, UpdateForm};
use crate::raw::Document;

/// Decides which operations are events, and reads those.
#[derive(Debug, Clone, Default)]
pub struct Decoder {
    pub filter: Filter,
    /// Whether creations, index changes, `collMod` and changes of sharding are events too.
    pub ddl: bool,
}

impl Decoder {
    /// The body of an operation that is not watched is never read, so nothing in it can stop the stream.
    #[inline]
    pub fn decode<'a>(&self, operation: &Operation<'a>) -> Decoded<'a> {
        match operation.unknown_field {
            Some(name) if self.is_affected_by(operation) => Err(DecodeError::UnknownField(excerpt(name))),
            _ => self.decode_known(operation),
        }
    }

    /// The collection or database that the operation is about, for an operator who may want to exclude it.
    #[cold]
    pub fn subject<'a>(&self, operation: &Operation<'a>) -> Namespace<'a> {
        let command = operation.command().ok().flatten();
        command
            .and_then(|(name, argument)| command::watched_target(&self.filter, operation, name, argument))
            .unwrap_or_else(|| operation.namespace())
    }

    /// Whether the entry may give an event or stop the stream. Only such an entry is worth asking idle shards for a
    /// noop, to advance the watermark past it.
    pub fn is_urgent(&self, raw: Document<'_>) -> bool {
        let urgent = || {
            let entry = Entry::parse(raw)?;
            let mut operations = entry.operations();
            while entry.role == EntryRole::SelfContained
                && let Some(operation) = operations.next()?
            {
                if operation.client_target().is_some() || self.decode(&operation)?.is_some() {
                    return Ok(true);
                }
            }
            Ok::<_, DecodeError>(
                matches!(entry.role, EntryRole::Last { .. }) || entry.phase() == Some(Phase::Aborted),
            )
        };
        urgent().unwrap_or(true)
    }

    #[cold]
    fn is_affected_by(&self, operation: &Operation<'_>) -> bool {
        let is_hidden = operation.from_migrate || operation.is_timeseries;
        !is_hidden && self.filter.watches(self.subject(operation))
            || !matches!(self.decode_known(operation), Ok(None))
    }

    #[inline]
    fn decode_known<'a>(&self, operation: &Operation<'a>) -> Decoded<'a> {
        if operation.from_migrate {
            return Ok(None);
        }
        if operation.op == b"n" {
            return if self.ddl { command::decode_noop(&self.filter, operation) } else { Ok(None) };
        }
        if let Some((name, argument)) = operation.command()? {
            return command::decode(&self.filter, self.ddl, operation, name, argument);
        }
        if operation.is_timeseries || known::is_op_without_document(operation.op) {
            return Ok(None);
        }
        let namespace = operation.namespace();
        if self.filter.watches(namespace) {
            Ok(Some((namespace, write(operation)?)))
        } else if self.ddl && namespace.coll == Some(b"system.views") {
            command::decode_view(&self.filter, operation)
        } else {
            Ok(None)
        }
    }
}

#[inline]
fn write<'a>(operation: &Operation<'a>) -> Result<Change<'a>, DecodeError> {
    let body = || operation.o.ok_or(DecodeError::Field("o"));
    match operation.op {
        b"i" => {
            let document = body()?;
            let key = match operation.o2 {
                Some(fields) => DocumentKey::Fields(fields),
                None => document.get("_id")?.map_or(DocumentKey::Fields(Document::EMPTY), DocumentKey::Id),
            };
            Ok(Change::Insert { key, document })
        }
        b"u" => {
            let key = DocumentKey::Fields(operation.o2.ok_or(DecodeError::Field("o2"))?);
            let document = body()?;
            // `_id` decides: a replacement may itself have fields called `$v` and `diff`.
            Ok(match document.get("_id")? {
                Some(_) => Change::Replace { key, document },
                None => Change::Update {
                    key,
                    description: update::describe(document)?,
                    form: UpdateForm::Logged(document),
                },
            })
        }
        b"d" => Ok(Change::Delete { key: DocumentKey::Fields(body()?) }),
        unknown => Err(DecodeError::UnknownOp(excerpt(unknown))),
    }
}
