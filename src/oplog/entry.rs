use super::DecodeError;
use super::known::{self, APPLIED_ATOMICALLY, APPLIED_SEPARATELY};
use crate::event::{Commit, Filter, Namespace, Timestamp, TransactionId};
use crate::raw::{Document, DocumentBuf, Fields, MAX_DEPTH, Malformed, Value};

/// One write: an entry's own, or one of those in its `applyOps`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Operation<'a> {
    pub(super) op: &'a [u8],
    pub(super) ns: &'a [u8],
    pub(super) o: Option<Document<'a>>,
    pub(super) o2: Option<Document<'a>>,
    /// The collection's UUID. Old servers log none.
    pub collection: Option<Value<'a>>,
    /// The server wrote it to move data, as in a chunk migration, and not to change data.
    pub(super) from_migrate: bool,
    /// It writes the buckets of a time series. From MongoDB 9.0 they have the name of the time series itself.
    pub(super) is_timeseries: bool,
    /// It is logged as a client sent it in `applyOps`; see [`client_ops`](super::client_ops).
    pub(super) is_from_client: bool,
    /// The first field that is not [`known`], in this operation or in an entry that holds or commits it.
    pub(super) unknown_field: Option<&'a [u8]>,
}

impl<'a> Operation<'a> {
    pub fn namespace(&self) -> Namespace<'a> {
        Namespace::parse(self.ns)
    }

    #[inline]
    pub fn is_command(&self) -> bool {
        self.op == b"c"
    }

    /// A copy that outlives its entry, for [`read`](Self::read).
    pub fn to_document(self) -> DocumentBuf {
        let mut raw = DocumentBuf::default();
        raw.push_text(b"op", self.op);
        raw.push_text(b"ns", self.ns);
        let parts =
            [("o", self.o.map(Value::from)), ("o2", self.o2.map(Value::from)), ("ui", self.collection)];
        for (name, value) in parts {
            value.into_iter().for_each(|value| raw.push(name.as_bytes(), value));
        }
        raw
    }

    pub fn read(raw: Document<'a>) -> Result<Self, DecodeError> {
        Self::parse(raw, |_, _| {})
    }

    /// Reads the operation's own fields, and hands the others to `other`.
    #[inline(always)]
    fn parse(raw: Document<'a>, mut other: impl FnMut(&[u8], Value<'a>)) -> Result<Self, DecodeError> {
        let (mut op, mut ns) = (None, None);
        let mut parsed = Self::default();
        for field in raw.fields() {
            let (name, value) = field?;
            match name {
                b"op" => op = value.as_text(),
                b"ns" => ns = value.as_text(),
                b"o" => parsed.o = value.as_document(),
                b"o2" => parsed.o2 = value.as_document(),
                b"ui" => parsed.collection = Some(value),
                b"fromMigrate" => parsed.from_migrate = value.is_true(),
                b"isTimeseries" => parsed.is_timeseries = value.is_true(),
                _ if known::is_field(name, value) => other(name, value),
                _ => parsed.unknown_field = parsed.unknown_field.or(Some(name)),
            }
        }
        parsed.op = op.ok_or(DecodeError::Field("op"))?;
        parsed.ns = match (parsed.op, ns) {
            (b"n", _) => b"",
            (_, Some(ns)) => ns,
            (b"i" | b"u" | b"d" | b"c", None) => return Err(DecodeError::Field("ns")),
            (_, None) if parsed.collection.is_some() => return Err(DecodeError::Field("ns")),
            // It is about no collection, as a rotation of the server's keys is.
            (_, None) => b"",
        };
        Ok(parsed)
    }

    /// What an `applyOps` says of itself holds for each operation in it.
    #[inline(always)]
    fn inherit(&mut self, outer: &Self) {
        self.from_migrate |= outer.from_migrate;
        self.is_timeseries |= outer.is_timeseries;
        self.is_from_client |= outer.is_from_client;
        self.unknown_field = self.unknown_field.or(outer.unknown_field);
    }

    /// Whether this `applyOps`, which has no session, was nested in a client's `applyOps`. Such a command is logged
    /// alone, without the `$db` that marks a client's command, and so looks like the batches that later servers write.
    /// The difference is that a server's batch updates a user's document only together with the tables of an index
    /// build.
    fn is_nested_in_client_command(&self) -> bool {
        let Some(list) = self.o.and_then(|o| o.at(b"applyOps")?.as_array()) else { return false };
        let listed = || list.fields().filter_map(|element| element.ok()?.1.as_document());
        let text = |operation: Document<'a>, name: &[u8]| operation.at(name).and_then(Value::as_text);
        let updates_a_document = |operation| {
            text(operation, b"op") == Some(b"u")
                && operation.at(b"isTimeseries").is_none()
                && text(operation, b"ns").is_some_and(|ns| Filter::default().watches(Namespace::parse(ns)))
        };
        !self.from_migrate
            && !self.is_timeseries
            && listed().any(updates_a_document)
            && !listed().any(|operation| text(operation, b"op").is_some_and(known::is_op_without_document))
    }

    /// Notes what the `applyOps` command has besides its list.
    fn read_apply_ops_options(&mut self) -> Result<(), Malformed> {
        let mut unknown = None;
        for field in self.o.unwrap_or(Document::EMPTY).fields() {
            match field?.0 {
                b"$db" => self.is_from_client = true,
                name if known::is_field_of_apply_ops(name) => {}
                name => unknown = unknown.or(Some(name)),
            }
        }
        // A client's command comes with whatever its driver adds, such as a session and a read preference.
        self.unknown_field = self.unknown_field.or(unknown.filter(|_| !self.is_from_client));
        Ok(())
    }

    /// A command's name and argument, which are the first field of `o`.
    #[inline(always)]
    pub(super) fn command(&self) -> Result<Option<(&'a [u8], Value<'a>)>, DecodeError> {
        if !self.is_command() {
            return Ok(None);
        }
        let first = self.o.and_then(|o| o.fields().next()).ok_or(DecodeError::Field("o"))?;
        Ok(Some(first?))
    }
}

