//! A registry that is down, refuses, or asks for TLS and a password. A gateway of the test's own stands before the real one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use xtask::records::wait_for_records;

use super::*;
use crate::certificates;
use crate::http::Http;
use crate::http_server::{HttpServer, Request};

/// `refuses` gives the status for a request that is not to reach the registry.
fn gateway(uses_tls: bool, refuses: impl Fn(&Request) -> Option<u16> + Send + 'static) -> Result<HttpServer> {
    let registry = &*REGISTRY;
    HttpServer::start(uses_tls, move |request| {
        let (method, path) = request.target.split_once(" /").unwrap_or_default();
        let refusal =
            |status| (status, json!({ "error_code": status, "message": "not for you" }).to_string());
        refuses(request)
            .map_or_else(|| registry.ask(method, path, &request.body).expect("the registry answers"), refusal)
    })
}

fn through(url: &str) -> Result<Stream> {
    Ok(rows()?.to(&BROKER).with(&["--encoding", "avro", "--schema-registry", url, "--partitions", "1"]))
}

fn wait_for_rows(stream: &Stream, count: usize) -> Result<Vec<Value>> {
    xtask::wait_for("the rows", || Ok(Some(avro_values(&stream.topic())?).filter(|rows| rows.len() >= count)))
}

#[test]
fn a_registry_that_is_down_only_delays_and_only_what_needs_a_new_schema() -> Result<()> {
    let (gateway, http) = (gateway(false, |_| None)?, Http::new()?);
    let stream = through(&format!("http://{}/", gateway.address))?;
    gateway.set_down(true);
    insert(&stream, [doc! { "_id": 1, "a": 1 }])?;
    let mut run = stream.optail.start(&[&http.flag()])?;
    run.wait_for("registry-unreachable", &["503"])?;
    http.wait_for_problem(&mut run, "stalled", "schema registry")?;
    gateway.set_down(false);
    wait_for_rows(&stream, 1)?;

    gateway.set_down(true);
    insert(&stream, [doc! { "_id": 2, "a": 2 }])?;
    wait_for_rows(&stream, 2)?;
    insert(&stream, [doc! { "_id": 3, "b": 3 }])?;
    http.wait_for_problem(&mut run, "stalled", "schema registry")?;
    // A stop need not wait for it.
    run.stop()?;
    gateway.set_down(false);
    stream.optail.catch_up(&[])?;
    assert_eq!(Vec::from_iter(avro_values(&stream.topic())?.iter().map(|row| &row["_id"])), ["1", "2", "3"]);
    Ok(())
}

#[test]
fn the_next_server_of_a_registry_is_asked_when_one_is_down() -> Result<()> {
    let down = gateway(false, |_| Some(502))?;
    let stream = through(&format!("http://{}, {}", down.address, REGISTRY.url()))?;
    insert(&stream, [doc! { "_id": 1 }])?;
    stream.optail.catch_up(&[])?;
    assert_eq!(avro_values(&stream.topic())?.len(), 1);
    Ok(())
}

#[test]
fn a_schema_that_is_refused_stops_the_stream_and_loses_nothing() -> Result<()> {
    let stream = rows()?.in_avro();
    let subject = format!("{}-value", stream.topic());
    let another = json!({ "type": "record", "name": "Other", "fields": [{ "name": "x", "type": "int" }] });
    assert_eq!(REGISTRY.register(&subject, &another.to_string())?, 200);
    insert(&stream, [doc! { "_id": 1 }])?;
    let checked = stream.optail.check(&[])?.exits_with(1)?.output()?;
    assert!(checked.contains("schema-rejected") && checked.contains(&subject), "{checked}");
    stream.optail.spawn(&[])?.fails_with(1, "schema-rejected", &[&subject, "409", "ncompatible"])?;

    assert_eq!(REGISTRY.ask("DELETE", &format!("subjects/{subject}"), "")?.0, 200);
    stream.optail.check(&[])?.exits_with(0)?;
    stream.optail.catch_up(&[])?;
    assert_eq!(avro_values(&stream.topic())?.len(), 1);
    Ok(())
}

