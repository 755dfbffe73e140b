//! A rule's `rename`.

use toml::Value;

use super::keys::{InvalidValue, dotted_entries};
use crate::route::{FieldPath, Rename};

pub fn renames(table: &Value) -> Result<Vec<Rename>, InvalidValue> {
    let wrong_shape = || InvalidValue::wrong_shape(r#"write { mail = "email" }"#);
    let mut renames = Vec::<Rename>::new();
    for (stored, published) in dotted_entries(table.as_table().ok_or_else(wrong_shape)?) {
        let published = published.as_str().ok_or_else(wrong_shape)?;
        let refused = |fix: &str| InvalidValue::new(format!("cannot make {stored:?} {published:?}"), fix);
        let [path, new] = [&*stored, published].map(|it| it.parse::<FieldPath>().map_err(refused));
        let (path, new) = (path?, new?);
        let rename = Rename { name: new.last_name().to_owned(), path };
        if new.parent().is_some() && new.parent() != rename.path.parent() {
            return Err(refused("give the new name alone: a field stays in the document that holds it"));
        }
        if rename.path.is_in_id() || (rename.path.parent().is_none() && rename.name == "_id") {
            return Err(refused("remove it: _id is what consumers tell documents apart by"));
        }
        if rename.name.starts_with('$') || rename.name.contains('\0') {
            return Err(refused("choose a name that does not begin with $, and has no zero byte"));
        }
        if let Some(other) = renames.iter().find(|other| other.clashes_with(&rename)) {
            return Err(refused(&format!("choose another name: {} becomes {:?}", other.path, other.name)));
        }
        renames.push(rename);
    }
    Ok(renames)
}