/// The part that an entry plays in a commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryRole {
    /// It commits its own operations, and no others.
    SelfContained,
    /// It holds operations that a later entry may commit.
    Part,
    /// It commits the entries that lead back from `previous`, and then its own operations.
    Last {
        previous: Timestamp,
        /// How many operations those entries hold, if the links lead on beyond them to the session's earlier writes.
        earlier_operations: Option<usize>,
    },
}

#[derive(Debug, Clone, Copy)]
pub struct Entry<'a> {
    pub commit: Commit<'a>,
    pub role: EntryRole,
    pub(super) operation: Operation<'a>,
}

impl<'a> Entry<'a> {
    pub fn parse(raw: Document<'a>) -> Result<Self, DecodeError> {
        let (mut ts, mut wall_millis, mut session, mut number) = (None, None, None, None);
        let (mut previous, mut multi_op_type) = (None, None);
        let operation = Operation::parse(raw, |name, value| match name {
            b"ts" => ts = value.as_timestamp(),
            b"wall" => wall_millis = value.as_date(),
            b"lsid" => session = value.as_document(),
            b"txnNumber" => number = value.as_integer(),
            b"prevOpTime" => previous = Some(value),
            b"multiOpType" => multi_op_type = value.as_integer(),
            _ => {}
        })?;
        let ts = Timestamp::from_bits(ts.ok_or(DecodeError::Field("ts"))?);
        let mut entry = Self {
            commit: Commit { ts, wall_millis, transaction: None },
            role: EntryRole::SelfContained,
            operation,
        };

        if let Some((name @ (b"applyOps" | b"commitTransaction" | b"abortTransaction"), _)) =
            operation.command()?
            && multi_op_type != Some(APPLIED_SEPARATELY)
            // How such an entry links to others is not known, so it is judged by its own operations.
            && operation.unknown_field != Some(b"multiOpType")
        {
            let (command, is_retryable) =
                (operation.o.unwrap_or(Document::EMPTY), multi_op_type == Some(APPLIED_ATOMICALLY));
            let transaction = session.zip(number).map(|(session, number)| TransactionId { session, number });
            entry.operation.is_from_client = session.is_none()
                && previous.is_none()
                && multi_op_type.is_none()
                && operation.is_nested_in_client_command();
            entry.commit.transaction = transaction.filter(|_| !is_retryable);
            entry.role = match link(previous, ts)? {
                _ if name == b"abortTransaction" => EntryRole::SelfContained,
                _ if awaits_commit(command)? => EntryRole::Part,
                Some(previous) if is_retryable => match earlier_operations(command)? {
                    0 => EntryRole::SelfContained,
                    count => EntryRole::Last { previous, earlier_operations: Some(count) },
                },
                Some(previous) => EntryRole::Last { previous, earlier_operations: None },
                None if name == b"commitTransaction" => return Err(DecodeError::Field("prevOpTime")),
                None => EntryRole::SelfContained,
            };
        }
        Ok(entry)
    }

