//! SIGHUP with new settings.

use xtask::servers::{Broker, ReplicaSetPlan};

use super::*;
use crate::http::Http;

#[test]
fn new_rules_apply_from_a_checkpoint_and_nothing_is_lost_or_repeated() -> Result<()> {
    let stream = with_rule(Stream::new()?, "")?;
    let mut run = stream.optail.start(&[])?;
    let (written, ()) = under_writes(&stream, || {
        for round in 1..=4 {
            run.wait_for_events(run.events()?.len() + 20)?;
            rewrite(&stream, &format!("json = 'relaxed'\n{}", rule(&format!("drop = ['field{round}']"))))?;
            reload(&mut run, "settings-reloaded", &["rule"])?;
            run.wait_until("the next session", |run| Ok(run.count("stream-started", &[])? > round))?;
        }
        Ok(())
    })?;
    insert(&stream, [doc! { "_id": written, "field3": 1, "field4": 1 }])?;
    let events = run.wait_for_events(written as usize + 1)?;
    assert_eq!(ids(&events), numbers(0..written + 1));
    assert_eq!(events[written as usize]["fullDocument"], json!({ "_id": written, "field3": 1 }));
    run.stop().map(drop)
}

#[test]
fn a_new_filter_brings_the_topic_into_line_and_requests_are_still_answered() -> Result<()> {
    let stream = with_rule(Stream::new()?, TENANT_A)?.to(&BROKER);
    insert_for_two_tenants(&stream, 0..20)?;
    let mut run = stream.optail.start(&[])?;
    wait_for_records(&BROKER, &stream.topic(), 10)?;
    rewrite(&stream, &rule("where = { tenant = 'b' }"))?;
    reload(&mut run, "settings-reloaded", &[])?;
    run.wait_for("sweep-complete", &[])?;
    assert_eq!(held_in_topic(&stream)?, found(&stream.items, doc! { "tenant": "b" })?);
    stream.optail.snapshot(&[&stream.namespace()])?.exits_with(0)?;
    stream.optail.drain()?.exits_with(0)?;
    run.exits_with(0).map(drop)
}

#[test]
fn settings_that_cannot_be_used_leave_the_old_ones_and_say_why() -> Result<()> {
    let (elsewhere, http, good) = (ReplicaSetPlan::of(1).start()?, Http::new()?, rule("drop = ['secret']"));
    let stream = Stream::new()?.with_settings(&format!("uri = '{}'\n{good}", REPLICA_SET.uri()))?;
    let stream = Stream { optail: stream.optail.with_variable("OPTAIL_URI", ""), ..stream };
    let mut run = stream.optail.start(&[&http.flag()])?;
    publishes_next(&stream, &mut run)?;
    let here = format!("uri = '{}'\n", REPLICA_SET.uri());
    for (toml, fact) in [
        (format!("{here}[[rule"), "config-file-unreadable"),
        (String::new(), "empty"),
        (format!("{here}{}", rule("where = { a = { '$size' = 1 } }")), "$size"),
        (format!("{here}{}", good.replace("items", "itmes")), "pattern-misspelt"),
        (format!("{here}state-dir = 'other'\n{good}"), "state-dir"),
        (format!("{here}before = true\n{good}"), "pre-images-disabled"),
        (format!("uri = '{}'", elsewhere.uri()), "deployment-mismatch"),
    ] {
        rewrite(&stream, &toml)?;
        reload(&mut run, "reload-failed", &[fact])?;
        let id = run.events()?.len();
        insert(&stream, [doc! { "_id": id as i32, "secret": 1 }])?;
        assert_eq!(run.wait_for_events(id + 1)?[id]["fullDocument"], json!({ "_id": id }), "{toml}");
    }
    let gauge = |value| format!("optail_reload_failed{{stream=\"{}\"}} {value}", stream.name);
    http.wait_for(&mut run, "/metrics", 200, &gauge(1))?;
    http.wait_for(&mut run, "/readyz", 200, "ready")?;

    rewrite(&stream, &format!("{here}log-level = 'debug'\n{good}"))?;
    reload(&mut run, "sighup-ignored", &[])?;
    http.wait_for(&mut run, "/metrics", 200, &gauge(0))?;
    run.stop().map(drop)
}

