//! Dumps, secret files and offsets, in the forms and sizes that users come with.

use std::fs::{self, File};
use std::io::{BufReader, Write};
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result};
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};
use serde_json::{Value, json};
use xtask::daemon::parse_event;
use xtask::messages::Messages;
use xtask::process::Process;

use crate::fixtures::*;
use crate::replay::{as_bson, as_lines, entry, insert, replay};

const EXPORTED: &str = include_str!("../../fixtures/oplog-4.2.jsonl");

/// With 512 MB for its data.
fn replay_in_little_memory(dump: &[u8]) -> Result<Output> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, dump)?;
    let script = r#"ulimit -d 524288 && exec "$0" replay "$1""#;
    Ok(Command::new("sh").args(["-c", script, env!("CARGO_BIN_EXE_optail")]).arg(file.path()).output()?)
}

#[test]
fn json_as_an_array_or_over_many_lines_gives_the_same_events() -> Result<()> {
    let expected = replay(EXPORTED.as_bytes(), &[])?.exits_with(0)?.output()?;
    assert!(expected.lines().count() > 10);
    let entries: Vec<Value> = EXPORTED.lines().map(parse_event).collect::<Result<_>>()?;
    let pretty = String::from_iter(entries.iter().map(|entry| format!("{entry:#}\n")));
    let array = Value::from(entries);
    for form in [format!("{array}\n"), pretty, format!("\u{feff}{array:#}").replace('\n', "\r\n")] {
        assert_eq!(replay(form.as_bytes(), &[])?.exits_with(0)?.output()?, expected);
    }
    assert_eq!(replay(b"[]\n", &[])?.exits_with(0)?.output()?, "");
    Ok(())
}

#[test]
fn an_array_is_replayed_as_it_arrives_and_must_have_an_end() -> Result<()> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_optail"));
    let (mut process, mut input) =
        Process::spawn_with_input(command.arg("replay").stdout(Stdio::piped()).stderr(Stdio::null()))?;
    let mut output = BufReader::new(process.take_stdout().expect("stdout is piped"));
    for (id, opening) in [(1, "["), (2, "")] {
        input.write_all(format!("{opening}{},\n", as_lines(&[insert(id)])).as_bytes())?;
        assert_eq!(ids(&read_events(&mut output, 1)?), [i64::from(id)]);
    }
    drop(input);
    assert_eq!(process.wait()?.code(), Some(1));

    let start = format!("[\n{},\n  ", as_lines(&[insert(1)]));
    let run = replay(format!("{start}{{\n\"op\": i}}]").as_bytes(), &[])?.exits_with(1)?;
    let run = run.reports("dump-invalid", &[&format!("offset {} ", start.len()), "line 4", "JSON"])?;
    assert_eq!(ids(&run.events()?), [1]);
    Ok(())
}

#[test]
fn json_of_any_size_is_refused_with_its_offset_in_little_memory() -> Result<()> {
    let (first, zeros) = (as_lines(&[insert(1)]), format!("[{}0]", "0,".repeat(8 << 20)));
    for (rest, offset, problem) in [
        (zeros.clone(), first.len() + 1, "JSON object"),
        (format!(r#"{{"o":{zeros}}}"#), first.len(), "larger"),
    ] {
        let run = replay_in_little_memory(format!("{first}{rest}\n").as_bytes())?;
        let log = String::from_utf8(run.stderr)?;
        assert_eq!(run.status.code(), Some(1), "{log}");
        let facts = [&format!("offset {offset} "), "line 2", problem];
        Messages::parse(&log).require("dump-invalid", &facts).context(log)?;
        assert_eq!(ids(&read_events(&mut &run.stdout[..], 2)?), [1]);
    }
    Ok(())
}

#[test]
fn the_largest_and_deepest_entries_are_replayed_from_json_as_from_bson() -> Result<()> {
    let binary = Binary { subtype: BinarySubtype::Generic, bytes: vec![7; (16 << 20) - 100] };
    let deep = (0..178).fold(Bson::from(1), |inner, _| doc! { "a": inner }.into());
    let values = [binary.into(), vec![Bson::Null; 1_900_000].into(), deep];
    let insert =
        |(id, value)| entry(id, doc! { "op": "i", "ns": "shop.items", "o": { "_id": id, "v": value } });
    for entry in (1..).zip(values).map(insert) {
        let entries: [Document; 1] = [entry];
        let from_json = replay_in_little_memory(as_lines(&entries).as_bytes())?;
        assert!(from_json.status.success(), "{}", String::from_utf8(from_json.stderr)?);
        let from_bson = replay(&as_bson(&entries), &[])?.exits_with(0)?.output()?;
        assert!(from_bson.lines().count() == 1 && from_json.stdout == from_bson.as_bytes());
    }
    Ok(())
}

#[test]
fn a_secret_or_settings_file_of_any_size_is_refused_unread() -> Result<()> {
    let optail = optail()?;
    File::create(optail.home().join("huge"))?.set_len(64 << 20)?;
    for (flags, code) in [
        (&["--hash-key-file", "huge"][..], "secret-file-unreadable"),
        (&["--username", "u", "--password-file", "huge"], "secret-file-unreadable"),
        (&["--shard-username", "u", "--shard-password-file", "huge"], "secret-file-unreadable"),
        (&["--config", "huge"], "config-file-unreadable"),
    ] {
        optail.replay(flags)?.fails_with(2, code, &["huge", "1 MiB"])?;
    }
    Ok(())
}

#[test]
fn an_offset_from_an_unfinished_incremental_snapshot_is_refused_with_a_way_out() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..2)?;
    let time = REPLICA_SET.mark()?;
    let token = format!("82{:08X}{:08X}2B0429296E04", time.time, time.increment);
    stream.insert(2..3)?;
    let unfinished = json!([{ "incremental_snapshot_collections_id": stream.namespace() }]).to_string();
    let offset = json!({ "resume_token": token, "incremental_snapshot_collections": unfinished });
    let listing = json!({ "offsets": [{ "partition": {}, "offset": offset }] }).to_string();
    let way_out = ["resume_token", "optail snapshot"];
    stream.optail.spawn(&["--from", &listing, "--until", "now"])?.fails_with(
        2,
        "arguments-invalid",
        &way_out,
    )?;
    stream.optail.checkpoint(&["set", &offset.to_string()])?.fails_with(2, "arguments-invalid", &way_out)?;

    let mut run = stream.optail.start(&["--from", &token])?;
    assert_eq!(ids(&run.wait_for_events(1)?), [2]);
    stream.optail.snapshot(&[&stream.namespace()])?.exits_with(0)?;
    assert_eq!(distinct(ids(&snapshot_events(&run.wait_for_events(4)?))), [0, 1, 2]);
    Ok(())
}
