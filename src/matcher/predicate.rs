//! A parsed filter, and its verdict on a document.

use std::cmp::Ordering;

use super::compare::{compare, is_nan, type_rank};
use super::path::any_at;
use crate::raw::{Document, DocumentBuf, Kind, Value};

#[derive(Debug)]
pub enum Predicate {
    And(Vec<Self>),
    Or(Vec<Self>),
    Not(Box<Self>),
    /// It holds if any value at the path meets the condition.
    Field(Vec<String>, Condition),
}

#[derive(Debug)]
pub enum Condition {
    Exists,
    /// The orders, of the field's value to the operand, that pass.
    Compare(&'static [Ordering], Operand),
    /// The operands are sorted.
    In(Vec<Operand>),
}

/// One value, held as a document's only field.
#[derive(Debug)]
pub struct Operand(DocumentBuf);

impl Operand {
    pub fn new(value: Value<'_>) -> Self {
        Self(DocumentBuf::of("", value))
    }

    pub fn value(&self) -> Value<'_> {
        self.0.view().fields().flatten().next().map_or(Value::NULL, |(_, value)| value)
    }
}

impl Predicate {
    /// `None` if the verdict depends on a top-level field that is not known.
    pub fn verdict(&self, document: Document<'_>, is_known: &impl Fn(&str) -> bool) -> Option<bool> {
        let decide = |clauses: &[Self], decisive: bool| {
            let mut otherwise = Some(!decisive);
            for clause in clauses {
                match clause.verdict(document, is_known) {
                    Some(verdict) if verdict == decisive => return Some(decisive),
                    Some(_) => {}
                    None => otherwise = None,
                }
            }
            otherwise
        };
        match self {
            Self::And(clauses) => decide(clauses, false),
            Self::Or(clauses) => decide(clauses, true),
            Self::Not(negated) => negated.verdict(document, is_known).map(|verdict| !verdict),
            Self::Field(path, condition) => {
                is_known(path.first()?).then(|| any_at(document, path, &|value| condition.is_met_by(value)))
            }
        }
    }

    pub fn visit_fields<'a>(&'a self, visit: &mut impl FnMut(&'a [String], &'a Condition)) {
        match self {
            Self::And(clauses) | Self::Or(clauses) => clauses.iter().for_each(|it| it.visit_fields(visit)),
            Self::Not(negated) => negated.visit_fields(visit),
            Self::Field(path, condition) => visit(path, condition),
        }
    }
}

impl Condition {
    fn is_met_by(&self, found: Option<Value<'_>>) -> bool {
        // A missing field compares as null does.
        let value = found.unwrap_or(Value::NULL);
        match self {
            Self::Exists => found.is_some(),
            Self::In(operands) => operands.binary_search_by(|it| compare(it.value(), value)).is_ok(),
            Self::Compare(passing, operand) => {
                let operand = operand.value();
                let is_comparable = matches!(operand.kind(), Kind::MinKey | Kind::MaxKey)
                    || (type_rank(value.kind()) == type_rank(operand.kind())
                        && is_nan(value) == is_nan(operand));
                is_comparable && passing.contains(&compare(value, operand))
            }
        }
    }

    pub fn has_text(&self) -> bool {
        match self {
            Self::Exists => false,
            Self::Compare(_, operand) => has_text(operand.value()),
            Self::In(operands) => operands.iter().any(|it| has_text(it.value())),
        }
    }
}

fn has_text(value: Value<'_>) -> bool {
    match value.as_document().or(value.as_array()) {
        Some(inner) => inner.fields().flatten().any(|(_, it)| has_text(it)),
        None => matches!(value.kind(), Kind::String | Kind::Symbol),
    }
}
