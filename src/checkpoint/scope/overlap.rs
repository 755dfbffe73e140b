//! Compares filters by their patterns alone, so that the answer also holds for collections that have been dropped.
//!
//! The text of a pattern serves as the most general name that the pattern matches: a `*` in a name can only be matched
//! by a `*` in another pattern, which would match any other text there as well.

use std::collections::BTreeSet;

use crate::event::{Filter, Namespace, Pattern};

/// Patterns for the collections that both filters watch, and none of `others` does. None if there can be no such one.
pub fn watched_by_both(one: &Filter, another: &Filter, others: &[&Filter]) -> Vec<Pattern> {
    let mut names = intersections(&included(one), &included(another));
    // A collection can slip through one of the others by its includes, or through any number of their excludes.
    for other in others {
        let excluded = other.exclude.iter().map(|pattern| pattern.as_str().to_owned()).collect();
        names.extend(intersections(&names, &excluded));
    }
    names.retain(|name| {
        let watches = |filter: &&Filter| filter.watches(Namespace::parse(name.as_bytes()));
        [one, another].iter().all(watches) && !others.iter().any(watches)
    });
    names.iter().filter_map(|name| name.parse().ok()).collect()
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