    /// The `ts` of an entry, without reading the rest.
    pub fn ts_of(raw: Document<'_>) -> Result<Timestamp, DecodeError> {
        raw.get("ts")?.and_then(Value::as_timestamp).map(Timestamp::from_bits).ok_or(DecodeError::Field("ts"))
    }

    /// The entry before this one in its transaction. Only `ts` and `prevOpTime` are read.
    pub fn previous_of(raw: Document<'_>) -> Result<Option<Timestamp>, DecodeError> {
        link(raw.get("prevOpTime")?, Self::ts_of(raw)?)
    }

    /// The operations that this entry holds, with `applyOps` opened up.
    #[inline]
    pub fn operations(&self) -> Operations<'a> {
        Operations { own: Some(self.operation), lists: Vec::new() }
    }

    /// The operations of an earlier entry of the transaction that `last` commits. An unknown field in `last` counts
    /// against each of them.
    pub fn operations_committed_by(&self, last: &Self) -> Result<Operations<'a>, DecodeError> {
        let mut commit = last.operation;
        if let Some((b"applyOps", _)) = commit.command()? {
            commit.read_apply_ops_options()?;
        }
        let unknown_field = self.operation.unknown_field.or(commit.unknown_field);
        Ok(Operations { own: Some(Operation { unknown_field, ..self.operation }), lists: Vec::new() })
    }

    /// The length of its `applyOps`.
    pub fn operation_count(&self) -> usize {
        listed_operations(self.operation.o.unwrap_or(Document::EMPTY))
    }
}

fn listed_operations(command: Document<'_>) -> usize {
    command.at(b"applyOps").and_then(Value::as_array).map_or(0, |list| list.fields().count())
}

/// How many operations the earlier entries of a retryable write hold. The entry's `count` covers all entries of the
/// write, and is absent if there is only one.
fn earlier_operations(command: Document<'_>) -> Result<usize, DecodeError> {
    let Some(count) = command.get("count")? else { return Ok(0) };
    let count = count.as_integer().and_then(|count| usize::try_from(count).ok());
    count.and_then(|count| count.checked_sub(listed_operations(command))).ok_or(DecodeError::Field("count"))
}

fn awaits_commit(command: Document<'_>) -> Result<bool, Malformed> {
    for field in command.fields() {
        if let (b"partialTxn" | b"prepare", flag) = field?
            && flag.is_true()
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// A link must lead backwards, so that every chain ends.
fn link(previous: Option<Value<'_>>, from: Timestamp) -> Result<Option<Timestamp>, DecodeError> {
    let Some(previous) = previous else { return Ok(None) };
    match previous.as_document().map(Entry::ts_of) {
        Some(Ok(Timestamp::ZERO)) => Ok(None),
        Some(Ok(ts)) if ts < from => Ok(Some(ts)),
        _ => Err(DecodeError::Field("prevOpTime")),
    }
}

pub struct Operations<'a> {
    own: Option<Operation<'a>>,
    /// The `applyOps` arrays being read, innermost last, each with the command that it is in.
    lists: Vec<(Fields<'a>, Operation<'a>)>,
}

impl<'a> Operations<'a> {
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Operation<'a>>, DecodeError> {
        while let Some(mut operation) = self.next_listed()? {
            let Some((b"applyOps", list)) = operation.command()? else { return Ok(Some(operation)) };
            if self.lists.len() == MAX_DEPTH {
                return Err(Malformed::Depth.into());
            }
            let list = list.as_array().ok_or(DecodeError::Field("applyOps"))?;
            operation.read_apply_ops_options()?;
            self.lists.push((list.fields(), operation));
        }
        Ok(None)
    }

    #[inline(always)]
    fn next_listed(&mut self) -> Result<Option<Operation<'a>>, DecodeError> {
        while let Some((list, outer)) = self.lists.last_mut() {
            if let Some(element) = list.next() {
                let raw = element?.1.as_document().ok_or(DecodeError::Field("applyOps"))?;
                let mut operation = Operation::read(raw)?;
                operation.inherit(outer);
                return Ok(Some(operation));
            }
            self.lists.pop();
        }
        Ok(self.own.take())
    }
}

pub(super) fn owned_text(value: Value<'_>) -> Option<String> {
    value.as_text().map(|text| String::from_utf8_lossy(text).into_owned())
}
