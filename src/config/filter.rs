//! A rule's `where`: a table in TOML, or a string of Extended JSON, which can also say `null`.

use serde_json::{Value as Tree, json};
use toml::de::{DeTable, DeValue};
use toml::{Spanned, Value};

use super::keys::normalised;
use crate::matcher::MatchExpression;

pub fn filter(written: &Value) -> Result<MatchExpression, String> {
    match written {
        Value::String(json) => json.parse(),
        Value::Table(_) => extended_json(written)?.to_string().parse(),
        _ => Err(r#"write a table, such as { tenant = "a" }, or its JSON as a string"#.to_owned()),
    }
}

fn extended_json(value: &Value) -> Result<Tree, String> {
    Ok(match value {
        Value::String(text) => json!(text),
        Value::Integer(number) => json!(number),
        Value::Float(number) => bson::Bson::Double(*number).into_relaxed_extjson(),
        Value::Boolean(truth) => json!(truth),
        Value::Datetime(time) if time.offset.is_some() => json!({ "$date": time.to_string() }),
        Value::Datetime(_) => {
            return Err("give a date its time and zone, as in 2026-01-31T00:00:00Z".to_owned());
        }
        Value::Array(items) => items.iter().map(extended_json).collect::<Result<_, _>>()?,
        Value::Table(fields) => {
            let fields = fields.iter().map(|(name, value)| Ok((name.clone(), extended_json(value)?)));
            Tree::Object(fields.collect::<Result<_, String>>()?)
        }
    })
}

/// TOML reads `ship.city = "x"` as `ship = { city = "x" }`, which to MongoDB means that `ship` has no other field. Only the
/// file's `text` tells the two apart, so the first is made a path again here, in the `where` of each rule.
pub fn join_dotted_keys(file: &mut DeTable<'_>, text: &str) {
    fn named<'a, 'i>(table: &'a mut DeTable<'i>, key: &'a str) -> impl Iterator<Item = &'a mut DeValue<'i>> {
        table
            .iter_mut()
            .filter(move |(name, _)| normalised(name.get_ref()) == key)
            .map(|(_, it)| it.get_mut())
    }
    for rules in named(file, "rule") {
        let DeValue::Array(rules) = rules else { continue };
        for rule in rules.iter_mut() {
            if let DeValue::Table(rule) = rule.get_mut() {
                named(rule, "where").for_each(|filter| join_in_filter(filter, text));
            }
        }
    }
}

fn join_in_filter(filter: &mut DeValue<'_>, text: &str) {
    let DeValue::Table(fields) = filter else { return };
    let mut pending = Vec::from_iter(std::mem::take(fields).into_iter().rev());
    while let Some((name, mut value)) = pending.pop() {
        let (span, is_operator) = (value.span(), name.get_ref().starts_with('$'));
        let has_braces = text[span.clone()].starts_with('{');
        match value.get_mut() {
            DeValue::Array(clauses) if is_operator => {
                clauses.iter_mut().for_each(|it| join_in_filter(it.get_mut(), text))
            }
            DeValue::Table(inner) if !has_braces && !inner.keys().any(|it| it.get_ref().starts_with('$')) => {
                let joined = |step| Spanned::new(span.clone(), format!("{}.{step}", name.get_ref()).into());
                pending.extend(
                    std::mem::take(inner).into_iter().rev().map(|(step, it)| (joined(step.into_inner()), it)),
                );
                continue;
            }
            _ => {}
        }
        // A path that is written in both ways keeps both conditions.
        if let Some(earlier) = fields.insert(name.clone(), value) {
            let clause = DeValue::Table(DeTable::from_iter([(name, earlier)]));
            let all = fields.entry(Spanned::new(span.clone(), "$and".into()));
            let all = all.or_insert(Spanned::new(span.clone(), DeValue::Array(Default::default())));
            if let DeValue::Array(clauses) = all.get_mut() {
                clauses.push(Spanned::new(span, clause));
            }
        }
    }
}
