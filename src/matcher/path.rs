//! The values that a dotted path leads to, as the server's matcher finds them.

use crate::event::reads_as_index;
use crate::raw::{Document, Value};

/// `None` stands for a field that is missing.
pub type Test<'t> = &'t dyn Fn(Option<Value<'_>>) -> bool;

/// Whether any value at the path passes the test.
pub fn any_at(document: Document<'_>, path: &[String], test: Test<'_>) -> bool {
    let Some((name, rest)) = path.split_first() else { return test(Some(document.into())) };
    let Some(value) = document.get(name).ok().flatten() else { return test(None) };
    match (value.as_array(), value.as_document()) {
        // An array at the end of the path counts both as its elements and as a whole.
        (Some(array), _) if rest.is_empty() => {
            array.fields().flatten().any(|(_, element)| test(Some(element))) || test(Some(value))
        }
        (Some(array), _) => any_in_elements(array, rest, test),
        (_, Some(inner)) => any_at(inner, rest, test),
        _ => test(Some(value).filter(|_| rest.is_empty())),
    }
}

/// The path goes on in each element that is a document, and also in the one element whose index is its next step. No other
/// element counts, not even as a missing field.
fn any_in_elements(array: Document<'_>, path: &[String], test: Test<'_>) -> bool {
    let Some((step, rest)) = path.split_first() else { return false };
    let in_indexed = |element: Value<'_>| match (element.as_document(), element.as_array()) {
        _ if rest.is_empty() => test(Some(element)),
        (Some(inner), _) => any_at(inner, rest, test),
        (_, Some(inner)) => any_in_elements(inner, rest, test),
        _ => false,
    };
    array.fields().flatten().any(|(index, element)| {
        element.as_document().is_some_and(|inner| any_at(inner, path, test))
            || (index == step.as_bytes() && in_indexed(element))
    })
}

/// Whether a change at this dotted path can alter what is found at `path`. Within an array, any change can.
pub fn is_affected_by(path: &[String], changed: &[u8]) -> bool {
    let steps = path.iter().map(String::as_bytes).zip(changed.split(|&byte| byte == b'.'));
    // A backslash may be an escape, and then the steps are not the names.
    let mut plain = steps.enumerate().take_while(|&(depth, (own, changed))| {
        !changed.contains(&b'\\') && (depth == 0 || !(reads_as_index(own) || reads_as_index(changed)))
    });
    plain.all(|(_, (own, changed))| own == changed)
}
