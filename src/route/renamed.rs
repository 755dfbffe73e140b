use std::cell::Cell;

use super::rename::{Place, Renaming};
use crate::event::{Change, DocumentKey, Event, Images, Segment, UpdateForm};
use crate::raw::{Document, DocumentBuf, Malformed};

/// The parts of an event that hold field names, under their published names.
pub struct Renamed {
    key: Option<DocumentBuf>,
    /// The event's document, or the values that its update sets.
    body: DocumentBuf,
    /// For each path of an update, the names among its steps.
    names: Vec<Vec<Vec<u8>>>,
    before: Option<DocumentBuf>,
    after: Option<DocumentBuf>,
    /// Whether a stored field has had to make way for a renamed one.
    pub has_clash: bool,
}

impl Renamed {
    pub fn new(renaming: &Renaming, event: &Event<'_>, images: Images<'_>) -> Result<Self, Malformed> {
        let has_clash = Cell::default();
        let top = renaming.top(&has_clash);
        let renamed = |document: Option<Document<'_>>| document.map(|it| top.fields(it)).transpose();
        let (mut body, mut names) = (renamed(event.change.document())?.unwrap_or_default(), Vec::new());
        if let Change::Update { description, .. } = &event.change {
            let mut values = description.updated().map(|(_, value)| value);
            for steps in description.steps() {
                let (published, place) = follow(top, &steps);
                values.next().map(|value| place.push(&mut body, b"", value)).transpose()?;
                names.push(published);
            }
        }
        let key = match event.change.key() {
            Some(DocumentKey::Fields(fields)) => renamed(Some(fields))?,
            _ => None,
        };
        let (before, after) = (renamed(images.before)?, renamed(images.after)?);
        Ok(Self { key, body, names, before, after, has_clash: has_clash.get() })
    }

    /// `None` if the event is about no document.
    pub fn event<'a>(&'a self, original: &Event<'a>) -> Option<Event<'a>> {
        let key = self.key.as_ref().map(|it| DocumentKey::Fields(it.view())).or(original.change.key())?;
        let change = match &original.change {
            Change::Insert { .. } => Change::Insert { key, document: self.body.view() },
            Change::Replace { .. } => Change::Replace { key, document: self.body.view() },
            Change::Update { description, .. } => {
                let steps =
                    description.steps().zip(&self.names).map(|(steps, names)| with_names(&steps, names));
                let values = self.body.view().fields().flatten().map(|(_, value)| value);
                let description = description.with_edits(steps, values);
                Change::Update { key, description, form: UpdateForm::Described(Document::EMPTY) }
            }
            _ => Change::Delete { key },
        };
        Some(Event { change, ..*original })
    }

    pub fn images(&self) -> Images<'_> {
        Images {
            before: self.before.as_ref().map(DocumentBuf::view),
            after: self.after.as_ref().map(DocumentBuf::view),
        }
    }
}

/// The published names along a path, and the place at its end.
fn follow<'r>(mut place: Place<'r>, steps: &[Segment<'_>]) -> (Vec<Vec<u8>>, Place<'r>) {
    let mut names = Vec::new();
    for step in steps {
        if let Segment::Name(stored) = step {
            let published;
            (published, place) = place.field(stored);
            names.push(published);
        }
    }
    (names, place)
}

fn with_names<'a>(steps: &[Segment<'_>], names: &'a [Vec<u8>]) -> Vec<Segment<'a>> {
    let mut names = names.iter();
    let step = |step: &Segment<'_>| match *step {
        Segment::Index(index) => Some(Segment::Index(index)),
        Segment::Name(_) => names.next().map(|name| Segment::Name(name)),
    };
    steps.iter().filter_map(step).collect()
}
