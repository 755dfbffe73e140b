//! The settings in the deployment files, completions, and the examples in `--help`.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use xtask::process::{run_tool, scratch_dir};
use xtask::records::wait_for_records;
use xtask::servers::Port;

use crate::fixtures::*;

fn binary() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_optail"));
    command.env_clear();
    command
}

/// The lines that are indented below the one that reads `key`.
fn yaml_block<'a>(yaml: &'a str, key: &str) -> Vec<&'a str> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let mut lines = yaml.lines().filter(|line| !line.is_empty()).skip_while(|line| line.trim() != key);
    let depth = indent(lines.next().unwrap_or_else(|| panic!("there is no {key:?}")));
    lines.take_while(|line| indent(line) > depth).map(str::trim).collect()
}

fn yaml_list<'a>(yaml: &'a str, key: &str) -> Vec<&'a str> {
    yaml_block(yaml, key).into_iter().filter_map(|line| line.strip_prefix("- ")).collect()
}

/// Runs a command line as it is deployed, but for its addresses and paths, until an insert comes out of Kafka.
fn assert_streams(arguments: &[&str], settings_file: &str) -> Result<()> {
    let (stream, http) = (Stream::new()?, Port::reserve()?);
    fs::write(stream.optail.home().join("optail.toml"), settings_file)?;
    let localised = |argument: &&str| match argument.split_once('=') {
        Some(("--uri", _)) => format!("--uri={}", REPLICA_SET.uri()),
        Some(("--kafka", _)) => format!("--kafka={}", BROKER.address()),
        Some(("--http", _)) => format!("--http={}", http.address()),
        Some(("--config", _)) => "--config=optail.toml".to_owned(),
        Some(("--state-dir", _)) => "--state-dir=state".to_owned(),
        _ => (*argument).to_owned(),
    };
    let flags = arguments.strip_prefix(&["run"]).context("the command is not run")?;
    let flags: Vec<_> = flags.iter().map(localised).collect();
    stream.insert(0..1)?;

    // Variables beat the file's addresses.
    let optail = stream.optail.clone().with_variable("OPTAIL_KAFKA", &BROKER.address());
    let mut run = optail.spawn(&Vec::from_iter(flags.iter().map(String::as_str)))?;
    run.wait_for("stream-started", &[])?;
    assert_eq!(record_ids(&wait_for_records(&BROKER, &stream.topic(), 1)?), [0]);
    run.stop().map(drop)
}

#[test]
fn the_compose_files_settings_stream() -> Result<()> {
    let (_, service) =
        include_str!("../../docker/compose.yaml").split_once("\n  optail:\n").context("no service")?;
    let flag = |variable: &str| {
        let (name, value) = variable.strip_prefix("OPTAIL_")?.split_once('=')?;
        Some(format!("--{}={value}", name.to_lowercase()))
    };
    let flags = yaml_list(service, "environment:")
        .into_iter()
        .map(flag)
        .collect::<Option<Vec<_>>>()
        .context("not a setting")?;
    assert_streams(&Vec::from_iter(["run"].into_iter().chain(flags.iter().map(String::as_str))), "")
}

#[test]
fn the_systemd_units_settings_stream() -> Result<()> {
    let mut unit = include_str!("../../config/optail.service").lines();
    let command = unit.find_map(|line| line.strip_prefix("ExecStart=")).context("there is no ExecStart")?;
    assert_streams(&Vec::from_iter(command.split(' ').skip(1)), include_str!("../../config/optail.toml"))
}

#[test]
fn the_manifests_settings_stream() -> Result<()> {
    let manifest = include_str!("../../config/kubernetes.yaml");
    assert_streams(&yaml_list(manifest, "args:"), &yaml_block(manifest, "optail.toml: |").join("\n"))
}

