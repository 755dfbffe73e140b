//! What `--help` shows besides the flags' own texts.

use clap::Arg;

/// All of `run -h` below its usage line. It fits a terminal of 80 by 24.
pub const COMMON_FLAGS: &str = "\
The most common flags; `optail run --help` has all of them, by topic:
  --config <FILE>         TOML file with any of the flags as keys
  --uri <URI>             Replica set or mongos [mongodb://localhost:27017]
  --include <NS>          Watch only this db or db.coll; * is a wildcard
  --from <POSITION>       First start: now, snapshot, earliest or a time [now]
  --until <TIME>          Exit at this time, or at `now`
  --format <FORMAT>       change-event, debezium or row [change-event]
  --full-document <MODE>  Add the whole document to updates: lookup or exact
  --kafka <BROKERS>       Publish to Kafka instead of stdout
  --name <NAME>           Prefix of the topics; names the checkpoint [optail]
  --delivery <MODE>       at-least-once or exactly-once [at-least-once]
  --state-dir <DIR>       Where the checkpoint is kept [./optail-state]
  --http <ADDR>           Serve /metrics, /healthz, /readyz and /status

Examples:
  optail run --include shop --from snapshot
  optail run --kafka localhost:9092 --delivery exactly-once";

pub const EXAMPLES: &str = "\
Every flag is also a key in the --config file and a variable: --state-dir is state-dir and OPTAIL_STATE_DIR.
A flag beats a variable, which beats the file.

Examples:
  optail run --uri mongodb://localhost:27017 --include shop
  optail run --from snapshot --include shop.orders
  optail run --from earliest --until now > history.jsonl
  optail run --kafka localhost:9092 --delivery exactly-once";

pub const FIRST_EXAMPLES: &str = "\
Examples:
  optail run --uri mongodb://localhost:27017 --include shop --from snapshot
  optail run --name shop --kafka localhost:9092 --delivery exactly-once
  optail help run";

pub const REPLAY_EXAMPLES: &str = "\
Examples:
  optail replay dump/local/oplog.rs.bson --include shop
  optail replay oplog.jsonl.gz --kafka localhost:9092";

pub const STATUS_EXAMPLES: &str = "\
A running daemon is found by --state-dir alone. When none runs there, give the settings of `optail run`.

Examples:
  optail status --state-dir /var/lib/optail
  optail status --config optail.toml --watch
  optail status --json | jq .lagSeconds";

pub const SNAPSHOT_EXAMPLES: &str = "\
Examples:
  optail snapshot shop.orders
  optail snapshot shop.orders --where '{\"tenant\": \"acme\"}'
  optail snapshot 'shop.log_*' crm --state-dir /var/lib/optail";

pub const VERIFY_EXAMPLES: &str = "\
Give it the settings of the running stream: it takes every flag of `run`, and the same --config.
It prints a line of JSON for each key that is missing, extra, differing or unverifiable,
and exits 1 if any is missing, extra or differing, or if all are unverifiable.

Examples:
  optail verify --config optail.toml
  optail verify --kafka localhost:9092 shop.orders 'crm.*'";

pub const SCHEMA_EXAMPLES: &str = "\
Give it the settings of the stream: it takes every flag of `run`, and the same --config. It changes nothing.

Examples:
  optail schema shop.orders --config optail.toml
  optail schema shop --sql --config optail.toml | psql";

pub const CHECKPOINT_EXAMPLES: &str = "\
Examples:
  optail checkpoint show --config optail.toml
  optail checkpoint set 2026-01-31T12:00:00Z --config optail.toml
  optail checkpoint reset --name shop --kafka localhost:9092";

pub const COMPLETIONS_EXAMPLES: &str = "\
Examples:
  optail completions bash > ~/.local/share/bash-completion/completions/optail
  optail completions fish > ~/.config/fish/completions/optail.fish";

pub const CHECK_EXAMPLES: &str = "\
Examples:
  optail check --uri mongodb://localhost:27017 --kafka localhost:9092
  optail check --config optail.toml";

pub const DRAIN_EXAMPLES: &str = "\
Examples:
  optail drain --state-dir /var/lib/optail";

/// The short help has [`COMMON_FLAGS`] in place of the whole list.
pub fn only_in_long_help(arg: Arg) -> Arg {
    arg.hide_short_help(true)
}

/// Every command takes all the flags of `run`, so that one command line serves them all. Its help shows those that matter.
pub fn show_only(ids: &'static [&str]) -> impl Fn(Arg) -> Arg {
    |arg| {
        let matters = ids.contains(&arg.get_id().as_str());
        arg.hide(!matters)
    }
}

pub fn hide_server_flags(arg: Arg) -> Arg {
    let unused = [
        "state_dir",
        "http",
        "full_document",
        "before",
        "on_missing_image",
        "delivery",
        "pool",
        "pool_weight",
    ];
    let hidden = matches!(arg.get_help_heading(), Some("MongoDB" | "Snapshots"))
        || unused.contains(&arg.get_id().as_str());
    arg.hide(hidden)
}
