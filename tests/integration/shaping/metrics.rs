use super::*;
use crate::http::Http;

#[test]
fn events_are_counted_by_collection_and_operation_with_the_time_of_the_last() -> Result<()> {
    let (stream, http) =
        (with_rule(Stream::new()?, "where = { _id = { '$lt' = 5 } }")?.with_snapshot(), Http::new()?);
    stream.insert(0..2)?;
    let mut run = stream.optail.start(&[&http.flag()])?;
    run.wait_for("snapshot-complete", &[])?;
    stream.insert(2..6)?;
    update(&stream, 0, doc! { "$set": { "n": 1 } })?;
    REPLICA_SET.collection(&stream.name, "odd \"name\"").insert_one(doc! {}).wait()?;
    stream.items.delete_one(doc! { "_id": 1 }).wait()?;

    let labels = format!(r#"{{stream="{}",collection="{}""#, stream.name, stream.namespace());
    let counter = |operation| format!(r#"optail_collection_events_total{labels},operation="{operation}"}}"#);
    http.wait_for(&mut run, "/metrics", 200, &format!("{} 1", counter("delete")))?;
    let counts = ["snapshot", "insert", "update", "replace"].map(|it| http.metric(&counter(it)).ok());
    assert_eq!((counts, http.metric("optail_filtered_events_total")?), ([2, 3, 1, 0].map(Some), 1));
    let last = run.events()?.pop().context("there is no event")?;
    let time = http.metric(&format!("optail_collection_last_event_timestamp_seconds{labels}}}"))?;
    assert_eq!(last["clusterTime"]["$timestamp"]["t"], time);
    assert!(http.get("/metrics")?.1.contains(r#".odd \"name\"",operation="insert"} 1"#));
    run.stop().map(drop)
}
