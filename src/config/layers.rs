//! Flag beats variable beats file.
//!
//! Variables and file keys are rewritten as flags, so all three pass through the same parser and checks.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::de::DeTable;

use super::filter::join_dotted_keys;
use super::kafka::EXTENSIONS;
use super::keys::{normalised, suggestion};
use super::{Flags, GivenSettings};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::route::Rule;

/// Lists of `K=V` add up across the layers, the stronger layer winning key by key.
const KEYED_LISTS: [&str; 2] = ["kafka-option", "topic-option"];

/// Values by the long name of their flag.
type Layer = BTreeMap<String, Vec<OsString>>;

pub fn gather(command_line: &ArgMatches, variable: impl Fn(&str) -> Option<OsString>) -> Result<Flags> {
    let parser = Parser(Flags::augment_args(Command::new("optail").no_binary_name(true)));
    let flags = parser.command_line_layer(command_line);
    let variables = parser.variable_layer(variable)?;
    let path =
        flags.get("config").or(variables.get("config")).and_then(|paths| paths.first()).map(PathBuf::from);
    let table = path.as_deref().map(read_table).transpose()?.unwrap_or_default();
    let rule_text = String::from_iter(
        table.iter().filter(|(key, _)| normalised(key) == "rule").map(|(_, it)| it.to_string()),
    );
    let has_empty_file = table.is_empty();
    let (file, rules) = parser.file_layer(table, &path.unwrap_or_default())?;

    let [includes_by_variable, excludes_by_variable] =
        ["include", "exclude"].map(|name| variables.contains_key(name) && !flags.contains_key(name));
    let mut merged = Layer::new();
    for (name, values) in file.into_iter().chain(variables).chain(flags) {
        let keeps_weaker = KEYED_LISTS.contains(&name.as_str());
        let slot = merged.entry(name).or_default();
        if !keeps_weaker {
            slot.clear();
        }
        slot.extend(values);
    }
    let arguments = merged.iter().flat_map(|(name, values)| as_arguments(name, values));
    let flags =
        parser.0.try_get_matches_from(arguments).and_then(|matches| Flags::from_arg_matches(&matches));
    let given = GivenSettings::new(merged, rule_text, has_empty_file);
    let mut flags = Flags { rules, given, ..flags.map_err(|error| rejected("the settings", &error))? };
    flags.include.iter_mut().for_each(|list| list.is_from_variable = includes_by_variable);
    flags.exclude.iter_mut().for_each(|list| list.is_from_variable = excludes_by_variable);
    Ok(flags)
}

struct Parser(Command);

impl Parser {
    fn flags(&self) -> impl Iterator<Item = (&str, &Arg)> {
        self.0.get_arguments().filter_map(|arg| Some((arg.get_long()?, arg)))
    }

    fn check(&self, origin: &str, name: &str, values: &[OsString]) -> Result<()> {
        let parsed = self.0.clone().try_get_matches_from(as_arguments(name, values));
        parsed.map(drop).map_err(|error| rejected(origin, &error))
    }

    fn command_line_layer(&self, matches: &ArgMatches) -> Layer {
        let given = |(name, arg): (&str, &Arg)| {
            let id = arg.get_id().as_str();
            let values =
                matches.get_raw(id).filter(|_| matches.value_source(id) == Some(ValueSource::CommandLine))?;
            Some((name.to_owned(), values.map(OsString::from).collect()))
        };
        self.flags().filter_map(given).collect()
    }

    fn variable_layer(&self, variable: impl Fn(&str) -> Option<OsString>) -> Result<Layer> {
        let mut layer = Layer::new();
        for (name, arg) in self.flags() {
            let key = format!("OPTAIL_{}", name.to_uppercase().replace('-', "_"));
            let Some(value) = variable(&key).filter(|value| !value.is_empty()) else { continue };
            let values = match value.to_str() {
                Some(list) if KEYED_LISTS.contains(&name) => split_pairs(list),
                // A list of patterns is split at commas later, as a collection's name may contain one.
                Some(list) if is_list(arg) => pieces(list, &['\n']).map(OsString::from).collect(),
                _ => vec![value],
            };
            self.check(&key, name, &values)?;
            layer.insert(name.to_owned(), values);
        }
        Ok(layer)
    }

