//! Changes to collections, indexes, views and databases.

use super::error::excerpt;
use super::known::Command;
use super::{DecodeError, Operation};
use crate::event::{Change, CollectionKind, Filter, Namespace};
use crate::raw::{Document, DocumentBuf, Value};

/// The event that an operation gives, if it gives one.
pub(super) type Decoded<'a> = Result<Option<(Namespace<'a>, Change<'a>)>, DecodeError>;

/// With `ddl`, creations, index changes and `collMod` are events too.
pub fn decode<'a>(
    filter: &Filter,
    ddl: bool,
    operation: &Operation<'a>,
    name: &[u8],
    argument: Value<'a>,
) -> Decoded<'a> {
    let (command, kind) = (operation.o.unwrap_or(Document::EMPTY), Command::named(name));
    if kind == Some(Command::Rename) {
        return rename(filter, ddl, command, argument);
    }
    let Some(namespace) = watched_target(filter, operation, name, argument) else { return Ok(None) };
    let change = match kind {
        Some(Command::Drop) => Change::Drop,
        Some(Command::DropDatabase) => Change::DropDatabase,
        None | Some(Command::BulkChange) if operation.is_timeseries => return Ok(None),
        None => return Err(DecodeError::UnknownCommand(excerpt(name))),
        Some(Command::BulkChange) if command.get("dryRun")?.is_some_and(Value::is_true) => return Ok(None),
        Some(Command::BulkChange) => return Err(DecodeError::UnnamedDocuments(excerpt(name))),
        Some(Command::Bookkeeping | Command::Rename) => return Ok(None),
        Some(_) if !ddl => return Ok(None),
        Some(Command::Create) => Change::Create {
            kind: command
                .get("timeseries")?
                .map_or(CollectionKind::Collection, |_| CollectionKind::TimeSeries),
            description: DocumentBuf::without(command, &["create"])?,
        },
        Some(Command::CreateIndexes) => Change::CreateIndexes {
            description: one_index(DocumentBuf::without(command, &["createIndexes"])?.view()),
        },
        Some(Command::CommitIndexBuild) => {
            let indexes = command.get("indexes")?.ok_or(DecodeError::Field("indexes"))?;
            Change::CreateIndexes { description: DocumentBuf::of("indexes", indexes) }
        }
        Some(Command::DropIndexes) => {
            Change::DropIndexes { description: one_index(operation.o2.ok_or(DecodeError::Field("o2"))?) }
        }
        Some(Command::CollMod) => Change::Modify {
            description: DocumentBuf::without(command, &["collMod"])?,
            state_before: operation.o2.map(state_before).transpose()?,
        },
    };
    Ok(Some((namespace, change)))
}

/// The collection that the command names, or else its database, if that is watched.
///
/// The commands that give events name a collection within their database, and most others give a full namespace.
/// An unknown command may do either, so it counts as watched if either reading is.
pub fn watched_target<'a>(
    filter: &Filter,
    operation: &Operation<'a>,
    name: &[u8],
    argument: Value<'a>,
) -> Option<Namespace<'a>> {
    let database = operation.namespace().database();
    let within = argument.as_text().map_or(database, |coll| database.collection(coll));
    let full = argument.as_text().map(Namespace::parse);
    let full = full.filter(|full| full.coll.is_some() && (full.db == database.db || database.db == b"admin"));
    let readings = match Command::named(name) {
        None => [full, Some(within)],
        Some(Command::Rename | Command::BulkChange | Command::Bookkeeping) => [full.or(Some(within)), None],
        Some(_) => [Some(within), None],
    };
    readings.into_iter().flatten().find(|&namespace| filter.watches(namespace))
}

/// A rename matters to those who watch its source and to those who watch its target.
fn rename<'a>(filter: &Filter, ddl: bool, command: Document<'a>, from: Value<'a>) -> Decoded<'a> {
    let from = Namespace::parse(from.as_text().ok_or(DecodeError::Field("renameCollection"))?);
    let to = Namespace::parse(command.get("to")?.and_then(Value::as_text).ok_or(DecodeError::Field("to"))?);
    if !filter.watches(from) && !filter.watches(to) {
        return Ok(None);
    }
    let description = ddl.then(|| describe_rename(command, to)).transpose()?;
    Ok(Some((from, Change::Rename { to, description })))
}

