//! Rules that keep, drop and hash fields.

use anyhow::Result;
use bson::{Bson, doc};
use optail::{ChangeEvent, apply_update};
use serde_json::json;
use xtask::Wait;
use xtask::records::read_topic;

use crate::fixtures::*;

const DROP_AND_HASH: &str = r#"
hash-key = "a key"
[[rule]]
collection = "DB.*"
drop = ["card.number"]
[[rule]]
collection = "DB.items"
hash = ["contact"]
"#;

const KEEP: &str = r#"
[[rule]]
collection = "DB"
keep = ["card.kind", "n", "padding"]
"#;

fn has_images() -> Result<bool> {
    Ok(REPLICA_SET.series()? >= (6, 0))
}

/// Every value that the rules must hide has `secret` in it.
fn stream_with_secrets(settings: &str) -> Result<Stream> {
    let stream = Stream::new()?.with_settings(settings)?;
    if has_images()? {
        keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    }
    let card = |n: i32| doc! { "kind": n, "number": { "digits": format!("secret{n}") } };
    let contact = doc! { "email": "secret@example.com", "phones": ["secret1", "secret2"] };
    stream
        .items
        .insert_one(doc! { "_id": 1, "card": card(1), "contact": contact, "padding": "x".repeat(2000) })
        .wait()?;
    for update in [
        doc! { "$set": { "card": card(2), "n": 1 } },
        doc! { "$set": { "card.number": "secret3", "card.kind": 3 } },
        doc! { "$set": { "card.number": { "digits": "secret4" } } },
        doc! { "$set": { "card.number.digits": "secret5", "card.number.secret name": 1 } },
        doc! { "$unset": { "card.number.secret name": 1, "contact.email": 1 } },
        doc! { "$set": { "card": [card(6), [card(7)], 8] } },
        doc! { "$set": { "card.0.number": "secret8", "card.1.0.number.digits": "secret9", "card.2": card(9) } },
        doc! { "$push": { "card": card(10), "contact.phones": "secret10" } },
        doc! { "$set": { "contact.phones.0": "secret11", "contact.more.deep": ["secret12"] } },
        doc! { "$set": { "card": 13, "contact": "secret13" } },
    ] {
        stream.items.update_one(doc! {}, update).wait()?;
    }
    let dotted = doc! { "$setField": { "field": "card.number", "input": "$$ROOT", "value": "secret14" } };
    stream.items.update_one(doc! {}, vec![doc! { "$replaceWith": dotted }]).wait()?;
    stream.items.replace_one(doc! {}, doc! { "card": card(15), "contact": "secret15" }).wait()?;
    stream.items.update_one(doc! {}, doc! { "$inc": { "n": 1 } }).wait()?;
    stream.items.insert_one(doc! { "_id": 2, "card": card(16) }).wait()?;
    stream.items.delete_one(doc! { "_id": 2 }).wait()?;
    Ok(stream)
}

#[test]
fn no_hidden_value_appears_in_any_format_image_or_path() -> Result<()> {
    for settings in [DROP_AND_HASH, KEEP] {
        let stream = stream_with_secrets(settings)?;
        let mut forms =
            vec![&["--full-document", "lookup", "--json", "canonical"][..], &["--format", "debezium"]];
        if has_images()? {
            forms.extend([
                &["--full-document", "exact", "--before"][..],
                &["--format", "debezium", "--before"],
            ]);
        }
        for flags in forms {
            let run = stream.optail.on_another_host()?.with(&["--log-level", "trace"]).catch_up(flags)?;
            assert!(run.events()?.len() == 16 && run.output()?.contains("kind"));
            let output = run.output()? + &run.log()?;
            assert!(!output.contains("secret") && !output.contains("digits"), "{flags:?}: {output}");
        }
    }
    Ok(())
}

#[test]
fn a_redacted_diff_applies_to_the_redacted_document() -> Result<()> {
    for settings in [DROP_AND_HASH, KEEP] {
        let output = stream_with_secrets(settings)?
            .optail
            .catch_up(&["--full-document", "exact", "--before"])?
            .output()?;
        let mut updates = 0;
        for line in output.lines() {
            let ChangeEvent::Update(change, update) = serde_json::from_str(line)? else { continue };
            let mut document = change.full_document_before_change.unwrap();
            apply_update(&mut document, &update)?;
            assert_eq!(Some(document), change.full_document, "{line}");
            updates += 1;
        }
        assert_eq!(updates, 12);
    }
    Ok(())
}

