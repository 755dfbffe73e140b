use super::Redaction;
use super::redact::RedactedEdit;
use crate::change_stream::{DescribedUpdate, Edit};
use crate::event::{Change, Event, Images, UpdateForm};
use crate::oplog::{self, DecodeError};
use crate::raw::{Document, DocumentBuf};

/// The parts of an event that hold users' values, after the rules.
pub struct Redacted {
    body: Option<DocumentBuf>,
    /// One for each edit of an update that a change stream has described.
    edits: Vec<RedactedEdit>,
    before: Option<DocumentBuf>,
    after: Option<DocumentBuf>,
}

impl Redacted {
    pub fn new(redaction: &Redaction, event: &Event<'_>, images: Images<'_>) -> Result<Self, DecodeError> {
        let document = |document: Option<Document<'_>>| document.map(|it| redaction.document(it)).transpose();
        let (body, edits) = match event.change {
            Change::Update { form: UpdateForm::Logged(logged), .. } => {
                (Some(redaction.update(logged)?), Vec::new())
            }
            Change::Update { form: UpdateForm::Described(described), .. } => {
                let DescribedUpdate { edits, is_disambiguated, .. } = DescribedUpdate::parse(described)?;
                let edits = edits.iter().map(|(path, edit)| redaction.edit(path, is_disambiguated, *edit));
                (None, edits.collect::<Result<_, _>>()?)
            }
            _ => (document(event.change.document())?, Vec::new()),
        };
        Ok(Self { body, edits, before: document(images.before)?, after: document(images.after)? })
    }

    /// `None` if the event itself holds no value.
    pub fn event<'a>(&'a self, original: &Event<'a>) -> Result<Option<Event<'a>>, DecodeError> {
        let change = match (&original.change, self.body.as_ref().map(DocumentBuf::view)) {
            (&Change::Insert { key, .. }, Some(document)) => Change::Insert { key, document },
            (&Change::Replace { key, .. }, Some(document)) => Change::Replace { key, document },
            (&Change::Update { key, form: UpdateForm::Described(described), .. }, _) => {
                let description = self.redacted_edits(DescribedUpdate::parse(described)?).description();
                // The form is left empty, so that no hidden value can be reached through the redacted event.
                Change::Update { key, description, form: UpdateForm::Described(Document::EMPTY) }
            }
            (&Change::Update { key, .. }, Some(logged)) => Change::Update {
                key,
                description: oplog::describe(logged)?,
                form: UpdateForm::Logged(logged),
            },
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

    fn redacted_edits<'a>(&'a self, mut update: DescribedUpdate<'a>) -> DescribedUpdate<'a> {
        let edits = update.edits.into_iter().zip(&self.edits).filter_map(|((path, edit), redacted)| {
            let edit = match redacted {
                RedactedEdit::Hidden => return None,
                RedactedEdit::Unchanged => edit,
                RedactedEdit::Removed => Edit::Remove,
                RedactedEdit::Set(holder) => Edit::Set(holder.view().fields().next()?.ok()?.1),
            };
            Some((path, edit))
        });
        update.edits = edits.collect();
        update
    }
}
