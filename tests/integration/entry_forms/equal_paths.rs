//! One update of both the field named `net.port`, and `port` within `net`.

use anyhow::{Result, bail};
use bson::{Document, doc};
use optail::{ChangeEvent, apply_update};
use serde_json::{Value, json};
use xtask::Wait;

use crate::fixtures::{Stream, in_any_order};

/// The server logs a diff only if that is smaller than the document.
fn host(dotted: Option<i32>, nested: Option<i32>) -> Document {
    let (mut host, mut net) = (doc! { "_id": 1 }, doc! { "notes": "x".repeat(1000) });
    net.extend(nested.map(|port| ("port".to_owned(), port.into())));
    host.insert("net", net);
    host.extend(dotted.map(|port| ("net.port".to_owned(), port.into())));
    host
}

/// Inserts the first version, and updates it to each of the others.
fn write(versions: &[Document]) -> Result<Stream> {
    let stream = Stream::new()?;
    stream.items.insert_one(&versions[0]).wait()?;
    for version in &versions[1..] {
        stream.items.update_one(doc! {}, vec![doc! { "$replaceWith": { "$literal": version } }]).wait()?;
    }
    Ok(stream)
}

#[test]
fn the_library_applies_both_changes() -> Result<()> {
    let versions = [
        host(Some(1), Some(2)),
        host(Some(3), Some(4)),
        host(None, Some(5)),
        host(Some(6), None),
        host(Some(7), Some(8)),
        host(None, None),
    ];
    let output = write(&versions)?.optail.catch_up(&[])?.output()?;
    assert_eq!(output.lines().count(), versions.len());

    let mut held = versions[0].clone();
    for (line, version) in output.lines().zip(&versions).skip(1) {
        let ChangeEvent::Update(_, update) = serde_json::from_str(line)? else { bail!("no update: {line}") };
        apply_update(&mut held, &update)?;
        assert_eq!(in_any_order(held.clone()), in_any_order(version.clone()), "after {line}");
    }
    Ok(())
}

#[test]
fn debeziums_format_has_both_changes() -> Result<()> {
    let stream = write(&[host(Some(1), Some(2)), host(Some(3), Some(4))])?;
    let flags = ["--format", "debezium", "--schemas", "none", "--full-document", "off"];
    let events = stream.optail.catch_up(&flags)?.events()?;
    let updated = events[1]["updateDescription"]["updatedFields"].as_str().expect("JSON in a string");
    assert_eq!(serde_json::from_str::<Value>(updated)?, json!({ r"net\.port": 3, "net.port": 4 }));
    Ok(())
}
