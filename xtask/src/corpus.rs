//! Stores each valid case of MongoDB's BSON corpus in a real server, and checks the JSON that optail gives for it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bson::{DateTime, RawDocumentBuf, rawdoc};
use serde::Deserialize;
use serde_json::{Value, json};
use xtask::Wait;
use xtask::daemon::{Optail, time_flag};
use xtask::servers::{MONGODB_VERSIONS, ReplicaSetPlan};

/// Relaxed JSON spells out dates from 1970 to 9999.
const SPELT_OUT_MILLIS: std::ops::Range<i64> = 0..253_402_300_800_000;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    valid: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    description: String,
    canonical_bson: String,
    degenerate_bson: Option<String>,
    canonical_extjson: String,
    relaxed_extjson: Option<String>,
}

impl Case {
    fn encodings(&self) -> impl Iterator<Item = (&Self, &String)> {
        [&self.canonical_bson].into_iter().chain(&self.degenerate_bson).map(move |hex| (self, hex))
    }

    fn expected(&self, mode: &str) -> Result<Value> {
        let canonical = serde_json::from_str(&self.canonical_extjson)?;
        match (mode, &self.relaxed_extjson) {
            ("canonical", _) => Ok(canonical),
            (_, Some(relaxed)) => Ok(serde_json::from_str(relaxed)?),
            (_, None) => relax(canonical),
        }
    }
}

pub fn run(optail: Optail, directory: &Path) -> Result<()> {
    let cases = read_cases(directory)
        .with_context(|| format!("cannot read the corpus in {}", directory.display()))?;
    let encodings: Vec<_> = cases.iter().flat_map(Case::encodings).collect();
    // Later servers look inside some binary subtypes, and refuse the corpus's filler bytes.
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[0], ..ReplicaSetPlan::of(1) }.start()?;
    let optail = optail.with(&["--uri", &replica_set.uri(), "--from", &time_flag(replica_set.mark()?)]);
    for (case, hex) in &encodings {
        let stored = rawdoc! { "case": RawDocumentBuf::from_bytes(hex::decode(hex)?)? };
        let insert = rawdoc! { "insert": "cases", "documents": [stored] };
        let reply = replica_set.client.database("corpus").run_raw_command(insert).wait()?;
        ensure!(reply.get_i32("n")? == 1, "the server refused {:?}: {reply}", case.description);
    }

    for mode in ["canonical", "relaxed"] {
        let events = optail.on_another_host()?.catch_up(&["--json", mode])?.events()?;
        ensure!(events.len() == encodings.len(), "{} events for {} documents", events.len(), encodings.len());
        for (event, (case, _)) in events.iter().zip(&encodings) {
            // As text, so that -0.0 differs from 0.0, and the order of fields counts.
            let (found, expected) =
                (event["fullDocument"]["case"].to_string(), case.expected(mode)?.to_string());
            ensure!(found == expected, "{:?} in {mode} JSON is\n{found}, not\n{expected}", case.description);
        }
    }
    println!(
        "{} valid cases in {} encodings give their canonical and relaxed JSON",
        cases.len(),
        encodings.len()
    );
    Ok(())
}

fn read_cases(directory: &Path) -> Result<Vec<Case>> {
    let mut cases = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            cases.extend(serde_json::from_slice::<File>(&fs::read(path)?)?.valid);
        }
    }
    ensure!(!cases.is_empty(), "it has no valid case");
    Ok(cases)
}

/// The specification's rules, for the cases that list no relaxed form.
fn relax(canonical: Value) -> Result<Value> {
    if let Some(Value::String(millis)) = canonical.pointer("/$date/$numberLong") {
        let millis = millis.parse()?;
        if !SPELT_OUT_MILLIS.contains(&millis) {
            return Ok(canonical);
        }
        return Ok(json!({ "$date": DateTime::from_millis(millis).try_to_rfc3339_string()? }));
    }
    if let Some(text) =
        ["$numberInt", "$numberLong", "$numberDouble"].iter().find_map(|key| canonical[key].as_str())
    {
        // NaN and the infinities are not JSON numbers, and keep their wrapper.
        return Ok(serde_json::from_str(text).unwrap_or(canonical));
    }
    match canonical {
        Value::Array(items) => items.into_iter().map(relax).collect(),
        Value::Object(fields) => fields.into_iter().map(|(name, value)| Ok((name, relax(value)?))).collect(),
        scalar => Ok(scalar),
    }
}
