//! The settings as they were given, so that a reload can tell which have changed.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::file::read_small;
use crate::code::Code;
use crate::failure::{Failure, Result};

/// These make the process what it is to the commands, the supervisor and the log reader around it.
const FIXED: [&str; 5] = ["name", "state-dir", "http", "log-format", "until"];
/// A daemon applies these without stopping its stream.
const APPLIED_AT_ONCE: [&str; 1] = ["log-level"];

/// It holds secrets, so it has no `Debug`.
#[derive(Clone, Default)]
pub struct GivenSettings {
    /// By the name of the setting. That of a secret's file is followed by the file's text.
    values: BTreeMap<String, Vec<OsString>>,
    /// Those that are no regular files, such as pipes.
    unrepeatable: Vec<PathBuf>,
    has_empty_file: bool,
}

impl GivenSettings {
    /// `rules` is the text of the file's rules.
    pub(super) fn new(
        mut values: BTreeMap<String, Vec<OsString>>,
        rules: String,
        has_empty_file: bool,
    ) -> Self {
        let mut unrepeatable = Vec::new();
        for (name, given) in
            values.iter_mut().filter(|(name, _)| name.ends_with("-file") || *name == "config")
        {
            let path = PathBuf::from_iter(given.first());
            if !path.is_file() {
                unrepeatable.push(path);
            } else if name != "config" && name != "oidc-token-file" {
                given.extend(read_small(&path).map(OsString::from));
            }
        }
        values.insert("rule".to_owned(), vec![rules.into()]);
        Self { values, unrepeatable, has_empty_file }
    }

    /// A pipe would seem empty the second time, and so would take away every rule.
    pub fn check_can_be_read_again(&self) -> Result<()> {
        self.unrepeatable.first().map(PathBuf::as_path).map(Path::display).map_or(Ok(()), |path| {
            Err(Failure::usage(
                Code::ConfigFileUnreadable,
                format!("{path} is no regular file, and can be read only once"),
                "restart the daemon",
            ))
        })
    }

    /// The names of those that differ, and that the stream must stop for. Fails if they take a new process.
    pub fn changes_to(&self, new: &Self) -> Result<Vec<String>> {
        if new.has_empty_file && !self.has_empty_file {
            let cause = "the settings file is empty, as it may be while it is being written";
            return Err(Failure::usage(Code::ConfigFileUnreadable, cause, "send SIGHUP once it is whole"));
        }
        let names = BTreeSet::from_iter(self.values.keys().chain(new.values.keys()));
        let changed = names.into_iter().filter(|&name| self.values.get(name) != new.values.get(name));
        let changed =
            Vec::from_iter(changed.filter(|name| !APPLIED_AT_ONCE.contains(&name.as_str())).cloned());
        let is_on = |given: &Self, name: &str| {
            given
                .values
                .get(name)
                .is_some_and(|values| values.iter().any(|it| !it.eq_ignore_ascii_case("off")))
        };
        let is_fixed = |name: &&String| {
            FIXED.contains(&name.as_str())
                || (["kafka", "pool"].contains(&name.as_str()) && is_on(self, name) != is_on(new, name))
        };
        match changed.iter().find(is_fixed) {
            Some(name) => Err(Failure::usage(
                Code::SettingsConflict,
                format!("{name} cannot change in this way while the daemon runs"),
                "restart the daemon, or set it back",
            )),
            None => Ok(changed),
        }
    }
}
