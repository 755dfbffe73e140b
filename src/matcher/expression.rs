use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value as Tree;

use super::parse::parse;
use super::path::is_affected_by;
use super::predicate::Predicate;
use crate::event::{DocumentKey, UpdateDescription};
use crate::raw::{Document, DocumentBuf, Value};

/// A filter such as `find` takes. It is read from Extended JSON, and stored as that.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct MatchExpression(Arc<Parsed>);

#[derive(Debug)]
struct Parsed {
    json: String,
    predicate: Predicate,
    paths: BTreeSet<Vec<String>>,
    compares_text: bool,
}

impl FromStr for MatchExpression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tree: Tree = serde_json::from_str(text)
            .map_err(|error| format!(r#"write JSON, such as {{"tenant": "a"}}: {error}"#))?;
        let json = tree.to_string();
        // The parser keeps only the last of two equal names, which would make the filter match more than was written.
        if json.matches(':').count() < text.matches(':').count() {
            return Err("a name stands twice in one object; join the two conditions with $and".to_owned());
        }
        let Tree::Object(fields) = tree else {
            return Err(r#"write an object, such as {"tenant": "a"}"#.to_owned());
        };
        let bytes = bson::Document::try_from(fields)
            .and_then(|filter| filter.to_vec())
            .map_err(|error| format!("write Extended JSON: {error}"))?;
        let predicate = parse(Document::new(&bytes).map_err(|error| error.to_string())?)?;

        let (mut paths, mut compares_text) = (BTreeSet::new(), false);
        predicate.visit_fields(&mut |path, condition| {
            paths.insert(path.to_vec());
            compares_text |= condition.has_text();
        });
        Ok(Self(Arc::new(Parsed { json, predicate, paths, compares_text })))
    }
}

impl MatchExpression {
    pub fn as_str(&self) -> &str {
        &self.0.json
    }

    pub fn matches(&self, document: Document<'_>) -> bool {
        self.0.predicate.verdict(document, &|_| true) == Some(true)
    }

    /// Whether the document with this key matches, if its `_id` and shard key settle that.
    pub fn matches_key(&self, key: DocumentKey<'_>) -> Option<bool> {
        let holder;
        let fields = match key {
            DocumentKey::Fields(fields) => fields,
            DocumentKey::Id(id) => {
                holder = DocumentBuf::of("_id", id);
                holder.view()
            }
        };
        // A key has null for a shard key's field that its document lacks.
        let is_known =
            |name: &str| fields.at(name.as_bytes()).is_some_and(|it| name == "_id" || it != Value::NULL);
        self.0.predicate.verdict(fields, &is_known)
    }

    /// Whether no change to a document can alter whether it matches.
    pub fn is_only_of_id(&self) -> bool {
        self.0.paths.iter().all(|path| path[0] == "_id")
    }

    /// Whether the update may have altered whether its document matches.
    pub fn is_affected_by(&self, update: &UpdateDescription<'_>) -> bool {
        update.paths().any(|changed| self.0.paths.iter().any(|path| is_affected_by(path, changed)))
    }

    pub fn paths(&self) -> impl Iterator<Item = &[String]> {
        self.0.paths.iter().map(Vec::as_slice)
    }

    /// Whether a collation could change what it matches.
    pub fn compares_text(&self) -> bool {
        self.0.compares_text
    }
}

impl PartialEq for MatchExpression {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for MatchExpression {}

impl TryFrom<String> for MatchExpression {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<MatchExpression> for String {
    fn from(expression: MatchExpression) -> Self {
        expression.as_str().to_owned()
    }
}
