//! From a filter in BSON to a [`Predicate`]. An error says what is wrong, and what to write.

use std::cmp::Ordering::{Equal, Greater, Less};

use super::compare::compare;
use super::predicate::{Condition, Operand, Predicate};
use crate::raw::{Document, Kind, Value};

const OPERATORS: &str =
    "a filter takes $and and $or, and on a field $eq, $ne, $gt, $gte, $lt, $lte, $in, $nin, $exists and $not";
const MAX_PATH_NAMES: usize = 200;

type Parsed<T> = Result<T, String>;

pub fn parse(filter: Document<'_>) -> Parsed<Predicate> {
    let clause = |(name, value): (&str, Value<'_>)| match name {
        "$and" => clauses(name, value).map(Predicate::And),
        "$or" => clauses(name, value).map(Predicate::Or),
        _ if name.starts_with('$') => Err(unknown(name)),
        _ => match operators_in(value) {
            Some(operators) => conditions(&path(name)?, operators),
            None => Ok(Predicate::Field(path(name)?, Condition::Compare(&[Equal], operand(value)?))),
        },
    };
    fields(filter).map(clause).collect::<Parsed<_>>().map(Predicate::And)
}

fn clauses(operator: &str, list: Value<'_>) -> Parsed<Vec<Predicate>> {
    let wrong_shape = || format!("{operator} takes a list of one or more filters");
    let list = list.as_array().filter(|&it| it != Document::EMPTY).ok_or_else(wrong_shape)?;
    fields(list).map(|(_, filter)| parse(filter.as_document().ok_or_else(wrong_shape)?)).collect()
}

fn conditions(path: &[String], operators: Document<'_>) -> Parsed<Predicate> {
    let field = |condition| Predicate::Field(path.to_vec(), condition);
    let not = |negated| Predicate::Not(Box::new(negated));
    let condition = |(operator, value): (&str, Value<'_>)| {
        let comparison = |passing| operand(value).map(|it| field(Condition::Compare(passing, it)));
        match operator {
            "$eq" => comparison(&[Equal]),
            "$ne" => comparison(&[Equal]).map(not),
            "$gt" => comparison(&[Greater]),
            "$gte" => comparison(&[Greater, Equal]),
            "$lt" => comparison(&[Less]),
            "$lte" => comparison(&[Less, Equal]),
            "$in" => members(operator, value).map(field),
            "$nin" => members(operator, value).map(field).map(not),
            "$exists" => match value.as_integer().map_or(value.is_true(), |number| number != 0) {
                true => Ok(field(Condition::Exists)),
                false if value.kind() == Kind::Bool || value.as_integer().is_some() => {
                    Ok(not(field(Condition::Exists)))
                }
                false => Err("$exists takes true or false".to_owned()),
            },
            "$not" => {
                let negated =
                    operators_in(value).ok_or(r#"$not takes operators, as in {"$not": {"$gt": 5}}"#)?;
                conditions(path, negated).map(not)
            }
            _ => Err(unknown(operator)),
        }
    };
    fields(operators).map(condition).collect::<Parsed<_>>().map(Predicate::And)
}

fn members(operator: &str, list: Value<'_>) -> Parsed<Condition> {
    let list = list.as_array().ok_or_else(|| format!("{operator} takes a list of values"))?;
    let mut operands = fields(list).map(|(_, value)| operand(value)).collect::<Parsed<Vec<_>>>()?;
    operands.sort_by(|one, other| compare(one.value(), other.value()));
    Ok(Condition::In(operands))
}

fn operand(value: Value<'_>) -> Parsed<Operand> {
    check_is_literal(value).map(|()| Operand::new(value))
}

/// The server would compare with an operator within a value as it is written, which is never what was meant.
fn check_is_literal(value: Value<'_>) -> Parsed<()> {
    if matches!(value.kind(), Kind::Regex | Kind::Undefined | Kind::Code | Kind::CodeWithScope) {
        return Err(format!("a regular expression, code or undefined is not supported: {OPERATORS}"));
    }
    fields(value.as_document().or(value.as_array()).unwrap_or(Document::EMPTY)).try_for_each(|(name, inner)| {
        if name.starts_with('$') && !matches!(name, "$ref" | "$id" | "$db") {
            return Err(format!(
                r#"{name:?} stands within a value; for a field within another, write {{"a.b": {{{name:?}: ..}}}}"#
            ));
        }
        check_is_literal(inner)
    })
}

/// As for the server, the first name tells operators from a document to compare with.
fn operators_in(value: Value<'_>) -> Option<Document<'_>> {
    let is_operator = |name: &str| name.starts_with('$') && name != "$ref";
    value.as_document().filter(|&it| fields(it).next().is_some_and(|(name, _)| is_operator(name)))
}

fn path(dotted: &str) -> Parsed<Vec<String>> {
    let names = Vec::from_iter(dotted.split('.').map(str::to_owned));
    let is_misplaced =
        |name: &String| name.is_empty() || (name.starts_with('$') && name != "$id" && name != "$ref");
    if names.len() > MAX_PATH_NAMES || names.iter().any(is_misplaced) {
        return Err(format!(
            "{dotted:?} is no path: write up to {MAX_PATH_NAMES} field names joined by dots"
        ));
    }
    Ok(names)
}

fn unknown(operator: &str) -> String {
    format!("{operator:?} is not supported there: {OPERATORS}")
}

/// The filter was made from JSON, so it is well formed and its names are text.
fn fields(document: Document<'_>) -> impl Iterator<Item = (&str, Value<'_>)> {
    document.fields().flatten().map(|(name, value)| (str::from_utf8(name).unwrap_or_default(), value))
}
