//! The status for people.

use indicatif::{DecimalBytes, HumanCount};
use unicode_properties::{GeneralCategory as Category, UnicodeGeneralCategory};

use super::model::{Daemon, RunningSnapshot, Shard, Source, Status, StreamPosition};

const UNKNOWN: &str = "unknown";

pub fn render(status: &Status) -> String {
    let mut sections = vec![summary(status)];
    if !status.shards.is_empty() {
        let shards = status.shards.iter().map(|Shard { name, owner, stream_position, .. }| {
            let (owner, time) =
                (owner.as_deref().unwrap_or("none"), stream_position.time.as_deref().unwrap_or("none"));
            row([name, owner, &lag(stream_position), &headroom(stream_position), time])
        });
        sections.push(headed(["SHARD", "OWNER", "LAG", "HEADROOM", "CHECKPOINT"], shards));
    }
    let members = status.shards.iter().flat_map(|shard| {
        shard.members.iter().map(|member| row([&member.address, &shard.name, &member.role]))
    });
    sections.push(headed(["MEMBER", "SHARD", "ROLE"], members));
    let daemons = status.daemons.iter().flatten().map(|daemon| match daemon.shards.is_empty() {
        true => row([&daemon.name, "none (standby)"]),
        false => row([&daemon.name, &daemon.shards.join(", ")]),
    });
    sections.push(headed(["DAEMON", "SHARDS"], daemons));
    let snapshots = status.snapshot.iter().flat_map(|snapshot| &snapshot.running).map(snapshot_row);
    sections.push(headed(["SNAPSHOT", "DOCUMENTS", "DONE"], snapshots));
    sections.retain(|rows| !rows.is_empty());
    Vec::from_iter(sections.iter().map(|rows| aligned(rows))).join("\n")
}

/// Why the daemon is not ready, a line for each reason.
pub fn reasons(status: &Status) -> String {
    status.problems.iter().map(|problem| printable(&problem.message) + "\n").collect()
}

fn summary(status: &Status) -> Vec<Vec<String>> {
    let Status { stream_position, .. } = status;
    let state = match &status.daemon {
        Some(Daemon { name, version, .. }) => {
            format!("{name}, version {version}, {}", if status.ready { "ready" } else { "NOT READY" })
        }
        None => "none answers in this state directory".to_owned(),
    };
    let position = stream_position.position.as_ref().zip(stream_position.time.as_ref());
    let mut rows = vec![
        row(["Stream", &format!("{}, as of {}", status.name, status.sampled_at)]),
        row(["Daemon", &state]),
        row(["Position", &position.map_or("none found".to_owned(), |(at, time)| format!("{at} ({time})"))]),
        row(["Lag", &lag(stream_position)]),
        row(["Headroom", &headroom(stream_position)]),
    ];
    if let Some(Source { name, why, other_needs, .. }) = &status.source {
        rows.extend([row(["Source", &format!("{name}, as {why}")]), row(["For the other", other_needs])]);
    }
    let mut snapshot = "under way".to_owned();
    if let Some(Daemon { rates, totals, .. }) = &status.daemon {
        let (bytes, events) = (DecimalBytes(rates.bytes_per_second as u64), HumanCount(totals.events));
        let rate =
            format!("{} events/s, {bytes}/s; {events} events since the start", rates.events_per_second);
        rows.push(row(["Rate", &rate]));
        let unusual = [
            ("Keys swept", totals.swept_keys),
            ("Retries", totals.retries),
            ("Dead letters", totals.dead_letters),
            ("Gaps skipped", totals.gaps),
            ("Missing images", totals.missing_images),
            ("Invalid UTF-8", totals.repaired_events),
            ("Values in _rest", totals.rest_values),
        ];
        rows.extend(
            unusual.iter().filter(|(_, count)| *count > 0).map(|(it, count)| row([it, &count.to_string()])),
        );
        snapshot += &format!(", {} documents/s", rates.snapshot_events_per_second);
    }
    rows.extend(status.snapshot.iter().map(|_| row(["Snapshot", &snapshot])));
    rows.extend(
        status
            .sweep
            .iter()
            .map(|sweep| row(["Sweep", &format!("running or owed, of {}", sweep.namespaces.join(", "))])),
    );
    rows.extend(status.problems.iter().map(|problem| row(["Problem", &problem.message])));
    rows.extend(status.warnings.iter().map(|warning| row(["Warning", &warning.message])));
    rows
}

fn snapshot_row(RunningSnapshot { namespace, documents, expected }: &RunningSnapshot) -> Vec<String> {
    let count = format!("{} of about {}", HumanCount(*documents), HumanCount(*expected));
    row([namespace, &count, &format!("{}%", documents.saturating_mul(100) / expected.max(&1))])
}

fn lag(stream_position: &StreamPosition) -> String {
    stream_position.lag_seconds.map_or(UNKNOWN.to_owned(), |seconds| span(seconds.into()))
}

fn headroom(stream_position: &StreamPosition) -> String {
    stream_position
        .headroom_seconds
        .map_or(UNKNOWN.to_owned(), |seconds| if seconds < 0 { "LOST".to_owned() } else { span(seconds) })
}

fn span(seconds: i64) -> String {
    match seconds {
        ..60 => format!("{seconds} s"),
        60..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        3600..172_800 => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
        _ => format!("{} days", seconds / 86_400),
    }
}

fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(printable).into()
}

/// Nothing, if there are no rows.
fn headed<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let mut rows = rows.peekable();
    rows.peek().map(|_| row(heading)).into_iter().chain(rows).collect()
}

fn aligned(rows: &[Vec<String>]) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows[0].len()).map(width));
    let line = |row: &Vec<String>| {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        String::from_iter(padded).trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}

/// Names come from the database, and must not steer the terminal.
fn printable(text: &str) -> String {
    String::from_iter(text.chars().map(|letter| match letter.general_category() {
        Category::Control | Category::Format | Category::LineSeparator | Category::ParagraphSeparator => {
            letter.escape_default().to_string()
        }
        _ => letter.to_string(),
    }))
}
