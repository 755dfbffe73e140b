//! The status in Prometheus's text format. Every metric is named here, and no name may ever change.
//!
//! A label holds the stream's name, a shard's, one of a bounded number of collections, or one of a fixed few words: never
//! a host.

use super::model::{CollectionTotals, Kind, RunningSnapshot, Shard, Status, Totals};
use super::shards::ROLES;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const KINDS: [(Kind, &str); 5] = [
    (Kind::Starting, "starting"),
    (Kind::MongoDb, "mongodb"),
    (Kind::Majority, "majority"),
    (Kind::Kafka, "kafka"),
    (Kind::Stalled, "stalled"),
];

/// The labels besides `stream`, and the value.
type Sample<'a> = (Vec<(&'static str, &'a str)>, i64);

struct Page<'a> {
    stream: &'a str,
    text: String,
}

pub fn render(status: &Status) -> String {
    let mut page = Page { stream: &status.name, text: String::new() };
    let daemon = status.daemon.clone().unwrap_or_default();
    page.add("optail_build_info", "The release, as a label.", [(vec![("version", &*daemon.version)], 1)]);
    page.add("optail_ready", "Whether /readyz succeeds.", [(vec![], status.ready.into())]);
    let has = |kind| status.problems.iter().any(|problem| problem.kind == kind);
    let problems = KINDS.map(|(kind, name)| (vec![("kind", name)], has(kind).into()));
    page.add("optail_problem", "Whether a problem of this kind makes /readyz fail.", problems);
    let source = status.source.iter().map(|it| (vec![("source", &*it.name), ("reason", &*it.reason)], 1));
    page.add("optail_source_info", "Where changes are read from, and why, as labels.", source);
    page.add_shards(&status.shards, &daemon.name);
    page.add_totals(&daemon.totals);
    page.add_collections(&daemon.collections);
    page.add(
        "optail_reload_failed",
        "Whether the last SIGHUP has left the settings as they were, for a fault in the new ones.",
        [(vec![], daemon.reload_failure.is_some().into())],
    );
    page.add(
        "optail_pool_settings_pending",
        "Whether this daemon waits outside its pool, which has other filters or rules.",
        [(vec![], daemon.settings_pending.into())],
    );

    let running = status.snapshot.as_ref().map(|snapshot| snapshot.running.as_slice());
    let left = |snapshot_progress: &RunningSnapshot| {
        snapshot_progress.expected.saturating_sub(snapshot_progress.documents) as i64
    };
    let remaining = running.into_iter().flatten().map(left).sum();
    page.add(
        "optail_snapshot_active",
        "Whether a snapshot is running or pending.",
        [(vec![], running.is_some().into())],
    );
    page.add(
        "optail_snapshot_remaining_documents",
        "Estimate of the documents left in the running snapshots.",
        [(vec![], remaining)],
    );
    let is_sweeping = status.sweep.is_some();
    page.add(
        "optail_sweep_active",
        "Whether a sweep or a repair is running or owed.",
        [(vec![], is_sweeping.into())],
    );
    let daemons = status.daemons.as_ref().map(|daemons| (vec![], daemons.len() as i64));
    page.add("optail_pool_daemons", "Daemons in the pool.", daemons);
    page.text
}

