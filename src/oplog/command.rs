//! Changes to collections, indexes, views and databases.

use super::decode::Decoded;
use super::{DecodeError, Decoder, Operation, excerpt};
use crate::event::{Change, CollectionKind, Filter, Namespace};
use crate::raw::{Document, DocumentBuf, Value};

/// Commands that change no document, and for which a change stream has no event.
const BOOKKEEPING: &[&[u8]] = &[
    b"abortIndexBuild",
    b"abortTransaction",
    b"commitTransaction",
    b"createDatabaseMetadata",
    b"dbCheck",
    b"dropDatabaseMetadata",
    b"dropIdent",
    b"invalidateCollectionMetadata",
    b"modifyCollectionShardingIndexCatalog",
    b"setMultikeyMetadata",
    b"startIndexBuild",
];

pub fn decode<'a>(
    decoder: &Decoder,
    operation: &Operation<'a>,
    name: &[u8],
    argument: Value<'a>,
) -> Decoded<'a> {
    let command = operation.o.unwrap_or(Document::EMPTY);
    if name == b"renameCollection" {
        return rename(decoder, command, argument);
    }
    let database = operation.namespace().database();
    let namespace = argument.as_text().map_or(database, |coll| database.collection(coll));
    if BOOKKEEPING.contains(&name) || !decoder.filter.watches(namespace) {
        return Ok(None);
    }
    let change = match name {
        b"drop" => Change::Drop,
        b"dropDatabase" => Change::DropDatabase,
        b"create" | b"createIndexes" | b"commitIndexBuild" | b"dropIndexes" | b"deleteIndexes"
        | b"collMod"
            if !decoder.ddl =>
        {
            return Ok(None);
        }
        b"create" => Change::Create {
            kind: CollectionKind::Collection,
            description: DocumentBuf::without(command, &["create"])?,
        },
        b"createIndexes" => Change::CreateIndexes {
            description: one_index(DocumentBuf::without(command, &["createIndexes"])?.view()),
        },
        b"commitIndexBuild" => {
            let indexes = command.get("indexes")?.ok_or(DecodeError::Field("indexes"))?;
            Change::CreateIndexes { description: DocumentBuf::of("indexes", indexes) }
        }
        b"dropIndexes" => {
            Change::DropIndexes { description: one_index(operation.o2.ok_or(DecodeError::Field("o2"))?) }
        }
        b"collMod" => Change::Modify {
            description: DocumentBuf::without(command, &["collMod"])?,
            state_before: operation.o2.map(state_before).transpose()?,
        },
        unknown => return Err(DecodeError::UnknownCommand(excerpt(unknown))),
    };
    Ok(Some((namespace, change)))
}

/// A rename matters to those who watch its source and to those who watch its target.
fn rename<'a>(decoder: &Decoder, command: Document<'a>, from: Value<'a>) -> Decoded<'a> {
    let from = Namespace::parse(from.as_text().ok_or(DecodeError::Field("renameCollection"))?);
    let to = Namespace::parse(command.get("to")?.and_then(Value::as_text).ok_or(DecodeError::Field("to"))?);
    if !decoder.filter.watches(from) && !decoder.filter.watches(to) {
        return Ok(None);
    }
    let description = decoder.ddl.then(|| describe_rename(command, to)).transpose()?;
    Ok(Some((from, Change::Rename { to, description })))
}

impl<'a> Operation<'a> {
    /// The two names in a rename that another shard tells of, and that so gives no event here.
    pub fn silent_rename(&self) -> Option<[Namespace<'a>; 2]> {
        let (_, from) =
            self.command().ok()?.filter(|&(name, _)| self.from_migrate && name == b"renameCollection")?;
        let names = [from.as_text()?, self.o?.at(b"to")?.as_text()?].map(Namespace::parse);
        // The last step of a resharding is a rename too.
        Some(names).filter(|[from, _]| from.is_temporary() || Filter::default().watches(*from))
    }

    /// The collection of an insert that the server made for a copy of its own, and that so gives no event.
    pub fn silent_insert(&self) -> Option<Namespace<'a>> {
        (self.from_migrate && self.op == b"i").then(|| self.namespace())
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
pub fn decode_view<'a>(decoder: &Decoder, operation: &Operation<'a>) -> Decoded<'a> {
    let Some(view) = operation.o else { return Ok(None) };
    let namespace = match view.get("_id")?.and_then(Value::as_text).map(Namespace::parse) {
        Some(namespace) if decoder.filter.watches(namespace) => namespace,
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
