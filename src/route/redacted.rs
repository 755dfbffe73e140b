use super::Redaction;
use super::ambiguous::Shown;
use super::redact::RedactedEdit;
use crate::change_stream::{DescribedUpdate, Edit};
use crate::event::{Change, Event, Images, Segment, UpdateForm};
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
    /// `current` is the document as it is now, if the event [needs it](Redaction::needs_document).
    pub fn new(
        redaction: &Redaction,
        event: &Event<'_>,
        images: Images<'_>,
        current: Option<Document<'_>>,
    ) -> Result<Self, DecodeError> {
        let document = |document: Option<Document<'_>>| document.map(|it| redaction.document(it)).transpose();
        let shown = document(current.filter(|_| redaction.needs_document(&event.change)))?;
        let shown = shown.as_ref().map(DocumentBuf::view);
        let (body, edits) = match event.change {
            Change::Update { form: UpdateForm::Logged(logged), .. } => {
                let update = redaction.update(logged)?;
                let whole =
                    shown.map(|shown| redaction.with_ambiguous_operators(logged, update.view(), shown));
                (whole.or(Some(update)), Vec::new())
            }
            Change::Update { form: UpdateForm::Described(described), .. } => {
                let DescribedUpdate { edits, is_disambiguated, .. } = DescribedUpdate::parse(described)?;
                let edits = edits.iter().map(|(path, edit)| match shown.map(|shown| (shown, dotted(path))) {
                    Some((shown, path)) if redaction.depends_on_digits(&path) => {
                        Ok(Shown::at(shown.into(), &path).in_place_of(*edit).into())
                    }
                    _ => redaction.edit(path, is_disambiguated, *edit),
                });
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

impl From<Option<Edit<'_>>> for RedactedEdit {
    fn from(published: Option<Edit<'_>>) -> Self {
        match published {
            None => Self::Hidden,
            Some(Edit::Set(value)) => Self::Set(DocumentBuf::of("", value)),
            Some(Edit::Remove) => Self::Removed,
            Some(Edit::Truncate(_)) => Self::Unchanged,
        }
    }
}

fn dotted(path: &[Segment<'_>]) -> Vec<u8> {
    let steps = path.iter().map(|step| match step {
        Segment::Name(name) => name.to_vec(),
        Segment::Index(index) => index.to_string().into_bytes(),
    });
    Vec::from_iter(steps).join(&b'.')
}
