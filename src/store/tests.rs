use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::directory::copy_tree;
use super::*;
use crate::event::{Position, Timestamp};
use crate::failure::Severity;
use crate::state::{Checkpoint, OutputName, Scope, SetIdentity, ShardPosition};
use crate::store::CheckpointStore;
use crate::testing::filter;

fn after(seconds: u32) -> Checkpoint {
    let (set, ts) = (SetIdentity { name: "rs".to_owned(), id: None }, Timestamp::new(seconds, 1));
    Checkpoint::default().at(&[ShardPosition::new(set, None, Position::After { ts })])
}

/// A copy, as sled's threads may hold on to the files of a database for a moment after it is dropped.
fn copy_of(directory: &Path) -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    fs::remove_dir(&copy).unwrap();
    copy_tree(directory, copy.path()).unwrap();
    copy
}

fn after_runs(runs: u32) -> TempDir {
    (1..=runs).fold(tempfile::tempdir().unwrap(), |directory, seconds| {
        let store = StateDirectory::open(directory.path()).unwrap();
        store.save("s", &after(seconds)).unwrap();
        store.sync().unwrap();
        drop(store);
        copy_of(directory.path())
    })
}

#[test]
fn damage_to_any_one_file_loses_nothing_and_the_store_works_afterwards() {
    for runs in [1, 3] {
        let intact = after_runs(runs);
        let listed =
            [database::DIRECTORY, backup::DIRECTORY].map(|it| fs::read_dir(intact.path().join(it)).unwrap());
        for path in listed.into_iter().flatten().map(|file| file.unwrap().path()).filter(|it| it.is_file()) {
            let bytes = fs::read(&path).unwrap();
            let truncated = |length: usize| bytes[..length.min(bytes.len())].to_vec();
            let flipped =
                |at| Vec::from_iter(bytes.iter().zip(0..).map(|(byte, it)| byte ^ u8::from(it == at)));
            for (case, damaged) in
                [0, 100].map(truncated).into_iter().chain([3, 25, 60, 130, 200].map(flipped)).enumerate()
            {
                let directory = copy_of(intact.path());
                fs::write(directory.path().join(path.strip_prefix(&intact).unwrap()), damaged).unwrap();
                let store = StateDirectory::open(directory.path()).unwrap();
                assert_eq!(store.load("s"), Ok(Some(after(runs))), "case {case} of {}", path.display());
                store.save("s", &after(9)).unwrap();
                assert_eq!(StateDirectory::peek(directory.path(), "s").unwrap().0, Some(after(9)));
            }
        }
    }
}

#[test]
fn a_checkpoint_too_large_for_sleds_log_outlasts_the_loss_of_its_blob() {
    let (directory, mut large) = (tempfile::tempdir().unwrap(), after(1));
    large.enter_scope(
        Scope { output: OutputName::Stdout, filter: filter(&[&"x".repeat(300_000)], &[]) },
        None,
    );
    let store = StateDirectory::open(directory.path()).unwrap();
    store.save("s", &large).and_then(|()| store.sync()).unwrap();

    // sled never syncs a blob, so a power cut can leave it empty.
    let after_power_cut = copy_of(directory.path());
    let blobs = Vec::from_iter(fs::read_dir(after_power_cut.path().join("sled/blobs")).unwrap());
    assert!(!blobs.is_empty());
    blobs.into_iter().for_each(|blob| fs::write(blob.unwrap().path(), "").unwrap());
    assert_eq!(StateDirectory::open(after_power_cut.path()).unwrap().load("s"), Ok(Some(large)));
}

#[test]
fn a_directory_that_has_lost_both_database_and_backup_is_damaged_at_every_start() {
    let backup = "backup/s.checkpoint";
    // Without `streams`, the directory is as a cleaner of old files leaves it, or as one of the first release.
    for deleted in [&["sled/db", backup][..], &["sled/db", backup, "streams", "lock"]] {
        let mut directory = after_runs(1);
        deleted.iter().for_each(|file| fs::remove_file(directory.path().join(file)).unwrap());
        for _ in 0..2 {
            assert_eq!(
                StateDirectory::open(directory.path()).unwrap().load("s").unwrap_err().severity,
                Severity::Corrupt
            );
            directory = copy_of(directory.path());
        }
        assert!(directory.path().join("sled.damaged/conf").exists());
    }
}

#[test]
fn a_directory_in_place_of_sleds_log_is_damage_like_any_other() {
    let directory = after_runs(1);
    let log = directory.path().join("sled/db");
    fs::remove_file(&log).and_then(|()| fs::create_dir(&log)).unwrap();
    assert_eq!(StateDirectory::open(directory.path()).unwrap().load("s"), Ok(Some(after(1))));
}

#[test]
fn a_directory_in_which_nothing_was_saved_is_not_damaged() {
    let directory = tempfile::tempdir().unwrap();
    drop(StateDirectory::open(directory.path()).unwrap());
    assert_eq!(StateDirectory::peek(directory.path(), "s"), Ok((None, Vec::new())));
    assert_eq!(StateDirectory::peek(after_runs(1).path(), "other"), Ok((None, vec!["s".to_owned()])));
}
