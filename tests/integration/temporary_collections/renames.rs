//! A rename must not let a snapshot publish the fields that a rule hides under the old name.

use anyhow::Result;
use bson::doc;

use super::{HIDE_PINS, PIN, aggregate_out, elsewhere, fill};
use crate::fixtures::*;

fn rename_target(stream: &Stream) -> Result<()> {
    let [from, to] = ["target_out", "archive"].map(|name| format!("{}.{name}", stream.name));
    REPLICA_SET.admin(doc! { "renameCollection": from, "to": to })?;
    REPLICA_SET.mark().map(drop)
}

/// The snapshot of the target is still pending when the stream comes to the rename.
fn renamed_after_out() -> Result<Stream> {
    let stream = Stream::new()?.with_settings(HIDE_PINS)?;
    fill(&REPLICA_SET, &elsewhere(&stream), "source")?;
    aggregate_out(&REPLICA_SET, &stream, "target_out")?;
    rename_target(&stream)?;
    Ok(stream)
}

fn renamed_after_a_snapshot() -> Result<Stream> {
    let stream = Stream::new()?.with_settings(HIDE_PINS)?.with_snapshot();
    fill(&REPLICA_SET, &stream.name, "target_out")?;
    assert_eq!(snapshot_events(&stream.optail.catch_up(&[])?.events()?).len(), 10);
    rename_target(&stream)?;
    Ok(stream)
}

fn stops_until_the_new_name_is_provided_for(renamed: fn() -> Result<Stream>) -> Result<()> {
    for (rule, flags, snapshotted, shows_pins) in [
        ("[[rule]]\ncollection = 'DB.archive'\ndrop = ['pin']", &[][..], 10, false),
        ("[[rule]]\ncollection = 'DB.archive'", &[], 10, true),
        ("", &["--exclude", "*.archive"], 0, false),
    ] {
        let stream = renamed()?;
        let set_rule = |rule: &str| {
            let settings = format!("{HIDE_PINS}\n{rule}").replace("DB", &stream.name);
            std::fs::write(stream.optail.home().join("optail.toml"), settings)
        };
        // A rule that is about something else does not say that the fields may be published.
        for unrelated in ["", "[[rule]]\ncollection = 'DB.archive'\noperations = ['insert']"] {
            set_rule(unrelated)?;
            let stopped = stream.optail.spawn(&["--until", "now"])?.exits_with(2)?;
            let output = stopped
                .reports("rename-escapes-rule", &["target_out", "archive", "--exclude", "collection = "])?
                .output()?;
            assert!(!output.contains("archive") && !output.contains(PIN), "{output}");
        }

        set_rule(rule)?;
        let run = stream.optail.catch_up(flags)?;
        assert_eq!(
            operations(&run.events()?),
            [vec!["rename"], vec!["insert"; snapshotted]].concat(),
            "{rule}"
        );
        assert_eq!(run.output()?.contains(PIN), shows_pins, "{rule}");
    }
    Ok(())
}

#[test]
fn the_target_of_out_is_not_snapshotted_under_a_name_without_its_rule() -> Result<()> {
    stops_until_the_new_name_is_provided_for(renamed_after_out)
}

#[test]
fn a_stream_that_has_had_a_snapshot_takes_none_under_a_name_without_its_rule() -> Result<()> {
    stops_until_the_new_name_is_provided_for(renamed_after_a_snapshot)
}

#[test]
fn a_rename_that_starts_no_snapshot_does_not_stop_the_stream() -> Result<()> {
    let stream = Stream::new()?.with_settings(HIDE_PINS)?;
    fill(&REPLICA_SET, &stream.name, "target_out")?;
    rename_target(&stream)?;
    let run = stream.optail.catch_up(&["--exclude", "*.archive"])?;
    assert_eq!(operations(&run.events()?), [vec!["insert"; 10], vec!["rename"]].concat());
    Ok(())
}
