//! The settings that all daemons of a pool must share, since they decide what is published, and where.
//!
//! Daemons of different releases compare them during an upgrade. So the text of each must never change, and a
//! setting that only one of two knows is left out, unless it is known what the other does without it.

use std::collections::BTreeMap;

use clap::ValueEnum;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Settings;
use crate::code::Code;
use crate::event::Pattern;
use crate::failure::{Failure, Result};
use crate::route::{FieldPath, HashKey, Partitioning, Rule};

/// These may change in a rolling restart. A daemon that differs in no others waits until the pool has no member left with
/// the old ones, so the stream never runs with both.
const ROLLING: [&str; 6] = ["include", "exclude", "rule", "columns", "hash-key", "transactions"];

/// What a release does that has yet to know these settings.
const IMPLIED: [(&str, &str); 2] = [("encoding", "json"), ("transactions", "false")];

pub struct PoolSettings(BTreeMap<&'static str, String>);

impl PoolSettings {
    pub fn of(settings: &Settings) -> Self {
        let Settings { decoder, images, rules, kafka, .. } = settings;
        let digest = |text: &str| format!("a digest of {}", hex::encode(&Sha256::digest(text)[..6]));
        let hashes = rules.list.iter().any(|rule| !rule.hash.is_empty());
        let written = settings.selection.as_written();
        Self(BTreeMap::from([
            ("pool", kafka.iter().flat_map(|kafka| kafka.pool).map(|pool| name(pool.mode)).collect()),
            ("include", sorted(&written.include)),
            ("exclude", sorted(&written.exclude)),
            ("ddl", decoder.ddl.to_string()),
            ("transactions", settings.marks_transactions.to_string()),
            ("on-drop", name(settings.on_drop)),
            ("format", name(settings.format)),
            ("encoding", name(settings.encoding)),
            ("columns", digest(&Value::from_iter(rules.list.iter().filter_map(describe_rows)).to_string())),
            ("json", name(settings.json)),
            ("schemas", name(settings.schemas)),
            ("full-document", name(images.full_document)),
            ("before", images.before.to_string()),
            ("topic", settings.topics.template.to_string()),
            ("key", name(settings.key)),
            ("tombstones", rules.tombstones.to_string()),
            ("value", name(rules.value)),
            ("rule", digest(&Value::from_iter(rules.list.iter().map(describe)).to_string())),
            (
                "hash-key",
                digest(&String::from_iter(
                    rules.hash_key.iter().filter(|_| hashes).map(HashKey::fingerprint),
                )),
            ),
        ]))
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(&self.0).expect("its keys are strings")
    }

    /// `pool` holds another daemon's settings, encoded. The failure is transient if this daemon may wait for that one.
    pub fn check_against(&self, pool: &[u8]) -> Result<()> {
        let differences = match serde_json::from_slice::<BTreeMap<String, String>>(pool) {
            Ok(pool) => Vec::from_iter(self.0.iter().filter_map(|(&setting, here)| {
                let implied =
                    IMPLIED.into_iter().find_map(|(name, value)| (name == setting).then_some(value));
                let there =
                    pool.get(setting).map(String::as_str).or(implied).filter(|there| there != here)?;
                Some((ROLLING.contains(&setting), format!("{setting} is {here:?} here and {there:?} there")))
            })),
            Err(error) => vec![(false, format!("those cannot be read: {error}"))],
        };
        let (may_roll, differences): (Vec<_>, Vec<_>) = differences.into_iter().unzip();
        let cause = format!("this daemon's settings differ from its pool's: {}", differences.join("; "));
        if differences.is_empty() {
            Ok(())
        } else if may_roll.contains(&false) {
            Err(Failure::usage(
                Code::PoolSettingsDiffer,
                cause,
                "give it the same settings. To change the pool's, drain all its daemons, and then start them with the new ones",
            ))
        } else {
            Err(Failure::transient(
                Code::PoolSettingsPending,
                cause,
                "it takes no work until no daemon has the old ones. Restart or reload the others to go on, or correct this one",
            ))
        }
    }
}

fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().iter().map(|value| value.get_name()).collect()
}

fn sorted(patterns: &[Pattern]) -> String {
    let mut texts = Vec::from_iter(patterns.iter().map(Pattern::as_str));
    texts.sort_unstable();
    texts.dedup();
    texts.join(", ")
}

fn describe_rows(rule: &Rule) -> Option<Value> {
    rule.shapes_rows().then(|| json!([rule.collections, rule.columns, rule.flatten]))
}

fn describe(
    Rule {
        collections,
        topic,
        operations,
        keep,
        drop,
        hash,
        partitioning,
        tombstones,
        value,
        columns: _,
        flatten: _,
        filter,
        has_simple_collation: _,
        renames,
        outbox,
    }: &Rule,
) -> Value {
    let path = |path: &FieldPath| Value::from_iter(path.names());
    let paths = |paths: &[FieldPath]| Value::from_iter(paths.iter().map(path));
    let partitioning = partitioning.as_ref().map(|partitioning| match partitioning {
        Partitioning::ByKey => false.into(),
        Partitioning::ByField(field) => path(field),
        Partitioning::Everywhere => true.into(),
    });
    let (topic, keep) = (topic.as_ref().map(ToString::to_string), keep.as_deref().map(paths));
    let described = json!([
        collections,
        topic,
        operations,
        keep,
        paths(drop),
        paths(hash),
        partitioning,
        tombstones,
        value.map(name)
    ]);
    // A rule without these must read as it does to a release that does not know them.
    if filter.is_none() && renames.is_empty() && outbox.is_none() {
        return described;
    }
    let renames = BTreeMap::from_iter(renames.iter().map(|it| (it.path.as_str(), &it.name)));
    json!([described, filter, renames, outbox.as_ref().map(|it| it.as_ref().map_or("", |it| &it.written))])
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;
    use crate::config::Flags;

    #[test]
    fn pool_settings_keep_their_form_and_only_those_that_both_know_are_compared() {
        let arguments =
            ["optail", "--kafka=b:1", "--pool=shards", "--include=b", "--include=a.x", "--hash-key=k"];
        let matches = Flags::augment_args(Command::new("optail")).get_matches_from(arguments);
        let rule = "[[rule]]\ncollection = 'a.x'\nhash = ['e.f']\npartition-by = '_id.g'\ntopic = 't'";
        let rules =
            crate::config::rules::parse(rule.parse::<toml::Table>().unwrap()["rule"].clone(), "a test")
                .unwrap();
        let pool_settings = PoolSettings::of(
            &Settings::new(Flags { rules, ..Flags::from_arg_matches(&matches).unwrap() }).unwrap(),
        );
        let stored = r#"{"before":"false","columns":"a digest of 4f53cda18c2b","ddl":"false","encoding":"json","exclude":"","format":"change-event","full-document":"off","hash-key":"a digest of c1aad65df27b","include":"a.x, b.*","json":"relaxed","key":"id","on-drop":"mirror","pool":"shards","rule":"a digest of 4734251641f6","schemas":"both","tombstones":"false","topic":"{name}.{db}.{coll}","transactions":"false","value":"event"}"#;
        assert_eq!(String::from_utf8(pool_settings.encode()).unwrap(), stored);
        assert_eq!(pool_settings.check_against(br#"{"ddl":"false","newer":"yes"}"#), Ok(()));
        assert!(pool_settings.check_against(br#"{"ddl":"true"}"#).is_err());
        let with_transactions = PoolSettings(BTreeMap::from([("transactions", "true".to_owned())]));
        assert!(with_transactions.check_against(br#"{"ddl":"false"}"#).is_err());
    }
}
