//! The ways in which a user names a position in the stream.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::event::{EventId, GlobalPosition, Timestamp};
use crate::raw::Document;
use crate::state::Snapshots;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Now,
    /// Now, with a snapshot of every watched collection.
    Snapshot,
    Earliest,
    At(GlobalPosition),
}

impl Start {
    /// The snapshots that are pending when a stream starts here.
    pub fn snapshots(self) -> Snapshots {
        if self == Self::Snapshot { Snapshots::of_everything() } else { Snapshots::default() }
    }
}

impl FromStr for Start {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        match text.to_ascii_lowercase().as_str() {
            "now" => Ok(Self::Now),
            "snapshot" => Ok(Self::Snapshot),
            _ if EventId::parse(text).is_some_and(EventId::is_of_snapshot) => Err(
                "that is the _id of a snapshot's event, which names no position to resume from; give the _id of a \
                 change, or start again with `snapshot`",
            ),
            "earliest" => Ok(Self::Earliest),
            _ if text.starts_with('{') => offset_time(text).map(GlobalPosition::before).map(Self::At),
            _ => time(text, 0)
                .or_else(|| resume_token_time(text))
                .map(GlobalPosition::before)
                .or_else(|| EventId::parse(text).map(EventId::after))
                .map(Self::At)
                .ok_or(
                    "give now, snapshot, earliest, an RFC 3339 time with its zone (2026-01-31T12:00:00Z, from 1970 to 2105), \
                     SECONDS:INCREMENT, a resume token, a connector's offset as JSON, or an event's _id",
                ),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Now,
    At(Timestamp),
}

impl FromStr for Until {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        if text.eq_ignore_ascii_case("now") {
            return Ok(Self::Now);
        }
        time(text, u32::MAX).map(Self::At).ok_or(
            "give now, an RFC 3339 time with its zone (2026-01-31T12:00:00Z, from 1970 to 2105) or SECONDS:INCREMENT",
        )
    }
}

/// A date names a whole second, and `increment` says which end of it is meant.
fn time(text: &str, increment: u32) -> Option<Timestamp> {
    if let Ok(date) = OffsetDateTime::parse(text, &Rfc3339) {
        return Some(Timestamp::new(date.unix_timestamp().try_into().ok()?, increment));
    }
    let (seconds, increment) = text.split_once(':')?;
    Some(Timestamp::new(seconds.parse().ok()?, increment.parse().ok()?))
}

/// A token's `_data` starts with a type byte and the cluster time. Debezium stores the token as BSON in base64.
fn resume_token_time(text: &str) -> Option<Timestamp> {
    let in_bson = || {
        let token = BASE64.decode(text).ok()?;
        hex::decode(Document::new(&token).ok()?.get("_data").ok()??.as_text()?).ok()
    };
    let bytes = hex::decode(text).ok().or_else(in_bson)?;
    let time = bytes.strip_prefix(&[0x82])?.first_chunk()?;
    Some(Timestamp::from_bits(u64::from_be_bytes(*time)))
}

/// A token as JSON, the offset of Debezium or of MongoDB's connector, or Kafka Connect's listing of one.
fn offset_time(text: &str) -> Result<Timestamp, &'static str> {
    const NO_TOKEN: &str =
        "this JSON holds no resume token; give one offset of Debezium or of MongoDB's connector";
    let parsed: Value = serde_json::from_str(text).map_err(|_| NO_TOKEN)?;
    let offset = match parsed["offsets"].as_array().map(Vec::as_slice) {
        Some([only]) => &only["offset"],
        _ => parsed.get("offset").unwrap_or(&parsed),
    };
    if [&offset["initsync"], &offset["copy"]].into_iter().any(|flag| flag == true || flag == "true") {
        return Err("that connector had not finished its snapshot; let it finish, and take its offset again");
    }
    // Debezium streams during an incremental snapshot, and lists here the collections that it has yet to read.
    let unfinished_collections = &offset["incremental_snapshot_collections"];
    if !(unfinished_collections.is_null() || unfinished_collections == "" || unfinished_collections == "[]") {
        return Err(
            "that connector had not finished an incremental snapshot; let it finish, and take its offset \
                    again. Or give the offset's resume_token alone, and then run `optail snapshot NS` for each \
                    collection in its incremental_snapshot_collections",
        );
    }
    let number = |name: &str| u32::try_from(offset[name].as_u64()?).ok();
    match ["resume_token", "_data", "_id"].into_iter().find_map(|name| offset[name].as_str()) {
        Some(token) if token.starts_with('{') => offset_time(token),
        Some(token) => resume_token_time(token).ok_or(NO_TOKEN),
        None => number("sec")
            .zip(number("ord"))
            .map(|(seconds, increment)| Timestamp::new(seconds, increment))
            .ok_or(NO_TOKEN),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Position;
    use crate::event::ShardId;

    #[test]
    fn each_form_of_start_is_read() {
        let ts = Timestamp::new(0x6800_0000, 2);
        for (text, position) in [
            ("1744830464:2", Position::Time { ts }),
            ("2025-04-16T21:07:44.9+02:00", Position::Time { ts: Timestamp::new(ts.seconds, 0) }),
            ("8268000000000000022B0429296E04", Position::Time { ts }),
            ("6800000000000002-00000000-0000000A", Position::Within { ts, index: 11 }),
        ] {
            assert_eq!(text.parse(), Ok(Start::At(GlobalPosition { shard: ShardId(0), position })), "{text}");
        }
        assert_eq!(" NOW ".parse(), Ok(Start::Now));
    }

    #[test]
    fn the_offsets_of_other_connectors_are_read() {
        let data = "8268000000000000022B0429296E04";
        let in_bson = BASE64.encode(bson::doc! { "_data": data }.to_vec().unwrap());
        let token = serde_json::json!({ "_data": data });
        let debezium = serde_json::json!({ "sec": -1, "ord": -1, "resume_token": in_bson });
        let listing =
            serde_json::json!({ "offsets": [{ "partition": {}, "offset": { "_id": token.to_string() } }] });
        let bare = r#"{"sec":1744830464,"ord":2}"#.to_owned();
        for text in [in_bson, token.to_string(), debezium.to_string(), listing.to_string(), bare] {
            assert_eq!(
                text.parse(),
                Ok(Start::At(GlobalPosition::before(Timestamp::new(0x6800_0000, 2)))),
                "{text}"
            );
        }
        for unfinished in [r#"{"sec":1,"ord":1,"initsync":true}"#, r#"{"_id":"{}","copy":"true"}"#] {
            assert!(unfinished.parse::<Start>().unwrap_err().contains("snapshot"));
        }
    }

    #[test]
    fn a_shown_position_reads_back() {
        let ts = Timestamp::new(7, 8);
        let named = [Position::Within { ts, index: 3 }, Position::After { ts }]
            .map(|position| GlobalPosition { shard: ShardId(9), position });
        for position in named.into_iter().chain([GlobalPosition::before(ts)]) {
            assert_eq!(position.argument().parse(), Ok(Start::At(position)));
        }
    }

    #[test]
    fn until_a_date_takes_in_the_whole_second() {
        assert_eq!("1970-01-01T00:00:09Z".parse(), Ok(Until::At(Timestamp::new(9, u32::MAX))));
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        for text in
            ["2025-04-16", "2025-04-16T10:00:00", "1744830464", "1969-12-31T23:59:59Z", "82ff", "1-2-3", ""]
        {
            assert!(text.parse::<Start>().is_err(), "{text}");
        }
    }
}
