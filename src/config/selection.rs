//! `--include` and `--exclude` as users write them: also as lists with commas, or as regular expressions.
//!
//! A collection's name may have a comma in it, and most signs of a regular expression. So such a text is read as a name
//! if a collection has that very name, which only the server can tell.

use std::str::FromStr;

use tracing::info;

use crate::code::Code;
use crate::event::{Filter, Pattern};
use crate::failure::{Failure, Result};
use crate::route::{NO_REGEX, other_readings};

/// Text that is far more likely in a regular expression, or in a shell's pattern, than in a name.
const REGEX_SIGNS: [&str; 9] = ["\\", "|", "^", "[", "{", ".+", ".?", "(.*", "(?"];

/// Whether a pattern matches a collection that exists. `None` if that cannot be told.
pub type Exists<'a> = &'a dyn Fn(&Pattern) -> Option<bool>;

/// One argument: a pattern, or several with commas between them.
#[derive(Debug, Clone)]
pub struct PatternList {
    items: Vec<Pattern>,
    /// The items as they were written, since a pattern does not tell `db` from `db.*`.
    texts: Vec<String>,
    /// The whole text as one pattern, if it has a comma or space around it.
    literal: Option<Pattern>,
    /// A variable cannot be repeated as a flag can, so a comma in a variable is taken for a separator unless a
    /// collection is known to have that name.
    pub(super) is_from_variable: bool,
}

impl FromStr for PatternList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.contains(',') && text.trim() == text {
            let (items, texts) = (vec![pattern(text)?], vec![text.to_owned()]);
            return Ok(Self { items, texts, literal: None, is_from_variable: false });
        }
        let texts =
            Vec::from_iter(text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(str::to_owned));
        match texts.iter().map(|item| pattern(item)).collect::<Result<Vec<_>, _>>()? {
            items if items.is_empty() => Err("write `db` or `db.collection`".to_owned()),
            items => Ok(Self { items, texts, literal: text.parse().ok(), is_from_variable: false }),
        }
    }
}

/// Refuses the regular expressions that MongoDB would refuse as names, which takes no server.
pub(super) fn pattern(text: &str) -> Result<Pattern, String> {
    let (db, coll) = text.split_once('.').unwrap_or((text, ""));
    if text.starts_with(".*") || text.ends_with('$') || db.contains('\\') || coll.starts_with('.') {
        return Err(NO_REGEX.to_owned());
    }
    text.parse()
}

impl PatternList {
    pub fn items(&self) -> &[Pattern] {
        &self.items
    }

    /// The patterns, with any commas taken as part of a name.
    pub fn literally(&self) -> &[Pattern] {
        self.literal.as_ref().map_or(&self.items, std::slice::from_ref)
    }

    /// Decides whether the text is one name or a list. If `exists` cannot tell, a flag's text matches both ways.
    pub fn resolve(&self, exists: Exists<'_>) -> Vec<Pattern> {
        let Some(literal) = &self.literal else { return self.items.clone() };
        match exists(literal) {
            Some(true) => {
                info!(
                    code = %Code::PatternLiteral,
                    pattern = literal.as_str(),
                    "{:?} is read as one pattern, since a collection has such a name",
                    literal.as_str()
                );
                vec![literal.clone()]
            }
            None if !self.is_from_variable => self.both_readings(),
            _ => self.items.clone(),
        }
    }

    /// Someone who creates a collection with the name of a whole list must not thereby get the collections in the list
    /// published.
    fn resolve_exclusion(&self, exists: Exists<'_>) -> Vec<Pattern> {
        let is_found = |pattern| exists(pattern) == Some(true);
        match &self.literal {
            Some(literal) if is_found(literal) && self.items.iter().all(is_found) => self.both_readings(),
            _ => self.resolve(exists),
        }
    }

    /// Each item, with its [`other_readings`].
    fn readings(&self) -> impl Iterator<Item = (&Pattern, Vec<Pattern>)> {
        self.items.iter().zip(self.texts.iter().map(|text| other_readings(text)))
    }

    fn both_readings(&self) -> Vec<Pattern> {
        self.items.iter().chain(&self.literal).cloned().collect()
    }

    /// The patterns that [`resolve`](Self::resolve) and [`check_is_no_regex`] may ask about.
    pub fn in_question(&self) -> Vec<Pattern> {
        let is_in_question = self.literal.is_some() || self.items.iter().any(looks_like_regex);
        if is_in_question { self.both_readings() } else { Vec::new() }
    }
}

pub struct Selection {
    pub(super) include: Vec<PatternList>,
    pub(super) exclude: Vec<PatternList>,
}

