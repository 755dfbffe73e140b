//! Compares names as people write them: in any letter case, and with typos.

use std::borrow::Cow;
use std::collections::BTreeSet;

use wildmatch::WildMatchPattern;

use crate::event::{Namespace, Pattern};

const COMBINING_DOT_ABOVE: char = '\u{307}';

/// The kinds of name for which a correction is suggested.
#[derive(Clone, Copy)]
pub enum NameKind {
    /// A setting's name is often abbreviated, so a common prefix counts for much.
    Setting,
    /// Distinct databases and collections often share a prefix, so only the edit distance counts.
    Namespace,
}

/// The one of `names` that was most likely meant, if any is close enough.
pub fn nearest_name<'a>(
    kind: NameKind,
    misspelt: &str,
    names: impl Iterator<Item = &'a str>,
) -> Option<&'a str> {
    let (similarity, minimum): (fn(&str, &str) -> f64, _) = match kind {
        NameKind::Setting => (strsim::jaro_winkler, 0.8),
        NameKind::Namespace => (strsim::normalized_damerau_levenshtein, 0.7),
    };
    let misspelt = misspelt.to_lowercase();
    let score = |name: &str| similarity(&misspelt, &name.to_lowercase());
    names.max_by(|a, b| score(a).total_cmp(&score(b))).filter(|name| score(name) >= minimum)
}

/// Equal for names that differ only in letter case, in any script. Bytes that are not UTF-8 stay as they are.
pub fn fold_case(name: &[u8]) -> Cow<'_, [u8]> {
    if name.iter().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase()) {
        return name.into();
    }
    if name.is_ascii() {
        return name.to_ascii_lowercase().into();
    }
    let mut folded = Vec::with_capacity(name.len());
    for chunk in name.utf8_chunks() {
        folded.extend_from_slice(fold_text(chunk.valid()).as_bytes());
        folded.extend_from_slice(chunk.invalid());
    }
    folded.into()
}

/// Lower case alone would keep `ß` from `SS`, and `ς` from `Σ`. The way through upper case joins them.
fn fold_text(text: &str) -> String {
    let letters = text.chars().flat_map(char::to_lowercase).flat_map(char::to_uppercase);
    let mut folded = String::with_capacity(text.len());
    for letter in letters.flat_map(char::to_lowercase) {
        // Unicode lowers `İ` to `i` and a separate dot, where Turkish has a plain `i`.
        if letter != COMBINING_DOT_ABOVE || !folded.ends_with('i') {
            folded.push(letter);
        }
    }
    folded
}

/// Whether one name could be a slip for the other: in letter case, separators, a plural, or a letter or two.
/// Names with other numbers in them, such as those of two years or two tenants, are meant to differ.
pub fn resembles(one: &str, other: &str) -> bool {
    if !one.matches(char::is_numeric).eq(other.matches(char::is_numeric)) {
        return false;
    }
    let [one, other] = [one, other].map(|name| fold_text(name).replace(['_', '-', ' ', '.'], ""));
    let lengths = [&one, &other].map(|name| name.chars().count());
    let slips = match lengths[0].max(lengths[1]) {
        0..4 => 0,
        4..9 => 1,
        _ => 2,
    };
    is_plural_of(&one, &other)
        || is_plural_of(&other, &one)
        || (lengths[0].abs_diff(lengths[1]) <= slips && strsim::osa_distance(&one, &other) <= slips)
}

fn is_plural_of(plural: &str, singular: &str) -> bool {
    matches!(plural.strip_prefix(singular), Some("s" | "es"))
        || plural.strip_suffix("ies").is_some_and(|stem| singular.strip_suffix('y') == Some(stem))
}