impl<'a> Operation<'a> {
    /// The source and target of a rename that gives no event on this shard, because another shard logs the event.
    pub fn silent_rename(&self) -> Option<[Namespace<'a>; 2]> {
        let (_, from) =
            self.command().ok()?.filter(|&(name, _)| self.from_migrate && name == b"renameCollection")?;
        let names = [from.as_text()?, self.o?.at(b"to")?.as_text()?].map(Namespace::parse);
        // The last step of a resharding is a rename too.
        Some(names).filter(|[from, _]| from.is_temporary() || Filter::default().watches(*from))
    }

    /// The watched collection that this noop gives a new shard key.
    pub fn new_shard_key(&self, filter: &Filter) -> Option<Namespace<'a>> {
        (self.op == b"n").then(|| decode_noop(filter, self).ok()?).flatten().map(|(namespace, _)| namespace)
    }

    /// The collection of an insert that the server made to copy or migrate data, and that therefore gives no event.
    pub fn silent_insert(&self) -> Option<Namespace<'a>> {
        (self.from_migrate && !self.is_timeseries && self.op == b"i").then(|| self.namespace())
    }
}

fn describe_rename(command: Document<'_>, to: Namespace<'_>) -> Result<DocumentBuf, DecodeError> {
    let mut target = DocumentBuf::default();
    target.push_text(b"db", to.db);
    target.push_text(b"coll", to.coll.unwrap_or_default());
    let mut description = DocumentBuf::of("to", target.view());
    if let Some(replaced) = command.get("dropTarget")? {
        description.push(b"dropTarget", replaced);
    }
    Ok(description)
}

fn one_index(specification: Document<'_>) -> DocumentBuf {
    DocumentBuf::of("indexes", Value::array(DocumentBuf::of("0", specification).view()))
}

fn state_before(old: Document<'_>) -> Result<DocumentBuf, DecodeError> {
    let mut state = DocumentBuf::default();
    for (logged, published) in
        [("collectionOptions_old", "collectionOptions"), ("indexOptions_old", "indexOptions")]
    {
        if let Some(options) = old.get(logged)? {
            state.push(published.as_bytes(), options);
        }
    }
    Ok(state)
}

/// A view has no command of its own: it is a document in `system.views`, with its full name as `_id`.
pub fn decode_view<'a>(filter: &Filter, operation: &Operation<'a>) -> Decoded<'a> {
    let Some(view) = operation.o else { return Ok(None) };
    let namespace = match view.get("_id")?.and_then(Value::as_text).map(Namespace::parse) {
        Some(namespace) if filter.watches(namespace) => namespace,
        _ => return Ok(None),
    };
    let description = DocumentBuf::without(view, &["_id"])?;
    let change = match operation.op {
        b"i" => {
            let source = view.get("viewOn")?.and_then(Value::as_text).unwrap_or_default();
            let time_series = source.starts_with(b"system.buckets.");
            let kind = if time_series { CollectionKind::TimeSeries } else { CollectionKind::View };
            Change::Create { kind, description }
        }
        b"u" => Change::Modify { description, state_before: None },
        b"d" => Change::Drop,
        unknown => return Err(DecodeError::UnknownOp(excerpt(unknown))),
    };
    Ok(Some((namespace, change)))
}

/// A change to how a collection is sharded is logged as a noop that describes it.
pub fn decode_noop<'a>(filter: &Filter, operation: &Operation<'a>) -> Decoded<'a> {
    let Some(note) = operation.o2 else { return Ok(None) };
    for name in Change::SHARDING {
        let namespace = note.get(name)?.and_then(Value::as_text).map(Namespace::parse);
        if let Some(namespace) = namespace.filter(|&namespace| filter.watches(namespace)) {
            let description = DocumentBuf::without(note, &[name])?;
            return Ok(Some((namespace, Change::Sharding { operation: name, description })));
        }
    }
    Ok(None)
}
