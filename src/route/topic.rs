use std::fmt;
use std::str::FromStr;

use crate::event::Namespace;

const MAX_TOPIC_LENGTH: usize = 249;

/// Text with `{name}`, `{db}` and `{coll}` in it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TopicTemplate(Vec<Piece>);

#[derive(Debug, Clone, PartialEq, Eq)]
enum Piece {
    Literal(char),
    Name,
    Db,
    Coll,
}

impl fmt::Display for TopicTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|piece| match piece {
            Piece::Literal(character) => character.fmt(f),
            Piece::Name => f.write_str("{name}"),
            Piece::Db => f.write_str("{db}"),
            Piece::Coll => f.write_str("{coll}"),
        })
    }
}

impl FromStr for TopicTemplate {
    type Err = String;

    fn from_str(mut text: &str) -> Result<Self, String> {
        let mut pieces = Vec::new();
        while let Some(next) = text.chars().next() {
            let placeholders = [("{name}", Piece::Name), ("{db}", Piece::Db), ("{coll}", Piece::Coll)];
            let (length, piece) = match placeholders.into_iter().find(|(word, _)| text.starts_with(word)) {
                Some((word, piece)) => (word.len(), piece),
                None if is_legal_character(next) => (1, Piece::Literal(next)),
                None => {
                    return Err(
                        "use only {name}, {db}, {coll}, ASCII letters, digits, `.`, `_` and `-`".into()
                    );
                }
            };
            pieces.push(piece);
            text = &text[length..];
        }
        if pieces.is_empty() { Err("a topic needs a name".into()) } else { Ok(Self(pieces)) }
    }
}

/// Gives every namespace a legal topic of its own, the same on every run.
#[derive(Debug, Clone)]
pub struct Topics {
    pub stream_name: String,
    pub template: TopicTemplate,
    /// Topics that have another use, and must never receive events.
    pub reserved: Vec<String>,
    /// Debezium adds no checksum to a name that it has to change, so two collections can share a topic.
    pub like_debezium: bool,
}

impl Topics {
    /// `template` stands in for the usual one.
    pub fn topic(&self, namespace: Namespace<'_>, template: Option<&TopicTemplate>) -> String {
        let mut wanted = self.render(namespace, template.unwrap_or(&self.template));
        if self.like_debezium {
            let legal =
                |unit| char::from_u32(u32::from(unit)).filter(|&it| is_legal_character(it)).unwrap_or('_');
            wanted = wanted.encode_utf16().map(legal).take(MAX_TOPIC_LENGTH).collect();
        }
        // Kafka keeps the prefix `__` for its own topics.
        if is_legal_topic(&wanted) && !wanted.starts_with("__") && !self.reserved.contains(&wanted) {
            wanted
        } else {
            with_suffix(&wanted)
        }
    }

    fn render(&self, namespace: Namespace<'_>, template: &TopicTemplate) -> String {
        let db = String::from_utf8_lossy(namespace.db);
        let Some(coll) = namespace.coll else { return format!("{}.{db}", self.stream_name) };
        let mut topic = String::new();
        for piece in &template.0 {
            match piece {
                Piece::Literal(character) => topic.push(*character),
                Piece::Name => topic.push_str(&self.stream_name),
                Piece::Db => topic.push_str(&db),
                Piece::Coll => topic.push_str(&String::from_utf8_lossy(coll)),
            }
        }
        topic
    }
}

/// A legal stand-in for `wanted`. The checksum keeps apart names that would otherwise come out alike.
pub fn with_suffix(wanted: &str) -> String {
    let suffix = format!("-{:08x}", crc32fast::hash(wanted.as_bytes()));
    let legal = wanted.chars().map(|character| if is_legal_character(character) { character } else { '_' });
    legal.take(MAX_TOPIC_LENGTH - suffix.len()).chain(suffix.chars()).collect()
}

pub fn is_legal_topic(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && name.len() <= MAX_TOPIC_LENGTH && name.chars().all(is_legal_character)
}

fn is_legal_character(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-')
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn topic(template: &str, namespace: &str) -> String {
        let topics = Topics {
            stream_name: "cdc".into(),
            template: template.parse().unwrap(),
            reserved: vec!["cdc-checkpoints".into()],
            like_debezium: false,
        };
        topics.topic(Namespace::parse(namespace.as_bytes()), None)
    }

    #[test]
    fn legal_names_are_kept_and_others_get_a_checksum() {
        assert_eq!(topic("{name}.{db}.{coll}", "shop.fs.files"), "cdc.shop.fs.files");
        assert_eq!(topic("all", "shop"), "cdc.shop");
        assert_eq!(topic("{coll}", "shop.a b"), "a_b-806c5cd3");
        assert_ne!(topic("{coll}", "shop.订单"), topic("{coll}", "shop.用户"));
    }

    #[test]
    fn a_name_is_text_and_cannot_reach_a_reserved_topic() {
        assert!(topic("{db}.{coll}", "{coll}.x").starts_with("_coll_.x-"));
        assert!(topic("{name}-{coll}", "a.checkpoints").starts_with("cdc-checkpoints-"));
        assert!(topic("{coll}", "a.__consumer_offsets").starts_with("__consumer_offsets-"));
    }

    #[test]
    fn unknown_placeholders_are_refused() {
        for template in ["{collection}", "a b", "{db", ""] {
            assert!(template.parse::<TopicTemplate>().is_err(), "{template}");
        }
    }

    proptest! {
        #![proptest_config(seeded(256))]

        #[test]
        fn every_namespace_has_a_legal_topic(coll in prop_oneof![".{0,300}", "[a.]{0,3}", "[a-z]{240,260}"]) {
            let topic = topic("{coll}", &format!("db.{coll}"));
            prop_assert!(is_legal_topic(&topic), "{}", topic);
        }
    }
}
