use super::Redaction;
use crate::event::{Change, Event, Images};
use crate::oplog::{self, DecodeError};
use crate::raw::{Document, DocumentBuf, Malformed};

/// The parts of an event that hold users' values, after the rules.
pub struct Redacted {
    body: Option<DocumentBuf>,
    before: Option<DocumentBuf>,
    after: Option<DocumentBuf>,
}

impl Redacted {
    pub fn new(redaction: &Redaction, event: &Event<'_>, images: Images<'_>) -> Result<Self, Malformed> {
        let document = |document: Option<Document<'_>>| document.map(|it| redaction.document(it)).transpose();
        let body = match event.change {
            Change::Update { logged, .. } => Some(redaction.update(logged)?),
            _ => document(event.change.document())?,
        };
        Ok(Self { body, before: document(images.before)?, after: document(images.after)? })
    }

    /// `None` if the event itself holds no value.
    pub fn event<'a>(&'a self, original: &Event<'a>) -> Result<Option<Event<'a>>, DecodeError> {
        let Some(body) = self.body.as_ref().map(DocumentBuf::view) else { return Ok(None) };
        let change = match original.change {
            Change::Insert { key, .. } => Change::Insert { key, document: body },
            Change::Replace { key, .. } => Change::Replace { key, document: body },
            Change::Update { key, .. } => {
                Change::Update { key, description: oplog::describe(body)?, logged: body }
            }
            _ => return Ok(None),
        };
        Ok(Some(Event { change, ..*original }))
    }

    pub fn images(&self) -> Images<'_> {
        Images {
            before: self.before.as_ref().map(DocumentBuf::view),
            after: self.after.as_ref().map(DocumentBuf::view),
        }
    }
}