#[test]
fn tls_and_a_password_are_used_and_their_faults_are_named() -> Result<()> {
    let expected = format!("Basic {}", BASE64_STANDARD.encode("app:sesame:é"));
    let gateway = gateway(true, move |request| (request.header("authorization") != expected).then_some(401))?;
    let stream =
        through(&format!("https://{}", gateway.address))?.with(&["--schema-registry-username", "app"]);
    insert(&stream, [doc! { "_id": 1 }])?;
    let file = stream.optail.home().join("password");
    let with = |password: &str, authority: &str| {
        std::fs::write(&file, password).expect("the file can be written");
        let files = [file.display().to_string(), certificates::path(authority)];
        stream.optail.clone().with(&[
            "--schema-registry-password-file",
            &files[0],
            "--schema-registry-ca-file",
            &files[1],
        ])
    };

    let checked = with("sesame:é", "stranger.crt").check(&[])?.exits_with(1)?.output()?;
    assert!(checked.contains("certificate") && checked.contains("--schema-registry-ca-file"), "{checked}");
    let refused = with("sesame", "ca.crt").spawn(&[])?.fails_with(1, "registry-auth-failed", &["401"])?;
    assert!(!refused.log()?.contains("sesame"));
    with("\u{feff}sesame:é\r\n", "ca.crt").catch_up(&[])?;
    assert_eq!(avro_values(&stream.topic())?.len(), 1);

    let in_url = through("https://app:sesame@127.0.0.1:1")?.optail.spawn(&[])?.fails_with(
        2,
        "setting-invalid",
        &[],
    )?;
    assert!(!in_url.log()?.contains("sesame"));
    let checked = through(&REGISTRY.own_url())?.optail.check(&[])?.exits_with(1)?.output()?;
    assert!(checked.contains("/apis/ccompat"), "{checked}");
    Ok(())
}

#[test]
fn a_registry_that_may_only_be_read_serves_the_schemas_that_were_registered_by_hand() -> Result<()> {
    let has_tried_to_write = Arc::new(AtomicBool::new(false));
    let tried = Arc::clone(&has_tried_to_write);
    let gateway = gateway(false, move |request| {
        let is_write = request.target.starts_with("POST /subjects/") && request.target.ends_with("/versions");
        is_write.then(|| tried.store(true, Ordering::SeqCst)).map(|()| 403)
    })?;
    let stream = through(&format!("http://{}", gateway.address))?;
    let register_by_hand = || {
        for line in stream.optail.schema(&[&stream.namespace(), "--avro"])?.exits_with(0)?.events()? {
            let [subject, schema] =
                ["subject", "schema"].map(|field| line[field].as_str().unwrap_or_default());
            assert_eq!(REGISTRY.register(subject, schema)?, 200);
        }
        anyhow::Ok(())
    };
    insert(&stream, [doc! { "_id": 1, "a": "x" }, doc! { "_id": 2, "b": "y" }])?;
    stream.optail.spawn(&[])?.fails_with(1, "schema-not-registered", &[&stream.topic(), "not for you"])?;
    register_by_hand()?;
    has_tried_to_write.store(false, Ordering::SeqCst);
    stream.optail.catch_up(&[])?;
    assert!(!has_tried_to_write.load(Ordering::SeqCst));

    insert(&stream, [doc! { "_id": 3, "c": "z" }])?;
    stream.optail.catch_up(&[])?.reports("schema-not-registered", &["_rest"])?;
    register_by_hand()?;
    insert(&stream, [doc! { "_id": 4, "c": "z" }])?;
    stream.optail.catch_up(&[])?;
    let found = Vec::from_iter(avro_values(&stream.topic())?.iter().map(values_of));
    assert_eq!(found[2], json!({ "_id": "3", "a": null, "b": null, "_rest": r#"{"c":"z"}"# }));
    assert_eq!(found[3], json!({ "_id": "4", "a": null, "b": null, "c": "z", "_rest": null }));
    Ok(())
}

#[test]
fn a_new_stream_takes_on_the_columns_that_its_subject_has() -> Result<()> {
    let first = rows()?
        .in_avro()
        .with_settings("topic = 'DB.table'\n[[rule]]\ncollection = 'DB'\nflatten = ['a']")?;
    insert(&first, [doc! { "_id": "1", "a": { "n": 1 } }])?;
    first.optail.catch_up(&["--partitions", "1"])?;
    let topic = format!("{}.table", first.name);
    let second = rows()?.in_avro().with(&["--topic", &topic]);
    insert(&second, [doc! { "_id": 1, "a": { "n": 2 }, "a_n": "text" }])?;
    second.optail.catch_up(&[])?;
    let expected =
        json!({ "_id": r#"{"_id":1}"#, "a_n": 2.0, "a": r#"{"n":2}"#, "_rest": r#"{"a_n":"text"}"# });
    assert_eq!(values_of(&avro_values(&topic)?[1]), expected);
    Ok(())
}

#[test]
fn a_dead_letter_names_the_key_of_a_row_in_avro() -> Result<()> {
    let stream = rows()?.in_avro().with(&["--topic-option", "max.message.bytes=10000"]);
    let letters = format!("{}-dead", stream.name);
    stream.insert_padded(7..8, 20_000)?;
    stream.insert(8..9)?;
    stream.optail.catch_up(&["--dead-letter-topic", &letters])?;
    assert_eq!(wait_for_records(&BROKER, &letters, 1)?[0].event()?["key"], "7");
    assert_eq!(avro_values(&stream.topic())?.len(), 1);
    Ok(())
}