/// Whether `pattern` could have been meant for this collection.
pub fn nearly_matches(pattern: &Pattern, namespace: Namespace<'_>) -> bool {
    let (Some((db_pattern, coll_pattern)), Some(coll)) = (pattern.as_str().split_once('.'), namespace.coll)
    else {
        return false;
    };
    let is_near = |pattern: &str, name: &[u8]| {
        let name = String::from_utf8_lossy(name);
        match pattern.contains('*') {
            true => WildMatchPattern::<'*', '\0'>::new(&fold_text(pattern)).matches(&fold_text(&name)),
            false => resembles(pattern, &name),
        }
    };
    // A collection's name without its database is read as the name of a database.
    let lacks_database = coll_pattern == "*" && is_near(db_pattern, coll);
    lacks_database || (is_near(db_pattern, namespace.db) && is_near(coll_pattern, coll))
}

/// What the text of a pattern means to someone who takes it for a regular expression, for a list with other separators
/// than commas, or for something to put in quotes. Most texts have no such reading.
pub fn other_readings(text: &str) -> Vec<Pattern> {
    let with_stars = |text: &str| text.replace(".*", "*").replace(".+", "*").replace('?', "*");
    let unquoted = text.replace(['"', '\'', '(', ')'], "");
    let mut readings = BTreeSet::new();
    for item in unquoted.split(|sign: char| sign == ';' || sign.is_whitespace()) {
        // The first dot may be the one after the database, or part of the expression.
        readings.extend(item.split_once('.').map(|(db, coll)| format!("{db}.{}", with_stars(coll))));
        readings.insert(with_stars(item));
    }
    readings.iter().filter(|reading| *reading != text).filter_map(|reading| reading.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_odd_text_has_other_readings() {
        let readings = |text| Vec::from_iter(other_readings(text).into_iter().map(String::from)).join(" ");
        for (text, expected) in [
            ("s.log_.*", "s.log_*"),
            ("tenant.*", "tenant*.*"),
            ("s.a s.b;t", "s.a s.b t.*"),
            ("'s.a'", "s.a"),
            ("s.log_*", ""),
            ("s.fs.files", ""),
            ("shop", ""),
        ] {
            assert_eq!(readings(text), expected, "{text}");
        }
    }

    #[test]
    fn every_letter_folds_as_its_other_cases_do() {
        for letter in
            (char::MIN..='\u{1ffff}').filter(|letter| letter.is_lowercase() || letter.is_uppercase())
        {
            let forms =
                [letter.to_string(), letter.to_lowercase().collect(), letter.to_uppercase().collect()];
            assert!(forms.iter().all(|form| fold_case(form.as_bytes()) == fold_case(forms[0].as_bytes())));
        }
        for (one, other) in [("Straße", "STRASSE"), ("ΟΔΟΣ", "οδος"), ("KİMLİK", "kimlik"), ("adı", "ADI")]
        {
            assert_eq!(fold_case(one.as_bytes()), fold_case(other.as_bytes()), "{one}");
        }
        assert_eq!(*fold_case(b"A\xffB"), *b"a\xffb");
        assert_ne!(fold_case("é".as_bytes()), fold_case(b"e"));
    }

    #[test]
    fn a_slip_is_told_from_another_name() {
        let is_near = |pattern: &str, name: &str| {
            nearly_matches(&pattern.parse().unwrap(), Namespace::parse(name.as_bytes()))
        };
        for slip in [
            "shop.customer",
            "Shop.Customers",
            "shop.cusotmers",
            "shops",
            "customers",
            "*.customer",
            "shop.Cust*",
        ] {
            assert!(is_near(slip, "shop.customers"), "{slip}");
        }
        assert!(is_near("crm.company", "crm.companies") && is_near("crm.line_items", "crm.lineItems"));
        for other in ["shop.consumers", "crm.customers", "shop.customers_archive", "shop.log_*", "crm"] {
            assert!(!is_near(other, "shop.customers"), "{other}");
        }
        assert!(!is_near("shop.products", "shop.projects") && !is_near("a.x", "a.y"));
        assert!(!is_near("tenant2", "tenant1.users") && !is_near("shop.orders2", "shop.orders"));
    }
}
