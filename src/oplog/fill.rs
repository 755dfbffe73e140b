//! The steps by which `$out` and similar commands fill a collection. They give no events, but a replay has no server to
//! snapshot, and so rebuilds the result from them.

use super::Operation;
use crate::event::Namespace;
use crate::raw::{Document, Value};

pub enum FillStep<'a> {
    Create {
        is_capped: bool,
    },
    Insert(Document<'a>),
    Delete,
    Rename {
        to: Namespace<'a>,
    },
    Drop,
    /// A write after which the collection's contents are not known.
    Unknown,
}

impl<'a> Operation<'a> {
    /// The collection whose documents this operation changes, whether or not that is watched.
    pub fn fill_step(&self) -> Option<(Namespace<'a>, FillStep<'a>)> {
        let namespace = self.namespace();
        let Some((name, argument)) = self.command().ok()? else {
            let step = match (self.op, self.o) {
                _ if self.is_timeseries || super::known::is_op_without_document(self.op) => return None,
                _ if self.unknown_field.is_some() => FillStep::Unknown,
                (b"i", Some(document)) => FillStep::Insert(document),
                (b"d", _) => FillStep::Delete,
                _ => FillStep::Unknown,
            };
            return Some((namespace, step));
        };
        let (command, argument) = (self.o?, argument.as_text()?);
        match name {
            b"create" => {
                // A shard marks the `create` of a collection that only moves to it.
                let is_capped = command.at(b"capped").is_some_and(Value::is_true) && !self.from_migrate;
                Some((namespace.collection(argument), FillStep::Create { is_capped }))
            }
            b"drop" => Some((namespace.collection(argument), FillStep::Drop)),
            b"renameCollection" => {
                let to = Namespace::parse(command.at(b"to")?.as_text()?);
                Some((Namespace::parse(argument), FillStep::Rename { to }))
            }
            _ => None,
        }
    }

    /// The same write without `fromMigrate`, so that it gives an event.
    pub fn unmarked(self) -> Self {
        Self { from_migrate: false, ..self }
    }
}