impl Selection {
    pub(super) fn filter(&self, exists: Exists<'_>) -> Filter {
        Filter {
            include: self.include.iter().flat_map(|list| list.resolve(exists)).collect(),
            exclude: self.exclude.iter().flat_map(|list| list.resolve_exclusion(exists)).collect(),
            ..Filter::default()
        }
    }

    /// One pattern for each flag, and one for each item of a variable. It does not depend on what exists, so the
    /// daemons of a pool can compare it.
    pub fn as_written(&self) -> Filter {
        let written = |lists: &[PatternList]| {
            let each =
                lists.iter().flat_map(|it| if it.is_from_variable { it.items() } else { it.literally() });
            each.cloned().collect()
        };
        Filter { include: written(&self.include), exclude: written(&self.exclude), ..Filter::default() }
    }

    pub fn include_readings(&self) -> impl Iterator<Item = (&Pattern, Vec<Pattern>)> {
        self.include.iter().flat_map(PatternList::readings)
    }

    pub(super) fn exclude_readings(&self) -> impl Iterator<Item = (&Pattern, Vec<Pattern>)> {
        self.exclude.iter().flat_map(PatternList::readings)
    }

    pub(super) fn in_question(&self) -> impl Iterator<Item = Pattern> {
        self.include.iter().chain(&self.exclude).flat_map(PatternList::in_question)
    }
}

fn looks_like_regex(pattern: &Pattern) -> bool {
    REGEX_SIGNS.iter().any(|sign| pattern.as_str().contains(sign))
}

/// A regular expression that is read as a pattern would match nothing, and so publish nothing or hide nothing.
/// `setting` says where the pattern was given.
pub(super) fn check_is_no_regex(setting: &str, pattern: &Pattern, exists: Exists<'_>) -> Result<()> {
    if !looks_like_regex(pattern) || exists(pattern) == Some(true) {
        return Ok(());
    }
    Err(Failure::usage(
        Code::PatternIsRegex,
        format!(
            "{setting} {:?} looks like a regular expression, and no collection is known to have such a name",
            pattern.as_str()
        ),
        NO_REGEX,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Namespace;

    fn texts(patterns: &[Pattern]) -> Vec<&str> {
        patterns.iter().map(Pattern::as_str).collect()
    }

    fn among(names: &[&str]) -> impl Fn(&Pattern) -> Option<bool> {
        |pattern| Some(names.iter().any(|name| pattern.matches(Namespace::parse(name.as_bytes()))))
    }

    #[test]
    fn commas_make_a_list_unless_a_collection_has_that_name() {
        let list: PatternList = "shop.a, crm,".parse().unwrap();
        assert_eq!(texts(&list.resolve(&among(&["shop.a"]))), ["shop.a", "crm.*"]);
        assert_eq!(texts(&list.resolve(&among(&["shop.a", "shop.a, crm,"]))), ["shop.a, crm,"]);
        assert_eq!(texts(&list.resolve(&|_| None)), ["shop.a", "crm.*", "shop.a, crm,"]);
        assert_eq!(texts(&"shop.a ".parse::<PatternList>().unwrap().resolve(&among(&[]))), ["shop.a"]);
        assert!(" , ".parse::<PatternList>().is_err());
    }

    #[test]
    fn an_exclusion_that_can_be_read_both_ways_excludes_both() {
        let list: PatternList = "s.a,s.b".parse().unwrap();
        assert_eq!(
            texts(&list.resolve_exclusion(&among(&["s.a", "s.b", "s.a,s.b"]))),
            ["s.a", "s.b", "s.a,s.b"]
        );
    }

    #[test]
    fn what_a_pool_compares_is_split_only_in_a_variable() {
        let flag: PatternList = "s.a,b".parse().unwrap();
        let variable = PatternList { is_from_variable: true, ..flag.clone() };
        let written = Selection { include: vec![flag], exclude: vec![variable] }.as_written();
        assert_eq!((texts(&written.include), texts(&written.exclude)), (vec!["s.a,b"], vec!["s.a", "b.*"]));
    }

    #[test]
    fn a_regular_expression_is_refused_unless_it_is_a_name() {
        for text in [r"shop\..*", r"a.b,shop\.c", "shop..*", ".*", "^shop.orders$"] {
            assert_eq!(text.parse::<PatternList>().unwrap_err(), NO_REGEX, "{text}");
        }
        for text in ["shop.(a|b)", "^shop", "shop[.]a", r"shop.log_\d+", "shop.log.+"] {
            let pattern = pattern(text).unwrap();
            assert!(check_is_no_regex("it", &pattern, &among(&["shop.a"])).is_err(), "{text}");
            assert_eq!(check_is_no_regex("it", &pattern, &|_| Some(true)), Ok(()));
        }
        assert_eq!(check_is_no_regex("it", &pattern("shop.a+b (c).*").unwrap(), &|_| None), Ok(()));
    }
}
