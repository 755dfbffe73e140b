//! Which namespaces are watched.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use wildmatch::WildMatchPattern;

use super::Namespace;

/// `*` is the only wildcard: a name may hold `?`, and never a NUL.
type Glob = WildMatchPattern<'*', '\0'>;

/// `db` or `db.coll`, where `*` stands for any run of characters within either part.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    text: String,
    db: Glob,
    /// `None` for every collection.
    coll: Option<Glob>,
}

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (db, coll) = text.split_once('.').unwrap_or((text, "*"));
        if db.is_empty() || coll.is_empty() {
            return Err("write `db` or `db.collection`, with `*` for any run of characters".into());
        }
        let every_collection = coll.bytes().all(|byte| byte == b'*');
        Ok(Self {
            text: format!("{db}.{coll}"),
            db: Glob::new(db),
            coll: (!every_collection).then(|| Glob::new(coll)),
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.text
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Pattern {}

impl Pattern {
    /// The one database that it can match, if there is no wildcard in that part.
    pub fn database(&self) -> Option<&str> {
        self.text.split('.').next().filter(|db| !db.contains('*'))
    }

    /// Always in the form `db.coll`.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Whether the pattern matches only namespaces that are never published.
    pub fn is_internal(&self) -> bool {
        is_internal(Namespace::parse(self.text.as_bytes()))
    }

    /// A database is matched only by a pattern for all its collections.
    pub fn matches(&self, namespace: Namespace<'_>) -> bool {
        self.covers(
            &String::from_utf8_lossy(namespace.db),
            namespace.coll.map(String::from_utf8_lossy).as_deref(),
        )
    }

    /// Whether some collection could match both.
    pub fn intersects(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| it.text.split_once('.').unwrap_or_default());
        globs_intersect(own.0, other.0) && globs_intersect(own.1, other.1)
    }

    /// Whether it matches every collection that `other` does.
    pub fn includes(&self, other: &Self) -> bool {
        self.matches(Namespace::parse(other.text.as_bytes()))
    }

    /// A database is matched in part by a pattern for some of its collections.
    fn overlaps(&self, db: &str, coll: Option<&str>) -> bool {
        self.db.matches(db) && self.coll.as_ref().zip(coll).is_none_or(|(glob, coll)| glob.matches(coll))
    }

    fn covers(&self, db: &str, coll: Option<&str>) -> bool {
        self.overlaps(db, coll) && (coll.is_some() || self.coll.is_none())
    }
}

/// Where both have a `*`, each can take in all that the other has between its first and its last.
fn globs_intersect(one: &str, other: &str) -> bool {
    let ends = |glob| Some((str::split_once(glob, '*')?.0, str::rsplit_once(glob, '*')?.1));
    match ends(one).zip(ends(other)) {
        Some(((start, end), (other_start, other_end))) => {
            (start.starts_with(other_start) || other_start.starts_with(start))
                && (end.ends_with(other_end) || other_end.ends_with(end))
        }
        None => Glob::new(one).matches(other) || Glob::new(other).matches(one),
    }
}

/// The namespaces that a stream watches: user data that is included and not excluded.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filter {
    /// Empty for all user data.
    pub include: Vec<Pattern>,
    pub exclude: Vec<Pattern>,
    /// The entries are those of a server before 4.4, which only a replay reads.
    #[serde(skip)]
    pub is_before_4_4: bool,
}

impl Filter {
    /// Whether the name is that of a whole list, such as `a,b`, which is also included item by item. That is so where no
    /// listing could tell which is meant, and the account then need have no privilege under that name.
    pub fn has_as_list(&self, name: &str) -> bool {
        let first_item = name.split_once(',').and_then(|(first, _)| first.trim().parse().ok());
        first_item.is_some_and(|first| self.include.contains(&first))
    }

    pub fn without_excludes(&self) -> Self {
        Self { exclude: Vec::new(), ..self.clone() }
    }

    /// Whether it is a collection that the server makes for the length of one command.
    #[inline]
    pub fn is_temporary(&self, namespace: Namespace<'_>) -> bool {
        namespace.is_temporary() || (self.is_before_4_4 && namespace.is_temporary_before_4_4())
    }

    /// A database is watched if any collection in it could be.
    #[inline]
    pub fn watches(&self, namespace: Namespace<'_>) -> bool {
        if is_internal(namespace) || (self.is_before_4_4 && namespace.is_temporary_before_4_4()) {
            return false;
        }
        if self.include.is_empty() && self.exclude.is_empty() {
            return true;
        }
        let db = String::from_utf8_lossy(namespace.db);
        let coll = namespace.coll.map(String::from_utf8_lossy);
        let coll = coll.as_deref();
        (self.include.is_empty() || self.include.iter().any(|pattern| pattern.overlaps(&db, coll)))
            && !self.exclude.iter().any(|pattern| pattern.covers(&db, coll))
    }
}

#[inline]
fn is_internal(namespace: Namespace<'_>) -> bool {
    matches!(namespace.db, b"" | b"admin" | b"config" | b"local")
        || namespace.coll.is_some_and(|coll| coll.starts_with(b"system.") || coll.starts_with(b"$"))
        || namespace.is_temporary()
}

#[cfg(test)]
mod tests {
    use super::Pattern;
    use crate::event::Namespace;
    use crate::testing::filter;

    fn watched<'a>(include: &[&str], exclude: &[&str], names: &[&'a str]) -> Vec<&'a str> {
        let filter = filter(include, exclude);
        names.iter().copied().filter(|name| filter.watches(Namespace::parse(name.as_bytes()))).collect()
    }

    #[test]
    fn internal_namespaces_are_never_watched() {
        let names = ["admin.x", "config.x", "local.x", "a.system.js", "a.$cmd", "", "a.systems", "admins.x"];
        assert_eq!(watched(&["*"], &[], &names), ["a.systems", "admins.x"]);
    }

    #[test]
    fn a_star_stays_within_its_part_and_a_question_mark_is_text() {
        let names = ["shop.orders", "shop.old.orders", "shopping.orders", "shop.order?", "Shop.orders"];
        assert_eq!(watched(&["*.orders"], &["S*"], &names), ["shop.orders", "shopping.orders"]);
        assert_eq!(watched(&["shop.order?"], &[], &names), ["shop.order?"]);
        assert_eq!(watched(&["shop"], &["shop.old.*"], &names), ["shop.orders", "shop.order?"]);
    }

    #[test]
    fn two_patterns_intersect_if_some_name_matches_both() {
        let intersect =
            |[one, other]: [&str; 2]| one.parse::<Pattern>().unwrap().intersects(&other.parse().unwrap());
        assert!(
            [["a.*", "*.b"], ["a", "a.b"], ["a.x*", "a.*y"], ["a.x*m*z", "*.xy*"], ["a.b", "a.b"]]
                .into_iter()
                .all(intersect)
        );
        assert!(
            ![["a.*", "b.*"], ["a.x*", "a.y*"], ["a.*x", "*.*y"], ["a.b", "a.c*"]].into_iter().any(intersect)
        );
    }

    #[test]
    fn a_database_is_watched_unless_nothing_in_it_can_be() {
        assert_eq!(watched(&["a.x", "b", "c"], &["b.x", "c.*"], &["a", "b", "c", "d"]), ["a", "b"]);
    }
}