#[test]
fn a_secrets_file_is_read_again_and_a_device_is_not() -> Result<()> {
    let stream = with_rule(Stream::new()?, "hash = ['mail']")?.with(&["--hash-key-file", "key"]);
    std::fs::write(stream.optail.home().join("key"), "first")?;
    let mut run = stream.optail.start(&[])?;
    insert(&stream, [doc! { "mail": "m" }])?;
    run.wait_for_events(1)?;
    std::fs::write(stream.optail.home().join("key"), "second")?;
    reload(&mut run, "settings-reloaded", &["hash-key-file"])?;
    run.wait_until("the next session", |run| Ok(run.count("stream-started", &[])? == 2))?;
    insert(&stream, [doc! { "mail": "m" }])?;
    let events = run.wait_for_events(2)?;
    assert_ne!(events[0]["fullDocument"]["mail"], events[1]["fullDocument"]["mail"]);
    run.stop()?;

    let mut run = Stream::new()?.optail.start(&["--config", "/dev/null"])?;
    reload(&mut run, "reload-failed", &["/dev/null"])?;
    run.stop().map(drop)
}

#[test]
fn reloads_leave_no_threads_or_connections_behind() -> Result<()> {
    let stream = with_rule(Stream::new()?, "")?.to(&BROKER);
    let mut run = stream.optail.start(&[])?;
    let open_files =
        |run: &Run| anyhow::Ok(std::fs::read_dir(format!("/proc/{}/fd", run.process.id()))?.count());
    let mut first = 0;
    for round in 1..=12 {
        rewrite(&stream, &rule(&format!("drop = ['field{round}']")))?;
        reload(&mut run, "settings-reloaded", &[])?;
        run.wait_until("the next session", |run| Ok(run.count("stream-started", &[])? > round))?;
        first = if round == 1 { open_files(&run)? } else { first };
    }
    run.wait_until(&format!("no more than the {first} open files of the first reload"), |run| {
        Ok(open_files(run)? <= first + 5)
    })?;
    run.stop().map(drop)
}

#[test]
fn a_rule_that_is_gone_and_a_field_that_no_document_has_are_warned_of() -> Result<()> {
    let stream = with_rule(Stream::new()?, "drop = ['secret']")?;
    insert_for_two_tenants(&stream, 0..2)?;
    let mut run = stream.optail.start(&[])?;
    rewrite(&stream, &rule("where = { tenat = 'a' }"))?;
    reload(&mut run, "settings-reloaded", &[])?;
    run.stop()?
        .reports("rule-removed", &[&stream.namespace()])?
        .reports("rule-field-unmatched", &["tenat"])
        .map(drop)
}

#[test]
#[ignore = "full tier: outlasts the time that a stop may take"]
fn a_reader_of_stdout_that_pauses_gets_whole_lines_in_order() -> Result<()> {
    let stream = with_rule(Stream::new()?, "")?;
    insert(&stream, (0..200).map(|id| doc! { "_id": id, "pad": "x".repeat(20_000) }))?;
    let (mut run, mut output) = spawn_blocked(&stream.optail, &[])?;
    let mut events = read_events(&mut output, 1)?;
    rewrite(&stream, &rule("drop = ['secret']"))?;
    reload(&mut run, "settings-reloaded", &[])?;
    let paused_at = REPLICA_SET.mark()?.time;
    run.wait_until("a lag of 25 seconds", |_| Ok(REPLICA_SET.mark()?.time > paused_at + 25))?;
    events.extend(read_events(&mut output, 199)?);
    assert_eq!((ids(&events), run.count("stop-unconfirmed", &[])?), (numbers(0..200), 0));
    run.stop().map(drop)
}

#[test]
#[ignore = "full tier: waits for the stop to time out"]
fn a_broker_that_is_gone_does_not_hold_up_a_move_to_another() -> Result<()> {
    let (mut stuck, stream) = (Broker::start()?, Stream::new()?);
    let stream = stream.with_settings(&format!("kafka = '{}'", stuck.address()))?;
    let mut run = stream.optail.start(&[])?;
    stuck.kill();
    stream.insert(0..1)?;
    run.wait_until("a warning", |run| Ok(run.log()?.contains("WARN") && run.log()?.contains("kafka-")))?;
    rewrite(&stream, &format!("kafka = '{}'", BROKER.address()))?;
    reload(&mut run, "settings-reloaded", &["kafka"])?;
    assert_eq!(wait_for_records(&BROKER, &stream.topic(), 1)?.len(), 1);
    run.stop().map(drop)
}
