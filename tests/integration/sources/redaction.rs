//! MongoDB 5.0 gives an update as dotted paths, in which digits may be an index or a name.

use anyhow::{Context, Result};
use bson::{Document, bson, doc};
use optail::{ChangeEvent, apply_update};
use xtask::Wait;
use xtask::servers::{MONGODB_VERSIONS, ReplicaSetPlan};

use super::*;

/// What a consumer holds after the changes of one document.
fn consume(output: &str) -> Result<Document> {
    let mut held = Document::new();
    for line in output.lines() {
        match serde_json::from_str(line)? {
            ChangeEvent::Update(change, update) => {
                assert_eq!(change.full_document, None);
                apply_update(&mut held, &update)?
            }
            event => held = event.change().full_document.clone().context("it has no document")?,
        }
    }
    Ok(held)
}

#[test]
fn keep_publishes_a_path_through_an_array_and_none_through_a_name_of_digits() -> Result<()> {
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[0], ..ReplicaSetPlan::of(1) }.start()?;
    for logs_diffs in [true, false] {
        replica_set
            .admin(doc! { "setParameter": 1, "internalQueryEnableLoggingV2OplogEntries": logs_diffs })?;
        let stream = Stream::on(&replica_set)?.with_settings(
            "[[rule]]\ncollection = 'DB.items'\nkeep = ['list.price', 'map.price', 'was_map.price']",
        )?;
        let item = |price: i32| doc! { "price": price, "cost": "secret" };
        let map = || doc! { "0": { "price": "secret" } };
        let list = [item(1), item(2), item(3)].to_vec();
        stream.items.insert_one(doc! { "_id": 1, "list": list, "map": map(), "was_map": map() }).wait()?;
        for update in [
            doc! { "$set": { "list.0.price": 4, "list.0.cost": "secret 1", "map.0.price": "secret 2" } },
            doc! { "$set": { "was_map.0.price": "secret 3", "map.1": { "price": "secret 4" } } },
            doc! { "$set": { "was_map": [item(5)] } },
            doc! { "$unset": { "list.1.price": 1, "list.2.cost": 1 } },
            doc! { "$push": { "list": item(6) } },
            doc! { "$inc": { "list.3.price": 1 } },
            doc! { "$set": { "list.6.price": 8 } },
        ] {
            stream.items.update_one(doc! {}, update).wait()?;
        }
        // A pipeline's update is logged as a truncation.
        stream
            .items
            .update_one(doc! {}, vec![doc! { "$set": { "list": { "$slice": ["$list", 5] } } }])
            .wait()?;
        let list = bson!([{ "price": 4 }, {}, { "price": 3 }, { "price": 7 }, null]);
        let expected = doc! { "_id": 1, "list": list, "map": {}, "was_map": [{ "price": 5 }] };
        for source in [CHANGE_STREAM, OPLOG] {
            let output = stream.optail.on_another_host()?.catch_up(&source)?.output()?;
            assert!(!output.contains("secret") && !output.contains("cost"), "{output}");
            assert_eq!(consume(&output)?, expected, "{source:?}, {logs_diffs}");
        }
    }
    Ok(())
}
