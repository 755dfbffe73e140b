//! Rules whose names are not quite those of the data.

use std::fs;

use anyhow::Result;
use bson::doc;
use serde_json::json;
use xtask::Wait;
use xtask::servers::proxy::{Action, Protocol};
use xtask::servers::{Port, Proxy};

use crate::check::check;
use crate::fixtures::*;
use crate::replay::{as_bson, entry, insert};

/// `printf alice | openssl dgst -sha256 -hmac secret`
const ALICE: &str = "4360c67bc81025114044578d7c4e8e0f02fd0cae99f22d603390e8f9dc9888f8";

const MISSPELT: &str = "[[rule]]\ncollection = 'DB.item'\ndrop = 'ssn'\n";

#[test]
fn drop_and_hash_ignore_letter_case_in_documents_diffs_images_and_snapshots() -> Result<()> {
    let rules =
        "hash-key = 'secret'\n[[rule]]\ncollection = 'DB'\ndrop = ['SSN', 'Card.STRASSE']\nhash = 'Почта'";
    let stream = Stream::new()?.with_settings(rules)?;
    keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
    let card = doc! { "straße": "hidden", "Kind": "x".repeat(500) };
    stream.items.insert_one(doc! { "_id": 1, "ssn": "hidden", "card": [card], "ПОЧТА": "hidden" }).wait()?;
    let changes = doc! { "Ssn": "hidden", "card.0.straße": "hidden too", "card.0.Kind": 2, "ПОЧТА": "alice" };
    stream.items.update_one(doc! {}, doc! { "$set": changes }).wait()?;
    let expected = json!({ "_id": 1, "card": [{ "Kind": 2 }], "ПОЧТА": ALICE });

    for flags in [&["--full-document", "exact", "--before"][..], &["--from", "snapshot"]] {
        let run = stream.optail.on_another_host()?.catch_up(flags)?;
        assert!(!run.output()?.contains("hidden"), "{}", run.output()?);
        assert_eq!(run.events()?.last().map(|event| &event["fullDocument"]), Some(&expected));
    }
    Ok(())
}

#[test]
fn the_guards_of_the_key_ignore_letter_case_too() -> Result<()> {
    let optail = optail()?;
    let delete = entry(1, doc! { "op": "d", "ns": "shop.items", "o": { "email": "hidden", "_id": 1 } });
    fs::write(optail.home().join("dump"), as_bson(&[delete]))?;
    for (field, exit_code, code) in [("EMAIL", 1, "rule-changes-key"), ("_ID", 2, "rule-invalid")] {
        fs::write(optail.home().join("rules"), format!("[[rule]]\ncollection = 'shop'\ndrop = '{field}'"))?;
        let run =
            optail.replay(&["dump", "--config", "rules"])?.fails_with(exit_code, code, &["document key"])?;
        assert_eq!(run.output()?, "");
    }
    Ok(())
}

