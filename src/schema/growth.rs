//! What one collection's rules mean for the schema of its topic.

use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::format::row::{ColumnType, Inference, Layout, MAX_COLUMNS, RowSchema};
use crate::raw::{Document, DocumentBuf, Value};
use crate::route::Plan;
use crate::sink::Route;

fn with_inference<T>(plan: &Plan, work: impl FnOnce(Inference<'_>) -> T) -> T {
    work(Inference { shape: &plan.shape, hides: &|path| plan.hides(path), hashes: &|path| plan.hashes(path) })
}

/// See [`Inference::wants_column`].
#[inline]
pub fn wants_column(plan: &Plan, stored: &RowSchema, layout: &Layout, document: Document<'_>) -> bool {
    let renamed = plan.renaming.as_ref().and_then(|renaming| renaming.document(document).ok());
    let document = renamed.as_ref().map_or(document, DocumentBuf::view);
    with_inference(plan, |inference| inference.wants_column(stored, layout, document))
}

/// Those that match the rules' filter, after redaction and renames. A malformed document is left out, and reported when it is encoded.
pub fn redacted_documents<'a>(
    plan: &Plan,
    documents: impl Iterator<Item = Document<'a>>,
) -> Vec<DocumentBuf> {
    let shaped =
        |document: Document<'_>| Some(plan.shaped(document).ok()?.unwrap_or_else(|| document.into()));
    documents.filter(|&it| plan.matches(it)).filter_map(shaped).collect()
}

/// See [`Inference::extend`].
pub fn extended(
    plan: &Plan,
    stored: Option<&RowSchema>,
    validator: Option<&DocumentBuf>,
    first_id: Option<Value<'_>>,
    redacted: &[DocumentBuf],
) -> RowSchema {
    let documents = Vec::from_iter(redacted.iter().map(DocumentBuf::view));
    let renamed = plan.renaming.as_ref().zip(validator).map(|(renaming, it)| renaming.validator(it.view()));
    let validator = renamed.as_ref().or(validator);
    with_inference(plan, |it| it.extend(stored, validator.map(DocumentBuf::view), first_id, &documents))
}

/// The schema that is published. A column whose field a rule has come to hide stays stored, so that it would have its old
/// type if it came back.
pub fn visible(plan: &Plan, stored: &RowSchema) -> RowSchema {
    stored.only(|column| !plan.hides(&column.path))
}

/// Fails unless the schema, which has been [`extended`], has each column of the rules as they declare it.
pub fn check_declared_columns(route: &Route, schema: &RowSchema) -> Result<()> {
    for declared in route.plan.shape.columns.iter().flatten().filter(|it| !route.plan.hides(&it.path)) {
        if route.plan.hashes(&declared.path) && !takes_hashes(declared.kind) {
            let cause = format!(
                "the rules hash {:?} of {}, but declare it as {}",
                declared.path,
                route.namespace(),
                declared.kind
            );
            return Err(Failure::usage(Code::ColumnConflict, cause, "declare it as string")
                .with_ns(&*route.destination.namespace));
        }
        let obstacle = match schema.columns.iter().find(|column| column.has_name_of(&declared.path)) {
            Some(column) if column == declared => continue,
            Some(column) => format!("has {:?} as {} already", column.path, column.kind),
            None => format!("has its {MAX_COLUMNS} columns already"),
        };
        let (namespace, topic) = (route.namespace(), &route.destination.topic);
        let failure = Failure::usage(
            Code::ColumnConflict,
            format!(
                "a rule gives {namespace} the column {:?} as {}, but the schema of {topic} {obstacle}, and a column never changes",
                declared.path, declared.kind
            ),
            "declare the columns as `optail schema` shows them. Or begin a new table, with another topic in the rule or \
             another --name, and --from snapshot",
        );
        return Err(failure.with_ns(namespace.full_name()).with_topic(topic));
    }
    Ok(())
}

/// A warning, if a rule has come to hide fields that have columns, or to hash those whose columns take no text. Their rows
/// would never replace the old values.
pub fn stale_columns(route: &Route, stored: &RowSchema) -> Option<Failure> {
    let plan = &route.plan;
    let stale = stored
        .columns
        .iter()
        .filter(|it| plan.hides(&it.path) || (plan.hashes(&it.path) && !takes_hashes(it.kind)));
    let names = Vec::from_iter(stale.map(|column| column.name())).join(", ");
    (!names.is_empty()).then(|| {
        let cause = format!(
            "the rules hide or hash fields of {} that have had these columns: {names}",
            route.namespace()
        );
        Failure::usage(
            Code::ColumnHidden,
            cause,
            "if a table has that collection's values in them, clear those",
        )
    })
}

fn takes_hashes(kind: ColumnType) -> bool {
    matches!(kind, ColumnType::String | ColumnType::Json)
}