    fn file_layer(&self, table: toml::Table, path: &Path) -> Result<(Layer, Vec<Rule>)> {
        let (mut layer, mut rules) = (Layer::new(), None);
        for (key, value) in table {
            let origin = format!("{key:?} in {}", path.display());
            let name = normalised(&key);
            let set_twice = || {
                Failure::usage(
                    Code::SettingDuplicated,
                    format!("{origin} is set twice, in two spellings"),
                    "remove one",
                )
            };
            if name == "rule" {
                match rules.replace(super::rules::parse(value, &path.display().to_string())?) {
                    Some(_) => return Err(set_twice()),
                    None => continue,
                }
            }
            let Some((_, arg)) = self.flags().find(|&(known, _)| known == name && name != "config") else {
                return Err(Failure::usage(
                    Code::SettingUnknown,
                    format!("{origin} is not a setting"),
                    self.suggest(&name),
                ));
            };
            let values = match value {
                toml::Value::Table(table) if KEYED_LISTS.contains(&name.as_str()) => {
                    key_value_pairs("", table)
                }
                toml::Value::Array(items) if is_list(arg) => items.into_iter().map(scalar).collect(),
                toml::Value::Array(items) if name == "kafka" || name == "schema-registry" => items
                    .into_iter()
                    .map(scalar)
                    .collect::<Option<Vec<_>>>()
                    .map(|servers| vec![servers.join(",")]),
                single => scalar(single).map(|value| vec![value]),
            };
            let shape = if is_list(arg) { "a list of strings" } else { "a single value" };
            let values = values.ok_or_else(|| {
                Failure::usage(
                    Code::SettingInvalid,
                    format!("{origin} has the wrong shape"),
                    format!("give it {shape}"),
                )
            })?;
            let is_path = arg.get_value_names().is_some_and(|names| names[0] == "FILE" || names[0] == "DIR");
            if is_path && values.iter().any(|path| path.contains(char::is_control)) {
                return Err(Failure::usage(
                    Code::SettingInvalid,
                    format!(
                        "{origin} has a control character, which a backslash makes between double quotes"
                    ),
                    "write the path between single quotes, or with `/`",
                ));
            }
            let values: Vec<_> = values.into_iter().map(OsString::from).collect();
            self.check(&origin, &name, &values)?;
            if layer.insert(name, values).is_some() {
                return Err(set_twice());
            }
        }
        Ok((layer, rules.unwrap_or_default()))
    }

