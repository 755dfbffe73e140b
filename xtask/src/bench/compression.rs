//! What each of Kafka's codecs costs and saves. It has no targets.

use anyhow::Result;
use xtask::daemon::Optail;

use super::backlog::Backlog;
use super::mix::Mix;
use super::race::race;
use super::topics::Topics;

pub fn run(optail: &Optail, changes: i64) -> Result<()> {
    let ((replica_set, backlog), topics) = (Backlog::on_one_member(Mix::ORDERS, changes)?, Topics::start()?);
    let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
    let deliver = |codec: &str, round| {
        let (backlog, option) = (backlog.in_round(round), format!("compression.type={codec}"));
        topics.fill(backlog.changes, |topic| {
            let sample = topics.deliver_to(topic, backlog, &optail, &["--kafka-option", &option])?;
            if round == 0 {
                let bytes = topics.broker.stored_bytes(&topic.name)? / backlog.changes.cast_unsigned();
                println!("{codec}: {bytes} bytes of the broker's disk for a record");
            }
            Ok(sample)
        })
    };
    race(
        &[],
        [
            ("none", &|round| deliver("none", round)),
            ("lz4", &|round| deliver("lz4", round)),
            ("snappy", &|round| deliver("snappy", round)),
            ("zstd", &|round| deliver("zstd", round)),
        ],
    )
    .map(drop)
}