impl Page<'_> {
    fn add_shards(&mut self, shards: &[Shard], daemon: &str) {
        let each = |value: &dyn Fn(&Shard) -> Option<i64>| {
            Vec::from_iter(
                shards.iter().filter_map(|shard| Some((vec![("shard", &*shard.name)], value(shard)?))),
            )
        };
        self.add(
            "optail_lag_seconds",
            "Age of the oldest watched change that is not yet delivered.",
            each(&|shard| shard.stream_position.lag_seconds.map(i64::from)),
        );
        self.add(
            "optail_oplog_headroom_seconds",
            "Estimate of the time until the checkpoint expires from the oplog, if it stands still.",
            each(&|shard| shard.stream_position.headroom_seconds),
        );
        self.add(
            "optail_shard_owned",
            "Whether this daemon streams the shard.",
            each(&|shard| Some((shard.owner.as_deref() == Some(daemon)).into())),
        );
        let members = shards.iter().flat_map(|shard| {
            let count = |role| shard.members.iter().filter(|member| member.role == role).count() as i64;
            ROLES.map(|role| (vec![("shard", &*shard.name), ("role", role)], count(role)))
        });
        self.add("optail_members", "Members that hold data.", members);
    }

    fn add_collections(&mut self, collections: &[CollectionTotals]) {
        let events = collections.iter().flat_map(|CollectionTotals { name, events, .. }| {
            events.iter().map(|(operation, &count)| {
                (vec![("collection", &name[..]), ("operation", &operation[..])], count as i64)
            })
        });
        self.add("optail_collection_events_total", "Events delivered, by collection and operation.", events);
        self.add(
            "optail_collection_last_event_timestamp_seconds",
            "When the collection's last delivered change was committed.",
            collections
                .iter()
                .filter_map(|it| Some((vec![("collection", &*it.name)], it.last_event_time?.into()))),
        );
    }

    fn add_totals(&mut self, totals: &Totals) {
        for (name, help, total) in [
            ("optail_events_total", "Events delivered, with those of snapshots.", totals.events),
            ("optail_output_bytes_total", "Bytes handed to the output, before compression.", totals.bytes),
            ("optail_snapshot_documents_total", "Documents delivered by snapshots.", totals.snapshot_events),
            ("optail_swept_keys_total", "Keys deleted by sweeps and repairs.", totals.swept_keys),
            (
                "optail_filtered_events_total",
                "Changes that a rule's where has left out.",
                totals.filtered_events,
            ),
            ("optail_retries_total", "Restarts from the checkpoint after a failure.", totals.retries),
            ("optail_dead_letters_total", "Events noted in the dead-letter topic.", totals.dead_letters),
            ("optail_gaps_total", "Gaps of lost history that were skipped.", totals.gaps),
            (
                "optail_missing_images_total",
                "Events published without their pre-image.",
                totals.missing_images,
            ),
            (
                "optail_rest_values_total",
                "Values of rows that went to _rest, for want of a column.",
                totals.rest_values,
            ),
            (
                "optail_repaired_events_total",
                "Events in which invalid UTF-8 was replaced.",
                totals.repaired_events,
            ),
        ] {
            self.add(name, help, [(vec![], total as i64)]);
        }
    }

    fn add<'s>(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = Sample<'s>>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
        for (labels, value) in samples {
            let labels =
                String::from_iter(labels.iter().map(|(label, text)| format!(",{label}={}", quoted(text))));
            self.text += &format!("{name}{{stream={}{labels}}} {value}\n", quoted(self.stream));
        }
    }
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::Value;

    use super::*;

    fn names_in(text: &str) -> BTreeSet<String> {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        words.filter(|word| word.starts_with("optail_")).map(str::to_owned).collect()
    }

    #[test]
    fn the_dashboard_and_the_alerts_use_only_real_metrics_and_the_manual_lists_all() {
        let real = names_in(&render(&Status::default()));
        let dashboard: Value =
            serde_json::from_str(include_str!("../../config/grafana-dashboard.json")).unwrap();
        for text in [&dashboard.to_string(), include_str!("../../config/alerts.yaml")] {
            let used = names_in(text);
            assert!(used.contains("optail_lag_seconds"));
            assert_eq!(used.difference(&real).next(), None);
        }
        assert_eq!(names_in(include_str!("../../docs/monitoring.md")), real);
    }

    #[test]
    fn a_shards_name_stays_inside_its_label() {
        let shard = Shard { name: "a\"} 1\n\\".to_owned(), ..Shard::default() };
        let page = render(&Status { shards: vec![shard], ..Status::of("s") });
        assert!(
            page.lines().any(|line| line == r#"optail_shard_owned{stream="s",shard="a\"} 1\n\\"} 0"#),
            "{page}"
        );
    }
}