    fn suggest(&self, misspelt: &str) -> String {
        let names = self.flags().map(|(name, _)| name).filter(|&name| name != "config").chain(["rule"]);
        suggestion(misspelt, names).unwrap_or_else(|| {
            "keys stand at the top level, named like the flags in `optail run --help`".to_owned()
        })
    }
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

fn as_arguments<'a>(name: &'a str, values: &'a [OsString]) -> impl Iterator<Item = OsString> + 'a {
    values.iter().map(move |value| {
        let mut argument = OsString::from(format!("--{name}="));
        argument.push(value);
        argument
    })
}

fn rejected(origin: &str, error: &clap::Error) -> Failure {
    let rendered = error.to_string();
    let first_paragraph = rendered.trim_start_matches("error: ").lines().take_while(|line| !line.is_empty());
    let reason = first_paragraph.map(str::trim).collect::<Vec<_>>().join(" ");
    Failure::usage(
        Code::SettingInvalid,
        format!("{origin}: {reason}"),
        "correct it; `optail run --help` says what each setting takes",
    )
}

fn pieces<'a>(list: &'a str, separators: &'a [char]) -> impl Iterator<Item = &'a str> {
    list.split(separators).map(str::trim).filter(|piece| !piece.is_empty())
}

/// Each `K=V` ends at a comma. A piece with no `=` is the rest of the value before it, and so is a further extension of
/// OAUTHBEARER.
fn split_pairs(list: &str) -> Vec<OsString> {
    let mut items: Vec<String> = Vec::new();
    for piece in pieces(list, &[',', '\n']) {
        match items.last_mut() {
            Some(last) if !piece.contains('=') || is_further_extension(last, piece) => {
                *last += &format!(",{piece}")
            }
            _ => items.push(piece.to_owned()),
        }
    }
    items.into_iter().map(OsString::from).collect()
}

/// An extension's name has no dot, unlike all but a few of librdkafka's settings.
fn is_further_extension(option: &str, piece: &str) -> bool {
    let key = |pair: &str| pair.split('=').next().unwrap_or_default().trim().to_lowercase();
    let name = key(piece);
    key(option) == EXTENSIONS
        && !name.contains('.')
        && !["acks", "debug", "partitioner", "retries"].contains(&&*name)
}

fn read_table(path: &Path) -> Result<toml::Table> {
    let shown = path.display();
    let text = super::file::read_small(path).map_err(|error| {
        Failure::usage(
            Code::ConfigFileUnreadable,
            format!("cannot read {shown}: {error}"),
            "give --config a readable TOML file, saved as UTF-8",
        )
    })?;
    // The error's own text quotes the line, which may hold a password.
    let table = DeTable::parse(&text).and_then(|mut file| {
        join_dotted_keys(file.get_mut(), &text);
        toml::Table::deserialize(file.into_deserializer())
    });
    table.map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        Failure::usage(
            Code::ConfigFileUnreadable,
            format!("{shown}, line {line}: {}", error.message()),
            "write valid TOML, such as: key = \"text\" (or 'text', if it has backslashes)",
        )
    })
}

fn scalar(value: toml::Value) -> Option<String> {
    match value {
        toml::Value::String(text) => Some(text),
        toml::Value::Array(_) | toml::Value::Table(_) => None,
        toml::Value::Datetime(time) => Some(time.to_string()),
        other => Some(other.to_string()),
    }
}

