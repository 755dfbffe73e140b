use super::DecodeError;
use crate::event::{Commit, Namespace, Timestamp, Transaction};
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
    /// The server is moving data, not changing it.
    pub(super) from_migrate: bool,
}

impl<'a> Operation<'a> {
    pub fn namespace(&self) -> Namespace<'a> {
        Namespace::parse(self.ns)
    }

    /// A copy that outlives its entry, for [`read`](Self::read).
    pub fn copy(self) -> DocumentBuf {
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
                _ => other(name, value),
            }
        }
        parsed.op = op.ok_or(DecodeError::Field("op"))?;
        parsed.ns = if parsed.op == b"n" { b"" } else { ns.ok_or(DecodeError::Field("ns"))? };
        Ok(parsed)
    }

    /// A command's name and argument, which are the first field of `o`.
    #[inline(always)]
    pub(super) fn command(&self) -> Result<Option<(&'a [u8], Value<'a>)>, DecodeError> {
        if self.op != b"c" {
            return Ok(None);
        }
        let first = self.o.and_then(|o| o.fields().next()).ok_or(DecodeError::Field("o"))?;
        Ok(Some(first?))
    }
}

/// The part that an entry plays in a commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It commits its own operations, and no others.
    Whole,
    /// It holds operations that a later entry may commit.
    Part,
    /// It commits the entries that lead back from `previous`, and then its own operations.
    Last { previous: Timestamp },
}

#[derive(Debug, Clone, Copy)]
pub struct Entry<'a> {
    pub commit: Commit<'a>,
    pub role: Role,
    pub(super) operation: Operation<'a>,
}

/// `multiOpType` of a retryable bulk write. It is logged like a transaction, but each entry stands alone.
const APPLIED_SEPARATELY: i64 = 1;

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
        let mut entry =
            Self { commit: Commit { ts, wall_millis, transaction: None }, role: Role::Whole, operation };

        if let Some((name @ (b"applyOps" | b"commitTransaction" | b"abortTransaction"), _)) =
            operation.command()?
            && multi_op_type != Some(APPLIED_SEPARATELY)
        {
            entry.commit.transaction =
                session.zip(number).map(|(session, number)| Transaction { session, number });
            entry.role = match link(previous, ts)? {
                _ if name == b"abortTransaction" => Role::Whole,
                _ if awaits_commit(operation.o.unwrap_or(Document::EMPTY))? => Role::Part,
                Some(previous) => Role::Last { previous },
                None if name == b"commitTransaction" => return Err(DecodeError::Field("prevOpTime")),
                None => Role::Whole,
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
    /// The `applyOps` arrays being read, innermost last, each with its `fromMigrate`.
    lists: Vec<(Fields<'a>, bool)>,
}

impl<'a> Operations<'a> {
    #[inline(always)]
    pub fn next(&mut self) -> Result<Option<Operation<'a>>, DecodeError> {
        while let Some(operation) = self.next_listed()? {
            let Some((b"applyOps", list)) = operation.command()? else { return Ok(Some(operation)) };
            if self.lists.len() == MAX_DEPTH {
                return Err(Malformed::Depth.into());
            }
            let list = list.as_array().ok_or(DecodeError::Field("applyOps"))?;
            self.lists.push((list.fields(), operation.from_migrate));
        }
        Ok(None)
    }

    #[inline(always)]
    fn next_listed(&mut self) -> Result<Option<Operation<'a>>, DecodeError> {
        while let Some((list, from_migrate)) = self.lists.last_mut() {
            if let Some(element) = list.next() {
                let raw = element?.1.as_document().ok_or(DecodeError::Field("applyOps"))?;
                let mut operation = Operation::read(raw)?;
                operation.from_migrate |= *from_migrate;
                return Ok(Some(operation));
            }
            self.lists.pop();
        }
        Ok(self.own.take())
    }
}
