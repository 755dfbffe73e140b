//! Compares filters by their patterns alone, so that the answer also holds for collections that have been dropped.
//!
//! The text of a pattern serves as the most general name that the pattern matches: a `*` in a name can only be matched
//! by a `*` in another pattern, which would match any other text there as well.

use std::collections::BTreeSet;

use crate::event::{Filter, Namespace, Pattern};

/// Patterns for the collections that both filters watch and that pass `test`. None if there can be no such collection.
///
/// To pass, a name may have to match one pattern from each of the lists in `boundaries`, and to avoid any others.
pub fn watched_by_both<'a>(
    one: &Filter,
    another: &Filter,
    boundaries: impl Iterator<Item = Vec<&'a Pattern>>,
    test: impl Fn(Namespace<'_>) -> bool,
) -> Vec<Pattern> {
    let are_watched = |mut names: BTreeSet<String>| {
        names.retain(|name| [one, another].iter().all(|it| it.watches(Namespace::parse(name.as_bytes()))));
        names
    };
    let mut names = are_watched(intersections(&included(one), &included(another)));
    let texts =
        |patterns: Vec<&Pattern>| BTreeSet::from_iter(patterns.iter().map(|it| it.as_str().to_owned()));
    for patterns in BTreeSet::from_iter(boundaries.map(texts)) {
        names.extend(are_watched(intersections(&names, &patterns)));
    }
    let passing = names.iter().filter(|name| test(Namespace::parse(name.as_bytes())));
    passing.filter_map(|name| name.parse().ok()).collect()
}

fn included(filter: &Filter) -> BTreeSet<String> {
    let texts = filter.include.iter().map(Pattern::as_str).chain(filter.include.is_empty().then_some("*.*"));
    texts.map(str::to_owned).collect()
}

fn intersections(these: &BTreeSet<String>, those: &BTreeSet<String>) -> BTreeSet<String> {
    let intersection = |(this, that): (&String, &String)| {
        let ((this_db, this_coll), (that_db, that_coll)) = (this.split_once('.')?, that.split_once('.')?);
        Some(format!("{}.{}", common_name(this_db, that_db)?, common_name(this_coll, that_coll)?))
    };
    these
        .iter()
        .flat_map(|this| those.iter().map(move |that| (this, that)))
        .filter_map(intersection)
        .collect()
}

/// A name that both globs match, if there is any. If one has no `*`, it is the only candidate, and the caller tests it.
fn common_name(this: &str, that: &str) -> Option<String> {
    match (split_at_stars(this), split_at_stars(that)) {
        _ if this == that => Some(this.to_owned()),
        (None, None) => None,
        (None, Some(_)) => Some(this.to_owned()),
        (Some(_), None) => Some(that.to_owned()),
        (Some(this), Some(that)) => {
            let [short_start, start] = by_length([this[0], that[0]]);
            let [short_end, end] = by_length([this[2], that[2]]);
            let middle = format!("{}{}", this[1], &that[1][1..]);
            (start.starts_with(short_start) && end.ends_with(short_end))
                .then(|| format!("{start}{middle}{end}"))
        }
    }
}

/// The text before the first `*`, from that to the last, and after the last.
fn split_at_stars(glob: &str) -> Option<[&str; 3]> {
    let (first, last) = (glob.find('*')?, glob.rfind('*')?);
    Some([&glob[..first], &glob[first..=last], &glob[last + 1..]])
}

fn by_length(mut texts: [&str; 2]) -> [&str; 2] {
    texts.sort_by_key(|text| text.len());
    texts
}
