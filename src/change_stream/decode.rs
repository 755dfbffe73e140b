use super::description::DescribedUpdate;
use super::token::ResumeToken;
use crate::event::{
    Change, CollectionKind, Commit, DocumentKey, Images, Namespace, PreImageId, Timestamp, TransactionId,
    UpdateForm,
};
use crate::oplog::{self, DecodeError, Decoder, excerpt};
use crate::raw::{Document, DocumentBuf, Value};

const BUCKETS: &[u8] = b"system.buckets.";

/// One event as the server sent it. Only its top level has been read.
#[derive(Default)]
pub struct ServerEvent<'a> {
    pub operation: &'a [u8],
    token: Option<Document<'a>>,
    wall_millis: Option<i64>,
    ns: Option<Document<'a>>,
    to: Option<Document<'a>>,
    collection: Option<Value<'a>>,
    pub key: Option<Document<'a>>,
    images: Images<'a>,
    raw_update: Option<Document<'a>>,
    described_update: Option<Document<'a>>,
    session: Option<Document<'a>>,
    transaction_number: Option<i64>,
    description: Option<Document<'a>>,
    state_before: Option<Document<'a>>,
}

impl<'a> ServerEvent<'a> {
    /// Unlike an oplog entry, an event is a public form. A field that a later server adds changes no meaning.
    #[inline]
    pub fn parse(raw: &'a [u8]) -> Result<Self, DecodeError> {
        let mut event = Self::default();
        for field in Document::new(raw)?.fields() {
            let (name, value) = field?;
            match name {
                b"_id" => event.token = value.as_document(),
                b"operationType" => event.operation = value.as_text().unwrap_or_default(),
                b"wallTime" => event.wall_millis = value.as_date(),
                b"ns" => event.ns = value.as_document(),
                b"to" => event.to = value.as_document(),
                b"collectionUUID" => event.collection = Some(value),
                b"documentKey" => event.key = value.as_document(),
                b"fullDocument" => event.images.after = value.as_document(),
                b"fullDocumentBeforeChange" => event.images.before = value.as_document(),
                b"rawUpdateDescription" => event.raw_update = value.as_document(),
                b"updateDescription" => event.described_update = value.as_document(),
                b"lsid" => event.session = value.as_document(),
                b"txnNumber" => event.transaction_number = value.as_integer(),
                b"operationDescription" => event.description = value.as_document(),
                b"stateBeforeChange" => event.state_before = value.as_document(),
                _ => {}
            }
        }
        Ok(event)
    }

