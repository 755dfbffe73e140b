//! A pattern that is right must not be taken for a misspelling of another collection, and one that is wrong must be.

use std::fs;

use anyhow::Result;
use bson::doc;
use serde_json::{Value, json};
use xtask::Wait;

use crate::check::check;
use crate::fixtures::*;
use crate::mongodb_security::{ESCAPED_PASSWORD, SECURE_REPLICA_SET, uri};
use crate::replay::{as_bson, entry};

/// The stream's own collection is `items`, which is nearly `item`.
const RULE: &str = "[[rule]]\ncollection = 'DB.item'\ndrop = 'number'\n";
const EXCLUSION: &str = "exclude = 'DB.item'\n";

fn stream_that_may_not_list() -> Result<Stream> {
    Stream::through(&SECURE_REPLICA_SET, &uri(&format!("optail:{ESCAPED_PASSWORD}@"), ""))
}

fn documents(events: &[Value]) -> Value {
    events.iter().map(|event| event["fullDocument"].clone()).collect()
}

#[test]
fn a_right_pattern_does_not_stop_the_stream_when_both_collections_come_later() -> Result<()> {
    for (settings, expected) in
        [(RULE, json!([{ "_id": 0 }, { "_id": 1 }])), (EXCLUSION, json!([{ "_id": 1 }]))]
    {
        for (replica_set, stream) in
            [(&*REPLICA_SET, Stream::new()?), (&*SECURE_REPLICA_SET, stream_that_may_not_list()?)]
        {
            let stream = stream.with_settings(settings)?;
            let mut run = stream.optail.start(&[])?;
            replica_set.collection(&stream.name, "item").insert_one(doc! { "_id": 0, "number": 4 }).wait()?;
            stream.items.insert_one(doc! { "_id": 1 }).wait()?;
            run.wait_until("the last event", |run| Ok(ids(&run.events()?).contains(&1)))?;
            assert_eq!(documents(&run.stop()?.events()?), expected);
        }
    }
    Ok(())
}

#[test]
fn a_collection_without_events_is_found_by_listing_or_in_the_oplog() -> Result<()> {
    for (replica_set, stream) in
        [(&*REPLICA_SET, Stream::new()?), (&*SECURE_REPLICA_SET, stream_that_may_not_list()?)]
    {
        let stream = stream.with_settings(RULE)?;
        let mut run = stream.optail.start(&[])?;
        replica_set.command(&stream.name, doc! { "create": "item" })?;
        stream.items.insert_one(doc! { "_id": 1 }).wait()?;
        run.wait_for_events(1)?;
        assert_eq!(ids(&run.stop()?.events()?), [1]);

        stream.items.insert_one(doc! { "_id": 2 }).wait()?;
        assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [2]);
    }
    Ok(())
}

#[test]
fn an_account_that_may_not_list_is_told_so_and_how_to_go_on() -> Result<()> {
    for settings in [RULE, EXCLUSION] {
        let stream = stream_that_may_not_list()?.with_settings(settings)?;
        stream.items.insert_one(doc! { "_id": 1 }).wait()?;
        check(&stream.optail, &[], 0)?.warns("pattern-unconfirmed", &[])?;

        let bare_rule = format!("collection = {:?}", stream.namespace());
        let run = stream.optail.spawn(&["--until", "now"])?.exits_with(2)?;
        assert_eq!(run.reports("pattern-misspelt", &["`listCollections`", &bare_rule])?.output()?, "");

        let settings = format!("{}[[rule]]\n{bare_rule}", settings.replace("DB", &stream.name));
        fs::write(stream.optail.home().join("optail.toml"), settings)?;
        assert_eq!(ids(&stream.optail.catch_up(&[])?.events()?), [1]);
    }
    Ok(())
}

#[test]
fn a_wrong_exclusion_stops_the_stream_at_a_collection_that_is_created_later() -> Result<()> {
    for wrong in ["item", "ite.*"] {
        let stream = Stream::new()?;
        let run = stream.optail.start(&["--exclude", &format!("{}.{wrong}", stream.name)])?;
        REPLICA_SET.collection(&stream.name, "other").insert_one(doc! { "_id": 0 }).wait()?;
        stream.insert(1..2)?;
        let run = run.fails_with(2, "pattern-misspelt", &[&format!("{:?}", stream.namespace())])?;
        assert_eq!(ids(&run.events()?), [0]);
    }
    Ok(())
}

#[test]
fn a_replay_stops_only_if_its_dump_lacks_the_collection() -> Result<()> {
    let insert = |id: u32, name: &str| {
        entry(id, doc! { "op": "i", "ns": name, "o": { "_id": id, "pad": "x".repeat(9000) } })
    };
    // There are enough for the last to be in a later batch than the first.
    let similar = Vec::from_iter((1..=1000).map(|id| insert(id, "shop.items")));
    let both = [similar.clone(), vec![insert(1001, "shop.item")]].concat();
    for (settings, count) in [(RULE, 1001), (EXCLUSION, 1000)] {
        let optail = optail()?;
        fs::write(optail.home().join("settings"), settings.replace("DB", "shop"))?;
        let replay = |entries| {
            fs::write(optail.home().join("dump"), as_bson(entries))?;
            optail.replay(&["dump", "--config", "settings"])
        };
        assert_eq!(replay(&both)?.exits_with(0)?.events()?.len(), count);
        assert_eq!(replay(&similar)?.fails_with(2, "pattern-misspelt", &["replay"])?.output()?, "");
    }
    Ok(())
}