/// TOML reads an unquoted `linger.ms = 5` as nested tables, so those are joined again.
fn key_value_pairs(prefix: &str, table: toml::Table) -> Option<Vec<String>> {
    let mut pairs = Vec::new();
    for (key, value) in table {
        match value {
            toml::Value::Table(inner) => pairs.extend(key_value_pairs(&format!("{prefix}{key}."), inner)?),
            single => pairs.push(format!("{prefix}{key}={}", scalar(single)?)),
        }
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Settings, Start};
    use crate::event::{GlobalPosition, Timestamp};
    use crate::format::JsonMode;

    fn layered(arguments: &[&str], variables: &[(&str, &str)], file: &str) -> Result<Flags> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("optail.toml");
        std::fs::write(&path, file).unwrap();
        let command = Flags::augment_args(Command::new("optail").no_binary_name(true));
        let matches = command.get_matches_from([&["--config", path.to_str().unwrap()], arguments].concat());
        gather(&matches, |key| variables.iter().find(|(name, _)| *name == key).map(|(_, value)| value.into()))
    }

    fn invalid(variables: &[(&str, &str)], file: &str) -> String {
        layered(&[], variables, file).err().expect("the settings are invalid").to_string()
    }

    #[test]
    fn flag_beats_variable_beats_file() {
        let file = "name = 'file'\nuri = 'file'\njson = 'canonical'\nddl = true\ninclude = ['file']";
        let variables = [
            ("OPTAIL_NAME", "var"),
            ("OPTAIL_URI", "var"),
            ("OPTAIL_INCLUDE", "a, b.c"),
            ("OPTAIL_PORT", "tcp://x"),
        ];
        let flags = layered(&["--name", "flag", "--ddl=false"], &variables, file).unwrap();
        assert_eq!((flags.name.as_str(), flags.uri.as_str()), ("flag", "var"));
        assert_eq!((flags.json, flags.ddl), (JsonMode::Canonical, false));
        let included =
            Settings::new(Flags { uri: "mongodb://h".into(), ..flags }).unwrap().decoder.filter.include;
        assert_eq!(included.iter().map(|pattern| pattern.as_str()).collect::<Vec<_>>(), ["a.*", "b.c"]);
    }

    #[test]
    fn kafka_options_add_up_with_the_strongest_last() {
        let file = "kafka = ['a:1', 'b:2']\n[kafka-option]\nlinger.ms = 5";
        let variables = [("OPTAIL_KAFKA_OPTION", "debug=broker,topic,linger.ms=6")];
        let flags = layered(&["--kafka-option", "linger.ms=7"], &variables, file).unwrap();
        assert_eq!(flags.kafka.kafka.as_deref(), Some("a:1,b:2"));
        assert_eq!(
            flags.kafka.kafka_option,
            ["linger.ms=5", "debug=broker,topic", "linger.ms=6", "linger.ms=7"]
        );
    }

    #[test]
    fn a_list_of_extensions_stays_whole_in_a_variable() {
        let list = "sasl.oauthbearer.extensions=logicalCluster=a,identityPoolId=b,debug=all,linger.ms=6";
        let flags = layered(&[], &[("OPTAIL_KAFKA_OPTION", list)], "").unwrap();
        assert_eq!(
            flags.kafka.kafka_option,
            ["sasl.oauthbearer.extensions=logicalCluster=a,identityPoolId=b", "debug=all", "linger.ms=6"]
        );
    }

    #[test]
    fn a_file_saved_on_windows_reads_like_a_clean_one() {
        let file = "\u{feff}Name = 'a'\r\n\r\nSTATE_DIR = 'b'\r\njson = 'Canonical'\r\nfrom = 1970-01-01T00:01:00Z\r\n";
        let flags = layered(&[], &[], file).unwrap();
        assert_eq!(
            (flags.name.as_str(), flags.state_dir.to_str(), flags.json),
            ("a", Some("b"), JsonMode::Canonical)
        );
        assert_eq!(flags.from, Some(Start::At(GlobalPosition::before(Timestamp::new(60, 0)))));
    }

    #[test]
    fn a_mistake_is_named_with_its_origin() {
        assert!(invalid(&[], "inclde = ['a']").contains(r#"did you mean "include"?"#));
        assert!(invalid(&[], "json = 'strict'").contains("optail.toml: invalid value 'strict'"));
        assert!(invalid(&[], "name = ['a']").contains("give it a single value"));
        assert!(invalid(&[], "state-dir = 'a'\nstate_dir = 'b'").contains("set twice"));
        assert!(
            invalid(&[("OPTAIL_PARTITIONS", "many")], "")
                .starts_with("OPTAIL_PARTITIONS: invalid value 'many'")
        );
        assert!(invalid(&[], r#"state-dir = "data\testing""#).contains("between single quotes"));
        assert!(invalid(&[], &"#".repeat(2 << 20)).contains("larger than 1 MiB"));
    }

    #[test]
    fn a_syntax_error_gives_the_line_but_not_its_text() {
        let message = invalid(&[], "name = 'a'\npassword = hunter2");
        assert!(message.contains("line 2") && !message.contains("hunter2"), "{message}");
    }

    #[test]
    fn the_sample_file_shows_every_setting_with_a_valid_value() {
        let sample = include_str!("../../config/optail.toml");
        let uncommented: Vec<_> = sample
            .lines()
            .map(|line| line.strip_prefix('#').filter(|rest| !rest.starts_with(' ')).unwrap_or(line))
            .collect();
        let uncommented = uncommented.join("\n");
        layered(&[], &[], &uncommented).unwrap_or_else(|failure| panic!("{failure}"));

        let table: toml::Table = uncommented.parse().unwrap();
        let reference = include_str!("../../docs/settings.md");
        for name in Flags::augment_args(Command::new("optail")).get_arguments().filter_map(Arg::get_long) {
            assert!(name == "config" || table.contains_key(name), "the sample lacks {name}");
            assert!(reference.contains(&format!("`--{name}")), "the reference lacks {name}");
        }
    }
}
