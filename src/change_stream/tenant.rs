//! The shared tiers of Atlas store a database as `HEX_NAME`, and are reported to let that name slip into events. No filter
//! would match such an event, so it would be left out without a word.

use crate::raw::{Document, DocumentBuf, Value};

/// A user's own name, such as `2024_shop`, has fewer.
const LEAST_DIGITS: usize = 16;

/// The event with `database` in place of that name with a tenant's prefix, if it has one.
pub fn without_tenant_prefix(event: Document<'_>, database: &str) -> Option<DocumentBuf> {
    let has_prefix = |ns: Document<'_>| {
        let prefix = || ns.get("db").ok()??.as_text()?.strip_suffix(database.as_bytes())?.strip_suffix(b"_");
        prefix().is_some_and(|it| it.len() >= LEAST_DIGITS && it.iter().all(u8::is_ascii_hexdigit))
    };
    event.get("ns").ok()??.as_document().filter(|&ns| has_prefix(ns))?;
    let mut mended = DocumentBuf::default();
    for (name, value) in event.fields().map(Result::ok).collect::<Option<Vec<_>>>()? {
        match value.as_document().filter(|&ns| matches!(name, b"ns" | b"to") && has_prefix(ns)) {
            Some(ns) => {
                let mut plain = DocumentBuf::without(ns, &["db"]).ok()?;
                plain.push_text(b"db", database.as_bytes());
                mended.push(name, Value::from(plain.view()));
            }
            None => mended.push(name, value),
        }
    }
    Some(mended)
}
