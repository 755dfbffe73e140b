use bson::{Bson, Document};

use super::UpdateDescription;

/// MongoDB refuses an update that would pad an array further.
const MAX_PADDING: usize = 1_500_000;

/// The update cannot have been made to this document, so an earlier event was missed or applied twice.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the document has no place for the path {path:?}")]
#[non_exhaustive]
pub struct ApplyError {
    /// The path, as the update has it.
    pub path: String,
}

/// Turns a document as it was before an update into the document after it.
///
/// Values come out as on the server, and with `--json canonical` so do the types of numbers. The order of fields may
/// not, since an event does not say when a field moved.
///
/// # Errors
///
/// If a path leads through a value that has no such field or element. The document may then be partly updated.
pub fn apply_update(document: &mut Document, update: &UpdateDescription) -> Result<(), ApplyError> {
    let mut root = Bson::Document(std::mem::take(document));
    let truncations =
        update.truncated_arrays.iter().map(|array| (&array.field, Edit::Truncate(array.new_size)));
    let removals = update.removed_fields.iter().map(|path| (path, Edit::Remove));
    let assignments = update.updated_fields.iter().map(|(path, value)| (path, Edit::Set(value)));
    let applied = truncations.chain(removals).chain(assignments).try_for_each(|(path, edit)| {
        edit.apply(&mut root, &steps(update, path)).ok_or_else(|| ApplyError { path: path.clone() })
    });
    if let Bson::Document(updated) = root {
        *document = updated;
    }
    applied
}

/// Whether a step is a name or an index follows from what it steps into.
fn steps(update: &UpdateDescription, path: &str) -> Vec<String> {
    match update.disambiguated_paths.get(path) {
        Some(steps) => {
            steps.iter().map(|step| step.as_str().map_or_else(|| step.to_string(), str::to_owned)).collect()
        }
        None => path.split('.').map(str::to_owned).collect(),
    }
}

enum Edit<'a> {
    Truncate(usize),
    Remove,
    Set(&'a Bson),
}

impl Edit<'_> {
    fn apply(self, root: &mut Bson, steps: &[String]) -> Option<()> {
        let (last, way) = steps.split_last()?;
        let parent = way.iter().try_fold(root, |parent, step| {
            // Before 5.0 an update logs its path alone, and none of the documents that it makes on the way.
            if let (Self::Set(_), Bson::Document(fields)) = (&self, &mut *parent) {
                fields.entry(step.clone()).or_insert_with(|| Document::new().into());
            }
            child(parent, step)
        })?;
        match (self, parent) {
            (Self::Truncate(length), parent) => child(parent, last)?.as_array_mut()?.truncate(length),
            (Self::Remove, Bson::Document(fields)) => drop(fields.remove(last)),
            // MongoDB leaves a null where an element is unset.
            (Self::Remove, parent) => *child(parent, last)? = Bson::Null,
            (Self::Set(value), Bson::Document(fields)) => drop(fields.insert(last, value)),
            (Self::Set(value), parent) => {
                let elements = parent.as_array_mut()?;
                let index =
                    last.parse::<usize>().ok().filter(|&index| index <= elements.len() + MAX_PADDING)?;
                elements.resize(elements.len().max(index + 1), Bson::Null);
                elements[index] = value.clone();
            }
        }
        Some(())
    }
}

fn child<'a>(parent: &'a mut Bson, step: &str) -> Option<&'a mut Bson> {
    match parent {
        Bson::Document(fields) => fields.get_mut(step),
        Bson::Array(elements) => elements.get_mut(step.parse::<usize>().ok()?),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;

    #[test]
    fn an_assignment_makes_the_documents_on_its_way() {
        let mut document = doc! {};
        let update =
            UpdateDescription { updated_fields: doc! { "a.b.c": 1 }, ..UpdateDescription::default() };
        assert_eq!(apply_update(&mut document, &update), Ok(()));
        assert_eq!(document, doc! { "a": { "b": { "c": 1 } } });
    }

    #[test]
    fn a_path_that_the_document_has_no_place_for_is_an_error() {
        for path in ["n.x", "list.x", "list.9.x", "list.4000000000"] {
            let mut document = doc! { "n": 1, "list": [1] };
            let update =
                UpdateDescription { updated_fields: doc! { path: 1 }, ..UpdateDescription::default() };
            assert_eq!(apply_update(&mut document, &update), Err(ApplyError { path: path.to_owned() }));
            assert_eq!(document, doc! { "n": 1, "list": [1] });
        }
    }
}