#[test]
fn a_hash_depends_on_the_value_and_the_key_alone() -> Result<()> {
    let stream = Stream::new()?.with_settings(DROP_AND_HASH)?;
    let contacts = [Bson::from("ann"), "ann".into(), "bob".into()];
    stream.items.insert_many(contacts.map(|contact| doc! { "contact": contact })).wait()?;
    let hashes = |flags: &[&str]| {
        let events = stream.optail.on_another_host()?.catch_up(flags)?.events()?;
        anyhow::Ok(Vec::from_iter(events.iter().map(|event| event["fullDocument"]["contact"].clone())))
    };
    let (first, rekeyed) = (hashes(&[])?, hashes(&["--hash-key", "another"])?);
    assert!(first[0] == first[1] && first[0] != first[2] && first[0] != rekeyed[0], "{first:?} {rekeyed:?}");
    Ok(())
}

#[test]
fn a_dead_letter_holds_no_field() -> Result<()> {
    let stream = Stream::new()?.with_settings(DROP_AND_HASH)?.to(&BROKER);
    let stream = stream.with(&["--topic-option", "max.message.bytes=1048588"]);
    stream
        .items
        .insert_one(doc! { "_id": 1, "card": { "number": "secret" }, "bulk": "x".repeat(2 << 20) })
        .wait()?;
    let topic = format!("{}-dead", stream.name);
    let log = stream.optail.catch_up(&["--dead-letter-topic", &topic, "--format", "debezium"])?.log()?;

    let [letter] = &read_topic(&BROKER, &topic)?[..] else { panic!("expected one dead letter") };
    assert!(!letter.value.contains("secret") && !log.contains("secret"));
    assert!(letter.event()?["key"].as_str().unwrap().starts_with(&json!({ "id": "1" }).to_string()));
    Ok(())
}

#[test]
fn a_rule_that_would_leak_or_hit_the_key_is_refused() -> Result<()> {
    for (rule, code, fact) in [
        ("drop = ['_id']", "rule-invalid", "document key"),
        ("hash = ['_id.user']", "rule-invalid", "document key"),
        ("hash = ['email']", "settings-conflict", "OPTAIL_HASH_KEY"),
        ("dorp = ['email']", "setting-unknown", "\"drop\""),
        ("drop = ['cards.0.number']", "rule-invalid", "index"),
        ("drop = [1]", "rule-invalid", "\"drop\""),
        ("drop = 'email, phone'", "rule-invalid", "comma"),
        ("[[rule]]\ncollection = 'a.b,a.c'", "rule-invalid", "comma"),
        ("[[rule]]\ncollection = 'a\\.b'", "rule-invalid", "backslash"),
        ("[[rule]]\ncollection = 'a.b '", "rule-invalid", "space"),
        ("operations = ['upsert']", "rule-invalid", "insert"),
        ("partition-by = 'a'\nbroadcast = true", "rule-invalid", "partition-by"),
        ("topic = 'a'", "settings-conflict", "--kafka"),
        ("state-dir = 'a'", "setting-unknown", "[[rule]]"),
    ] {
        let stream = Stream::new()?.with_settings(&format!("[[rule]]\ncollection = 'DB'\n{rule}"))?;
        stream.optail.spawn(&[])?.fails_with(2, code, &[fact])?;
    }
    Ok(())
}

#[test]
fn a_rule_that_hides_nothing_gets_a_warning() -> Result<()> {
    let rules = "[[rule]]\ncollection = 'items'\ndrop = 'a'\n[[rule]]\ncollection = 'DB.items'\ndrop = 'b'";
    let stream = Stream::new()?.with_settings(rules)?;
    stream.insert(0..1)?;
    let run = stream.optail.catch_up(&[])?.reports("pattern-unmatched", &["rule", r#""items.*""#])?;
    assert_eq!(run.count("pattern-unmatched", &["rule"])?, 1);
    Ok(())
}
