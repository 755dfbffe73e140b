//! Installs the crate that `cargo package` makes, and streams with it, all outside the checkout.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bson::doc;
use serde_json::Value;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::process::{run_tool, scratch_dir};
use xtask::servers::ReplicaSetPlan;

use crate::cargo;

pub fn check() -> Result<()> {
    let metadata: Value =
        serde_json::from_str(&run_tool(cargo().args(["metadata", "--no-deps", "--format-version", "1"]))?)?;
    let target = Path::new(metadata["target_directory"].as_str().context("cargo names no target directory")?);
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let version = packages.find(|package| package["name"] == "optail").and_then(|it| it["version"].as_str());
    let version = version.context("cargo names no version of optail")?;

    // Installing is the verification.
    run_tool(cargo().args(["package", "--locked", "--allow-dirty", "--no-verify", "--package", "optail"]))?;
    let outside = scratch_dir()?;
    let binary = install(&target.join(format!("package/optail-{version}.crate")), outside.path(), target)?;
    stream_with(&Optail::new(binary)?)?;
    println!("the crate of optail {version} installs, and its binary streams");
    Ok(())
}

/// A debug build into the workspace's target directory, so that most dependencies are compiled already.
fn install(archive: &Path, outside: &Path, target: &Path) -> Result<PathBuf> {
    let source = outside.join("source");
    std::fs::create_dir(&source)?;
    // A crate's files all have one old time, so without --touch cargo would take an earlier build for fresh.
    let unpack = ["--extract", "--touch", "--strip-components=1", "--file"];
    run_tool(Command::new("tar").current_dir(&source).args(unpack).arg(archive))?;
    ensure!(source.join("LICENSE").exists(), "the crate lacks the licence");

    let mut install = cargo();
    install.current_dir(outside).args(["install", "--locked", "--debug", "--path", "source", "--root", "."]);
    // Cargo keeps a package's builds apart by profile. With that of the workspace, this one would replace its
    // build of optail, which would then be made again.
    install.args(["--config", "profile.dev.package.optail.debug=false"]);
    ensure!(install.arg("--target-dir").arg(target).status()?.success(), "the crate does not install");
    std::fs::remove_dir_all(source)?;
    Ok(outside.join("bin/optail"))
}

fn stream_with(optail: &Optail) -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let mut run = optail.start(&["--uri", &replica_set.uri()])?;
    replica_set.collection("shop", "orders").insert_one(doc! { "_id": 1, "item": "kettle" }).wait()?;
    let event = run.wait_for_events(1)?.remove(0);
    ensure!(event["fullDocument"]["item"] == "kettle", "expected the insert, got {event}");
    run.stop().map(drop)
}