#[test]
fn check_shows_what_each_rule_matches_and_names_the_near_miss() -> Result<()> {
    let rules = "hash-key = 'k'\n[[rule]]\ncollection = 'DB.items'\n\
                 drop = ['SSN', 'card.number', 'phone', 'nowhere']\nhash = ['email', 'e_mail']";
    for stream in [Stream::new()?, Stream::through(&CLUSTER, &CLUSTER.uri())?] {
        let stream = stream.with_settings(rules)?;
        let old = (0..300).map(|_| doc! { "ssn": "sesame", "cards": [{ "number": 1 }, { "number": 2 }] });
        let new = doc! { "email": "sesame", "contact": { "phone": "sesame" } };
        stream.items.insert_many(old.chain([new])).wait()?;
        check(&stream.optail, &[], 0)?
            .confirms(&["rule", "1 collection", &stream.namespace()])?
            .confirms(&["drop", r#""SSN""#, r#""ssn""#, "199 of 200"])?
            .confirms(&["hash", r#""email""#, " 1 of 200"])?
            .warns("rule-field-unmatched", &["drop", r#""card.number""#, r#""cards.number""#])?
            .warns("rule-field-unmatched", &["drop", r#""phone""#, r#""contact.phone""#])?
            .warns("rule-field-unmatched", &["drop", r#""nowhere""#, " 200"])?
            .warns("rule-field-unmatched", &["hash", r#""e_mail""#, " 200"])?;
    }
    Ok(())
}

#[test]
fn a_rule_that_misses_a_collection_by_a_typo_is_refused_at_start() -> Result<()> {
    let stream_with = |rules: &str| {
        let stream = Stream::new()?.with_settings(rules)?;
        stream.items.insert_one(doc! { "_id": 1, "ssn": "hidden" }).wait()?;
        anyhow::Ok(stream)
    };
    let for_the_database = format!("{MISSPELT}[[rule]]\ncollection = 'DB'\ndrop = 'other'");
    for rules in [MISSPELT, &for_the_database, &MISSPELT.replace("DB.item", "items")] {
        let stream = stream_with(rules)?;
        let hint = format!("{:?}", stream.namespace());
        let run = stream.optail.spawn(&["--until", "now"])?.fails_with(2, "pattern-misspelt", &[&hint])?;
        assert!(run.output()?.is_empty() && !run.has_reported("stream-started")?);
        check(&stream.optail, &[], 2)?.fails("pattern-misspelt", &[&hint])?;
    }

    let with_a_bare_rule = stream_with(&format!("{MISSPELT}[[rule]]\ncollection = 'DB.items'"))?;
    assert_eq!(ids(&with_a_bare_rule.optail.catch_up(&[])?.events()?), [1]);
    let with_both = stream_with(MISSPELT)?;
    REPLICA_SET.command(&with_both.name, doc! { "create": "item" })?;
    assert_eq!(ids(&with_both.optail.catch_up(&["--include", &with_both.namespace()])?.events()?), [1]);
    Ok(())
}

#[test]
fn a_typo_stops_the_stream_also_when_the_collection_is_created_later() -> Result<()> {
    let stream = Stream::new()?.with_settings(MISSPELT)?;
    let mut run = stream.optail.start(&[])?;
    stream.items.insert_one(doc! { "_id": 1, "ssn": "hidden" }).wait()?;
    run.wait_until("an error or an event", |run| {
        Ok(run.has_reported("pattern-misspelt")? || !run.output()?.is_empty())
    })?;
    assert_eq!(run.output()?, "");
    run.exits_with(2)?;

    replace_settings(&stream, &MISSPELT.replace("DB.item", "DB.items"))?;
    assert_eq!(stream.optail.catch_up(&[])?.events()?[0]["fullDocument"], json!({ "_id": 1 }));
    Ok(())
}

#[test]
fn a_typo_stops_a_replay() -> Result<()> {
    let optail = optail()?;
    fs::write(optail.home().join("dump"), as_bson(&[insert(1)]))?;
    fs::write(optail.home().join("rules"), MISSPELT.replace("DB", "shop"))?;
    let run = optail.replay(&["dump", "--config", "rules"])?.exits_with(2)?;
    assert_eq!(run.reports("pattern-misspelt", &[r#""shop.items""#])?.output()?, "");
    Ok(())
}

#[test]
fn a_listing_or_a_sample_that_fails_is_not_taken_for_a_pass() -> Result<()> {
    let proxy = Proxy::start(Port::reserve()?, &REPLICA_SET.members[0].address(), Protocol::MongoDb)?;
    let cut_requests_with = |text: &'static str| {
        proxy.set_rule(
            move |it| if it.is_request && it.contains(text) { Action::CutAfter(0) } else { Action::Pass },
        );
    };
    let stream =
        Stream::through(&REPLICA_SET, &format!("mongodb://{}/?directConnection=true", proxy.address()))?;
    stream.items.insert_one(doc! { "_id": 1, "ssn": "hidden" }).wait()?;

    cut_requests_with("listCollections");
    check(&stream.optail, &["--before"], 1)?
        .fails("mongodb-unreachable|mongodb-interrupted", &[&proxy.address()])?;
    let stream = stream.with_settings(MISSPELT)?;
    assert_eq!(stream.optail.spawn(&["--until", "now"])?.exits_with(1)?.output()?, "");

    cut_requests_with("items");
    replace_settings(&stream, "[[rule]]\ncollection = 'DB'\ndrop = 'ssn'")?;
    check(&stream.optail, &[], 1)?.fails("mongodb-unreachable|mongodb-interrupted", &[&proxy.address()])?;
    Ok(())
}

/// For a stream that has a settings file already.
fn replace_settings(stream: &Stream, toml: &str) -> Result<()> {
    Ok(fs::write(stream.optail.home().join("optail.toml"), toml.replace("DB", &stream.name))?)
}