    pub fn token(&self) -> Option<ResumeToken<'a>> {
        ResumeToken::parse(self.token?)
    }

    #[inline]
    pub fn namespace(&self) -> Result<Namespace<'a>, DecodeError> {
        self.ns.and_then(namespace).ok_or(DecodeError::Field("ns"))
    }

    #[inline]
    pub fn transaction(&self) -> Option<TransactionId<'a>> {
        Some(TransactionId { session: self.session?, number: self.transaction_number? })
    }

    #[inline]
    pub fn commit(&self, ts: Timestamp) -> Commit<'a> {
        Commit { ts, wall_millis: self.wall_millis, transaction: self.transaction() }
    }

    #[inline]
    pub fn pre_image(&self) -> PreImageId<'a> {
        PreImageId { collection: self.collection, in_event: self.images, ..PreImageId::default() }
    }

    /// Whether the update is in the oplog's form, which only optail has to understand.
    pub fn has_raw_update(&self) -> bool {
        self.raw_update.is_some()
    }

    /// It reads no further than it must.
    #[inline]
    pub fn is_create(raw: &[u8]) -> bool {
        let operation = || Document::new(raw).ok()?.get("operationType").ok()??.as_text();
        operation() == Some(b"create")
    }

    pub fn is_of_capped_collection(&self) -> bool {
        self.description.and_then(|it| it.at(b"capped")).is_some_and(Value::is_true)
    }

    /// Whether it gives its collection a new shard key.
    pub fn is_of_sharding(&self) -> bool {
        self.key.is_none() && Change::SHARDING.iter().any(|name| name.as_bytes() == self.operation)
    }

    /// The change that the `decoder` would make of the same operation in the oplog, if it would make one. The
    /// stream `is_expanded` if it was opened with `showExpandedEvents`.
    #[inline]
    pub fn decode(
        &self,
        decoder: &Decoder,
        is_expanded: bool,
    ) -> Result<Option<(Namespace<'a>, Change<'a>)>, DecodeError> {
        if self.key.is_none() {
            return self.decode_command(decoder, is_expanded);
        }
        let namespace = self.namespace()?;
        Ok(if decoder.filter.watches(namespace) { Some((namespace, self.write()?)) } else { None })
    }

    /// What the event does to its document.
    #[inline]
    pub fn write(&self) -> Result<Change<'a>, DecodeError> {
        let key = DocumentKey::Fields(self.key.ok_or(DecodeError::Field("documentKey"))?);
        let document = || self.images.after.ok_or(DecodeError::Field("fullDocument"));
        Ok(match (self.operation, self.raw_update) {
            (b"insert", _) => Change::Insert { key, document: document()? },
            (b"replace", _) => Change::Replace { key, document: document()? },
            (b"delete", _) => Change::Delete { key },
            (b"update", Some(logged)) => Change::Update {
                key,
                description: oplog::describe(logged)?,
                form: UpdateForm::Logged(logged),
            },
            (b"update", None) => {
                let described = self.described_update.ok_or(DecodeError::Field("updateDescription"))?;
                let description = DescribedUpdate::parse(described)?.description();
                Change::Update { key, description, form: UpdateForm::Described(described) }
            }
            (unknown, _) => return Err(DecodeError::UnknownOp(excerpt(unknown))),
        })
    }

    /// A kind of event that is not listed here changes no document: a change stream without `showExpandedEvents` would
    /// not show it either.
    #[cold]
    fn decode_command(
        &self,
        decoder: &Decoder,
        is_expanded: bool,
    ) -> Result<Option<(Namespace<'a>, Change<'a>)>, DecodeError> {
        let description = || self.description.map(DocumentBuf::from).unwrap_or_default();
        let change = match self.operation {
            b"insert" | b"replace" | b"update" | b"delete" => return Err(DecodeError::Field("documentKey")),
            // Only an expanded stream shows the drop of a view, and there every other drop has a UUID.
            b"drop" if decoder.ddl || !is_expanded || self.collection.is_some() => Change::Drop,
            b"dropDatabase" => Change::DropDatabase,
            // An upgrade gives a time series its buckets' place, and a downgrade takes it back.
            b"rename" if [self.ns, self.to].into_iter().flatten().any(is_of_buckets) => return Ok(None),
            b"rename" => Change::Rename {
                to: self.to.and_then(namespace).ok_or(DecodeError::Field("to"))?,
                description: decoder.ddl.then(description),
            },
            _ if !decoder.ddl => return Ok(None),
            b"create" => Change::Create { kind: self.kind_created(), description: description() },
            b"createIndexes" => Change::CreateIndexes { description: description() },
            b"dropIndexes" => Change::DropIndexes { description: description() },
            b"modify" => {
                Change::Modify { description: description(), state_before: self.state_before.map(Into::into) }
            }
            other => match Change::SHARDING.into_iter().find(|name| name.as_bytes() == other) {
                Some(operation) => Change::Sharding { operation, description: description() },
                None => return Ok(None),
            },
        };
        let (namespace, filter) = (self.namespace()?, &decoder.filter);
        let is_watched =
            filter.watches(namespace) || matches!(change, Change::Rename { to, .. } if filter.watches(to));
        Ok(is_watched.then_some((namespace, change)))
    }

    /// Only MongoDB 8.1 and later say it in the event.
    fn kind_created(&self) -> CollectionKind {
        let option = |name: &[u8]| self.description?.at(name);
        match option(b"viewOn").and_then(Value::as_text) {
            Some(source) if source.starts_with(BUCKETS) => CollectionKind::TimeSeries,
            Some(_) => CollectionKind::View,
            None => option(b"timeseries").map_or(CollectionKind::Collection, |_| CollectionKind::TimeSeries),
        }
    }
}

#[inline]
fn namespace(ns: Document<'_>) -> Option<Namespace<'_>> {
    Some(Namespace {
        db: ns.get("db").ok()??.as_text()?,
        coll: ns.get("coll").ok()?.and_then(Value::as_text),
    })
}

fn is_of_buckets(ns: Document<'_>) -> bool {
    namespace(ns).and_then(|it| it.coll).is_some_and(|name| name.starts_with(BUCKETS))
}
