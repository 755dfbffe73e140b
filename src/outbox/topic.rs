//! From the value of a document's field to the name of a topic, as Kafka Connect's `RegexRouter` does it.

use regex_lite::Regex;

/// No topic's name is longer, and the time of a match grows with its text.
const MAX_VALUE_BYTES: usize = 1024;

#[derive(Debug, Clone)]
pub struct TopicRouter {
    regex: Regex,
    replacement: Vec<Piece>,
}

#[derive(Debug, Clone)]
enum Piece {
    Literal(char),
    Group(usize),
}

impl TopicRouter {
    /// The `replacement` names groups as Java does, by `$1` or `${name}`. An error says what is wrong.
    pub fn new(regex: &str, replacement: &str) -> Result<Self, String> {
        let regex = Regex::new(regex)
            .and_then(|_| Regex::new(&format!("^(?s:{regex})$")))
            .map_err(|error| format!("route.topic.regex is not valid: {error}"))?;
        let (mut pieces, mut rest) = (Vec::new(), replacement.chars());
        while let Some(character) = rest.next() {
            let group = match character {
                '$' => match rest.next() {
                    Some('{') => {
                        let name = String::from_iter(rest.by_ref().take_while(|&it| it != '}'));
                        regex.capture_names().position(|it| it == Some(&name))
                    }
                    digit => digit.and_then(|it| it.to_digit(10)).map(|it| it as usize),
                },
                '.' | '_' | '-' | 'a'..='z' | 'A'..='Z' | '0'..='9' => {
                    pieces.push(Piece::Literal(character));
                    continue;
                }
                _ => {
                    return Err(format!(
                        "route.topic.replacement has {character:?}, which no topic's name can"
                    ));
                }
            };
            let group = group.filter(|&it| it < regex.captures_len());
            pieces.push(Piece::Group(
                group.ok_or("route.topic.replacement names a group that route.topic.regex lacks")?,
            ));
        }
        if pieces.is_empty() {
            return Err("route.topic.replacement is empty".to_owned());
        }
        Ok(Self { regex, replacement: pieces })
    }

    /// The name need not be legal. `None` if the regular expression does not match.
    pub fn topic(&self, value: &str) -> Option<String> {
        let groups = self.regex.captures(Some(value).filter(|it| it.len() <= MAX_VALUE_BYTES)?)?;
        let mut topic = String::new();
        for piece in &self.replacement {
            match *piece {
                Piece::Literal(character) => topic.push(character),
                Piece::Group(number) => topic.extend(groups.get(number).map(|it| it.as_str())),
            }
        }
        Some(topic)
    }

    /// What every name begins with, whatever the value.
    pub fn prefix(&self) -> String {
        self.replacement
            .iter()
            .map_while(|it| if let Piece::Literal(it) = it { Some(it) } else { None })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_text_and_must_match_whole() {
        let router = TopicRouter::new(r"(?<kind>[^.]*)\.v(\d)", "${kind}-$2x").unwrap();
        assert_eq!(router.topic("$1${kind}.v2").as_deref(), Some("$1${kind}-2x"));
        assert_eq!(["a.v22", &format!("{}.v2", "é".repeat(600))].map(|it| router.topic(it)), [None, None]);
    }

    #[test]
    fn a_replacement_that_cannot_work_is_refused() {
        for (regex, replacement) in
            [("(", "a"), ("a)(b", "a"), ("(.*)", "$2"), ("(.*)", "${x}"), (".*", "a b"), (".*", "")]
        {
            assert!(TopicRouter::new(regex, replacement).is_err(), "{regex} {replacement}");
        }
    }
}
