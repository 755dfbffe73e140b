use std::collections::{BTreeMap, BTreeSet};

use super::source_file::{Mention, SourceFile, tokens, use_trees};

/// All that a pure module may take from other crates, with whatever lies below each path. So a new way to do I/O
/// is refused without being listed. Add only what computes from its arguments.
const PURE_PATHS: &str = "
    std::{array, borrow, cell, char, cmp, collections, convert, error, fmt, hash, hint, iter, marker, mem, num},
    std::{ops, rc, result, slice, str, io::{Error, ErrorKind, Write}, sync::Arc, time::Duration},
    bson::{Binary, Bson, DateTime, Decimal128, Document, Timestamp, spec},
    time::{Duration, OffsetDateTime, UtcDateTime, format_description},
    base64, bytes, clap::ValueEnum, crc32fast, hex, hmac, itoa, regex_lite, serde, self_cell, serde_json, sha2, simdutf8, strsim,
    thiserror, unicode_properties, wildmatch, xxhash_rust, zmij
";
/// The types of dates above can also read the clock.
const CLOCK_READERS: [&str; 3] = ["now", "now_local", "now_utc"];
/// They need no import.
const PRINTING_MACROS: [&str; 5] = ["dbg", "eprint", "eprintln", "print", "println"];

#[test]
fn pure_modules_do_no_io() {
    let rows = include_str!("../../docs/architecture.md").lines().filter(|row| row.ends_with("| none |"));
    let pure = BTreeSet::from_iter(rows.filter_map(|row| row.split(['`', '/', '.']).nth(1)));
    let sources =
        Vec::from_iter(SourceFile::all().into_iter().filter(|source| pure.contains(&*source.module[0])));
    assert_eq!(BTreeSet::from_iter(sources.iter().map(|source| &*source.module[0])), pure);

    let manifest: toml::Table = include_str!("../../Cargo.toml").parse().unwrap();
    let dependencies = manifest["dependencies"].as_table().unwrap().keys().map(|name| name.replace('-', "_"));
    let crates = BTreeSet::from_iter(dependencies.chain(["std", "core", "alloc"].map(str::to_owned)));
    let allowed = use_trees(&tokens(PURE_PATHS.parse().unwrap()), &[]);
    let is_pure = |path: &[String]| match path {
        [_, .., last] if CLOCK_READERS.contains(&last.as_str()) => false,
        [root, rest @ ..] if root == "crate" => rest.first().is_some_and(|module| pure.contains(&**module)),
        [root, ..] if crates.contains(root) => allowed.iter().any(|prefix| path.starts_with(prefix)),
        _ => true,
    };

    let mut found = BTreeSet::new();
    for source in &sources {
        let paths = source.paths().filter(|path| !is_pure(path)).map(|path| path.join("::"));
        let macros = source.mentions.iter().filter_map(|mention| match mention {
            Mention::Macro(name, _) if PRINTING_MACROS.contains(&name.as_str()) => Some(format!("{name}!")),
            _ => None,
        });
        found.extend(paths.chain(macros).map(|name| format!("{}: {name}", source.file.display())));
    }
    assert!(
        found.is_empty(),
        "leave the I/O to the caller, or if there is none, extend PURE_PATHS: {found:#?}"
    );
}

#[test]
fn modules_depend_one_way() {
    assert_no_cycle(|source| source.module[0].clone());
}

#[test]
fn no_files_import_each_other_in_a_cycle() {
    assert_no_cycle(|source| source.file.display().to_string());
}

#[test]
fn the_pipeline_names_neither_the_driver_nor_kafka() {
    let (all, mut found) = (SourceFile::all(), BTreeSet::new());
    let behind_a_seam =
        ["mongo", "kafka", "pool", "source/oplog", "source/dump", "snapshot/scan", "sink/stdout.rs"];
    for source in all.iter().filter(|source| source.module[0] == "pipeline") {
        let files = source.paths().filter_map(|path| SourceFile::defining(&all, &path)).map(|it| &it.file);
        let files = files.filter(|file| behind_a_seam.iter().any(|it| file.starts_with(it)));
        let names = source.mentions.iter().flat_map(|mention| match mention {
            Mention::Import(path) | Mention::Reexport(path) | Mention::Path(path) => path.as_slice(),
            Mention::Macro(..) => &[],
        });
        let names =
            names.filter(|name| ["kafka", "mongodb"].iter().any(|it| name.to_lowercase().contains(it)));
        let named = files.map(|file| file.display().to_string()).chain(names.cloned());
        found.extend(named.map(|name| format!("{}: {name}", source.file.display())));
    }
    assert!(found.is_empty(), "go through Source, Output or Coordinator: {found:#?}");
}

/// The simulator could not pause the standard clock, nor repeat the random choice of a `select!`.
#[test]
fn what_the_simulator_runs_is_repeatable() {
    let simulated =
        ["pipeline", "pool", "snapshot", "source", "kafka/claim.rs", "kafka/output.rs", "runtime/retry.rs"];
    let mut found = BTreeSet::new();
    for source in SourceFile::all() {
        let mut report = |what| found.insert(format!("{}: {what}", source.file.display()));
        if source.paths().any(|path| path.join("::").starts_with("std::time::Instant")) {
            report("use tokio::time::Instant");
        }
        let is_random = |mention: &Mention| matches!(mention, Mention::Macro(name, arms) if name == "select" && !arms.to_string().starts_with("biased"));
        if simulated.iter().any(|it| source.file.starts_with(it)) && source.mentions.iter().any(is_random) {
            report("begin each select! with `biased;`");
        }
    }
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn every_line_of_the_log_has_a_code() {
    let mut found = Vec::new();
    for source in SourceFile::all() {
        for mention in &source.mentions {
            if let Mention::Macro(name, arguments) = mention
                && ["info", "warn", "error"].contains(&name.as_str())
                && !arguments.to_string().replace(char::is_whitespace, "").starts_with("code=%")
            {
                found.push(format!("{}: {name}!({arguments})", source.file.display()));
            }
        }
    }
    assert!(found.is_empty(), "open each with `code = %Code::..`: {found:#?}");
}

/// Among the groups of files that `group_of` names.
fn assert_no_cycle(group_of: impl Fn(&SourceFile) -> String) {
    let (all, mut needs) = (SourceFile::all(), BTreeMap::<String, BTreeSet<String>>::new());
    for source in &all {
        let own = group_of(source);
        let used = source.paths().filter_map(|path| SourceFile::defining(&all, &path)).map(&group_of);
        needs.entry(own.clone()).or_default().extend(used.filter(|other| *other != own));
    }
    let is_in_a_cycle = |start: &String| {
        let (mut reached, mut pending) = (BTreeSet::new(), Vec::from_iter(&needs[start]));
        while let Some(group) = pending.pop() {
            pending.extend(needs.get(group).filter(|_| reached.insert(group)).into_iter().flatten());
        }
        reached.contains(start)
    };
    let cyclic = Vec::from_iter(needs.keys().filter(|group| is_in_a_cycle(group)));
    assert!(cyclic.is_empty(), "each of these depends on itself through others: {cyclic:?}");
}
