//! A rule's `rename`.

use super::*;

const RULE: &str = "rename = { mail = 'email', ship.zip = 'postcode', 'lines.n' = 'lines.count', lines = 'items', secret = 'open' }\n\
                    drop = ['secret']";

/// The writes of each kind that touch the renamed fields, and a field that has a new name already.
fn write(stream: &Stream) -> Result<()> {
    let lines = Vec::from_iter((0..30).map(|n| doc! { "n": n, "sku": "x" }));
    insert(
        stream,
        [
            doc! { "_id": 1, "mail": "m", "ship": { "zip": 1 }, "lines": lines, "secret": "hush", "pad": "x".repeat(900) },
        ],
    )?;
    for change in [
        doc! { "$set": { "email": "stored", "email_": "further", "secret": "hush" } },
        doc! { "$set": { "ship.zip": 2, "lines.0.n": 7, "lines.1": { "n": 8 } } },
        doc! { "$unset": { "mail": 1, "lines.2.n": 1 } },
        doc! { "$set": { "mail": "m2", "ship": [{ "zip": 3, "postcode": 4 }, [{ "zip": 5 }]] } },
        doc! { "$push": { "lines": { "n": 9 } } },
    ] {
        update(stream, 1, change)?;
    }
    stream
        .items
        .update_one(doc! {}, vec![doc! { "$set": { "lines": { "$slice": ["$lines", 27] } } }])
        .wait()?;
    Ok(())
}

fn expected() -> Value {
    let mut items = Vec::from_iter((0..27).map(|n| json!({ "count": n, "sku": "x" })));
    items.splice(..3, [json!({ "count": 7, "sku": "x" }), json!({ "count": 8 }), json!({ "sku": "x" })]);
    json!({
        "_id": 1, "ship": [{ "postcode": 3, "postcode_": 4 }, [{ "postcode": 5 }]], "items": items, "pad": "x".repeat(900),
        "email_": "stored", "email__": "further", "email": "m2",
    })
}

#[test]
fn renamed_updates_apply_to_the_renamed_document_and_a_clash_loses_nothing() -> Result<()> {
    let stream = with_rule(Stream::new()?, RULE)?;
    write(&stream)?;
    let run =
        stream.optail.on_another_host()?.catch_up(&[])?.reports("rename-clash", &[&stream.namespace()])?;
    assert_eq!(held(&run.events()?)?["1"], expected());
    assert!(operations(&run.events()?).contains(&"update") && !run.output()?.contains("hush"));
    for flags in [&["--source", "change-stream"][..], &["--full-document", "lookup"], &["--from", "snapshot"]]
    {
        assert_eq!(
            held(&stream.optail.on_another_host()?.catch_up(flags)?.events()?)?["1"],
            expected(),
            "{flags:?}"
        );
    }
    Ok(())
}

#[test]
fn images_and_every_format_have_the_new_names_and_verify_agrees() -> Result<()> {
    let has_images = REPLICA_SET.series()? >= (6, 0);
    let with_images = ["--before", "--full-document", "exact"];
    let formats = [&[][..], &["--format", "debezium", "--full-document", "off"], &["--format", "row"]];
    for format in formats.into_iter().chain(has_images.then_some(&with_images[..])) {
        let stream = with_rule(Stream::new()?, RULE)?.to(&BROKER).with(format);
        if has_images {
            keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
        }
        write(&stream)?;
        let run = stream.optail.start(&[])?;
        stream.optail.verify(&[])?.exits_with(0)?.never_reported("verify-keys-unverifiable")?;
        let text = String::from_iter(read_topic(&BROKER, &stream.topic())?.into_iter().map(|it| it.value));
        let has_stored_name = ["\"mail", "zip", "lines", "hush"].iter().any(|name| text.contains(name));
        assert!(text.contains("postcode") && !has_stored_name, "{format:?}: {text}");
        run.stop()?;
    }
    Ok(())
}

#[test]
fn columns_and_a_validators_types_go_by_the_new_names() -> Result<()> {
    let keys = "rename = { mail = 'email', ship = 'to', 'ship.zip' = 'postcode', n = 'count' }\nhash = ['mail']\nflatten = ['to']";
    let stream = with_rule(Stream::new()?, keys)?.with(&["--format", "row", "--hash-key", "k"]);
    let validator = doc! { "$jsonSchema": { "properties": { "n": { "bsonType": "long" }, "mail": { "bsonType": "int" } } } };
    REPLICA_SET.command(&stream.name, doc! { "create": "items", "validator": validator })?;
    insert(&stream, [doc! { "_id": 1, "mail": 5, "ship": { "zip": "z" } }])?;
    let row = stream.optail.catch_up(&[])?.events()?.remove(0);
    assert_eq!(
        (&row["to_postcode"], row.get("count"), &row["_rest"]),
        (&json!("z"), Some(&Value::Null), &Value::Null)
    );
    assert!(row["email"].as_str().is_some_and(|hash| hash.len() == 64) && row.get("n").is_none(), "{row}");
    Ok(())
}

#[test]
fn a_new_rename_publishes_the_documents_again() -> Result<()> {
    let stream = with_rule(Stream::new()?, "")?.to(&BROKER);
    insert(&stream, [doc! { "_id": 1, "mail": "m" }])?;
    stream.optail.catch_up(&[])?;
    rewrite(&stream, &rule("rename = { mail = 'email' }"))?;
    stream.optail.catch_up(&[])?;
    assert_eq!(held_in_topic(&stream)?["1"], json!({ "_id": 1, "email": "m" }));
    Ok(())
}