/// optail ignores a variable that it does not know, so running with a misspelt one would show nothing.
#[test]
fn each_variable_in_the_deployment_files_is_a_setting() -> Result<()> {
    let help = run_tool(binary().args(["run", "--help"]))?;
    let files = concat!(
        include_str!("../../config/kubernetes.yaml"),
        include_str!("../../config/optail.service"),
        include_str!("../../docker/Dockerfile"),
        include_str!("../../docker/compose.yaml"),
        include_str!("../../docs/install.md"),
    );
    let words = files.split(|letter: char| !letter.is_ascii_uppercase() && letter != '_');
    let names: Vec<_> =
        words.filter_map(|word| word.strip_prefix("OPTAIL_")).filter(|it| !it.is_empty()).collect();
    assert!(names.contains(&"STATE_DIR"));
    for name in names {
        assert!(help.contains(&format!("--{} ", name.to_lowercase().replace('_', "-"))), "OPTAIL_{name}");
    }
    Ok(())
}

#[test]
fn the_short_help_of_run_fits_a_screen_and_agrees_with_the_long_one() -> Result<()> {
    let [short, long] = ["-h", "--help"].map(|flag| run_tool(binary().args(["run", flag])));
    let (short, long) = (short?, long?);
    assert!(short.lines().count() <= 24 && short.lines().all(|line| line.len() <= 80), "{short}");
    let flags = Vec::from_iter(short.lines().filter_map(|line| line.strip_prefix("  --")?.split_once("  ")));
    assert!(flags.len() >= 10, "{short}");
    for (flag, text) in flags {
        let (_, full) = long.split_once(&format!("--{flag}\n")).with_context(|| format!("no --{flag}"))?;
        let full = full.split("\n      --").next().unwrap_or_default();
        let default = text.strip_suffix(']').and_then(|it| it.rsplit_once('[')).map(|it| it.1);
        assert!(default.is_none_or(|it| full.contains(&format!("{it}]"))), "--{flag}: {full}");
    }
    Ok(())
}

#[test]
fn bash_completes_commands_flags_and_values() -> Result<()> {
    let directory = scratch_dir()?;
    fs::write(directory.path().join("script"), run_tool(binary().args(["completions", "bash"]))?)?;
    let press_tab = r#"source ./script; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _optail optail "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}""#;
    for (typed, offered) in [
        ("optail rep", "replay"),
        ("optail checkpoint sh", "show"),
        ("optail run --deliv", "--delivery"),
        ("optail run --delivery ex", "exactly-once"),
    ] {
        let mut bash = Command::new("bash");
        bash.current_dir(directory.path()).args(["-c", press_tab, "bash"]).args(typed.split(' '));
        assert_eq!(run_tool(&mut bash)?.trim(), offered);
    }
    Ok(())
}

#[test]
fn completions_need_no_settings_and_report_a_failed_write() -> Result<()> {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = run_tool(binary().args(["completions", shell]).env("OPTAIL_CONFIG", "absent.toml"))?;
        assert!(script.contains("state-dir"), "{shell}");
    }
    let full_disk = fs::File::options().write(true).open("/dev/full")?;
    assert_eq!(binary().args(["completions", "zsh"]).stdout(full_disk).output()?.status.code(), Some(1));
    Ok(())
}

#[test]
fn every_commands_help_has_examples_that_parse() -> Result<()> {
    let section = |help: &str, heading: &str| {
        let lines = help.lines().skip_while(|line| *line != heading).skip(1);
        Vec::from_iter(lines.take_while(|line| !line.is_empty()).map(str::to_owned))
    };
    let (mut commands, mut seen) = (vec![Vec::<String>::new()], 0);
    while let Some(command) = commands.pop() {
        let help = run_tool(binary().args(&command).arg("--help"))?;
        for line in section(&help, "Commands:").iter().filter(|line| !line.starts_with("   ")) {
            let name = line.split_whitespace().next().filter(|&name| name != "help");
            commands.extend(name.map(|name| [&command[..], &[name.to_owned()]].concat()));
        }
        let examples = section(&help, "Examples:");
        assert!(!examples.is_empty(), "the help of {command:?} has no examples");
        for example in examples {
            let words = example.split_whitespace().take_while(|word| ![">", "|", "#"].contains(word));
            let words: Vec<_> = words.skip(1).map(|word| word.trim_matches('\'')).collect();
            // A last --help keeps it from running, once all before it has been parsed.
            run_tool(binary().args(&words).args((words[0] != "help").then_some("--help")))?;
        }
        seen += 1;
    }
    assert!(seen >= 13, "only {seen} commands were found");
    Ok(())
}
