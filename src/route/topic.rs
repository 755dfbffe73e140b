use std::fmt;
use std::str::FromStr;

use wildmatch::WildMatch;
use xxhash_rust::xxh3::xxh3_64;

use crate::event::{Namespace, Pattern};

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

impl TopicTemplate {
    /// Whether it tells the topics of two streams apart.
    pub fn has_stream_name(&self) -> bool {
        self.0.contains(&Piece::Name)
    }

    /// Whether it tells the topics of any two collections apart.
    pub fn has_db_and_coll(&self) -> bool {
        self.0.contains(&Piece::Db) && self.0.contains(&Piece::Coll)
    }

    /// A database's name has no dot, so only a dot shows where it ends and the collection's begins.
    fn joins_db_and_coll(&self) -> bool {
        let mut between_dots = self.0.split(|piece| *piece == Piece::Literal('.'));
        between_dots.any(|pieces| pieces.contains(&Piece::Db) && pieces.contains(&Piece::Coll))
    }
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

/// A topic name that several collections can arrive at, though the template tells them apart. The first to use the name
/// keeps it, and each other takes its own alternative.
#[derive(Debug, Clone)]
pub struct Contested {
    /// The name that the collection takes if another has the topic. It is unique to the collection, or to those that
    /// the template does not tell apart, so it also identifies the topic's owner.
    pub alternative: String,
    topic: String,
    uses_db: bool,
    uses_coll: bool,
}

impl Contested {
    /// The alternative of any collection that arrives at the same name in the same way.
    pub fn alternative_of(&self, namespace: Namespace<'_>) -> String {
        let db = if self.uses_db { namespace.db } else { b"" };
        let coll = namespace.coll.filter(|_| self.uses_coll).unwrap_or_default();
        let suffix = format!("-{:016x}", xxh3_64(&[self.topic.as_bytes(), db, coll].join(&0)));
        self.topic.chars().take(MAX_TOPIC_LENGTH - suffix.len()).chain(suffix.chars()).collect()
    }
}

/// Gives every namespace a legal topic, the same on every run.
#[derive(Debug, Clone)]
pub struct Topics {
    pub stream_name: String,
    pub template: TopicTemplate,
    /// Topics that have another use, and must never receive events.
    pub reserved: Vec<String>,
    /// Debezium adds no checksum to a name that it has to change, so two collections can arrive at one name.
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

    /// The topics of all the collections that a pattern matches, with its `*` left in.
    pub fn topic_pattern(&self, collections: &Pattern, template: Option<&TopicTemplate>) -> String {
        self.render(Namespace::parse(collections.as_str().as_bytes()), template.unwrap_or(&self.template))
    }

    /// `None` if no other collection can arrive at this one's [`topic`](Self::topic) unless the template says so.
    pub fn contested(&self, namespace: Namespace<'_>, template: Option<&TopicTemplate>) -> Option<Contested> {
        let (topic, template) = (self.topic(namespace, template), template.unwrap_or(&self.template));
        let (uses_db, uses_coll) = (template.0.contains(&Piece::Db), template.0.contains(&Piece::Coll));
        let used = Vec::from_iter(
            [(uses_db, namespace.db), (uses_coll, namespace.coll?)]
                .into_iter()
                .filter_map(|(is_used, name)| is_used.then_some(name)),
        );
        let may_be_replaced = |&byte: &u8| byte == b'_' || !is_legal_character(byte.into());
        let may_be_altered = self.like_debezium
            && (topic.len() == MAX_TOPIC_LENGTH || used.iter().copied().flatten().any(may_be_replaced));
        if used.is_empty() || !(may_be_altered || template.joins_db_and_coll() || ends_like_checksum(&topic))
        {
            return None;
        }
        let contested = Contested { alternative: String::new(), topic, uses_db, uses_coll };
        Some(Contested { alternative: contested.alternative_of(namespace), ..contested })
    }

    /// Matches the topic of every collection that `collections` matches, and perhaps others.
    pub fn glob(&self, collections: &Pattern, template: &TopicTemplate) -> WildMatch {
        let wanted = self.render(Namespace::parse(collections.as_str().as_bytes()), template);
        // A name may have had its illegal characters replaced, and may have been cut short to make room for a suffix.
        let glob =
            wanted.chars().map(|character| if is_legal_character(character) { character } else { '*' });
        WildMatch::new(&String::from_iter(glob.take(MAX_TOPIC_LENGTH / 2).chain(['*'])))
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

/// Two names can have one checksum, and a collection can be named after another's topic.
fn ends_like_checksum(topic: &str) -> bool {
    topic
        .rsplit_once('-')
        .is_some_and(|(_, end)| end.len() == 8 && end.bytes().all(|byte| byte.is_ascii_hexdigit()))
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

    fn topics(template: &str, like_debezium: bool) -> Topics {
        let (template, reserved) = (template.parse().unwrap(), vec!["cdc-checkpoints".into()]);
        Topics { stream_name: "cdc".into(), template, reserved, like_debezium }
    }

    fn topic(template: &str, namespace: &str) -> String {
        topics(template, false).topic(Namespace::parse(namespace.as_bytes()), None)
    }

    fn alternative(topics: &Topics, namespace: &str) -> Option<String> {
        topics.contested(Namespace::parse(namespace.as_bytes()), None).map(|it| it.alternative)
    }

    #[test]
    fn collections_that_arrive_at_one_name_by_accident_have_different_alternatives() {
        let long = |end| format!("a.{}{end}", "x".repeat(250));
        for (template, like_debezium, one, other) in [
            ("{db}.{coll}", true, "a.что", "a.где"),
            ("{db}.{coll}", true, "a.b c", "a.b_c"),
            ("{db}.{coll}", true, &long(1), &long(2)),
            ("{db}-{coll}", false, "a-b.c", "a.b-c"),
            ("{coll}", false, "shop.a b", "shop.a_b-806c5cd3"),
        ] {
            let topics = topics(template, like_debezium);
            let [one, other] = [one, other].map(|name| {
                (topics.topic(Namespace::parse(name.as_bytes()), None), alternative(&topics, name).unwrap())
            });
            assert!(one.0 == other.0 && one.1 != other.1 && is_legal_topic(&one.1), "{one:?} {other:?}");
        }
    }

    #[test]
    fn a_topic_that_the_template_shares_stays_shared() {
        let by_collection = topics("{coll}", true);
        assert_eq!(alternative(&by_collection, "a.b_c"), alternative(&by_collection, "z.b_c"));
        assert_eq!(alternative(&topics("all_events", true), "a.что"), None);
        assert_eq!(alternative(&topics("{db}.{coll}", false), "a.b_c"), None);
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
