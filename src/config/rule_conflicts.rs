//! Keys of rules that make sense alone, but would not do together what their writer expects.

use crate::code::Code;
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::route::{Rename, Rule};

pub fn check(rules: &[Rule]) -> Result<()> {
    for rule in rules {
        let together =
            Vec::from_iter(rules.iter().filter(|other| covers(rule, other) || covers(other, rule)));
        check_operations(rule, &together)?;
        rule.renames.iter().try_for_each(|rename| check_is_hidden_by_stored_name(rule, rename, &together))?;
    }
    Ok(())
}

fn covers(wide: &Rule, narrow: &Rule) -> bool {
    wide.collections.matches(Namespace::parse(narrow.collections.as_str().as_bytes()))
}

/// Under a filter an update may be published as a `replace`, and it may be a replacement that ends a match.
fn check_operations(rule: &Rule, together: &[&Rule]) -> Result<()> {
    let parts_them = |kept: &Vec<&str>| kept.contains(&"update") && !kept.contains(&"replace");
    if rule.looks_up_for_filter() && together.iter().filter_map(|it| it.operations.as_ref()).any(parts_them) {
        return Err(conflict(
            rule,
            "has a where, which publishes updates as replace, and its operations have update without replace",
            "add \"replace\" to the operations",
        ));
    }
    Ok(())
}

/// Redaction goes by the stored names, so a `drop` of the new name would let the field through.
fn check_is_hidden_by_stored_name(rule: &Rule, rename: &Rename, together: &[&Rule]) -> Result<()> {
    let stored = rename.path.as_str();
    let published =
        rename.path.parent().map_or_else(|| rename.name.clone(), |it| format!("{it}.{}", rename.name));
    let hidden = Vec::from_iter(together.iter().flat_map(|it| it.drop.iter().chain(&it.hash)));
    let hidden_within = |path: &str| {
        let start = format!("{}.", path.to_lowercase());
        let rest = |it: &str| format!("{}.", it.to_lowercase()).strip_prefix(&start).map(str::to_owned);
        Vec::from_iter(hidden.iter().filter_map(|it| rest(it.as_str())))
    };
    let by_stored_name = hidden_within(stored);
    let is_shown = |rest: &String| !by_stored_name.iter().any(|hidden| rest.starts_with(hidden));
    // A stored field of that name is plainly meant if it is renamed too.
    let is_other_field = together.iter().flat_map(|it| &it.renames).any(|it| it.path.as_str() == published);
    if !is_other_field && hidden_within(&published).iter().any(is_shown) {
        return Err(conflict(
            rule,
            &format!("publishes {stored:?} as {published:?}, and a drop or a hash has only the new name"),
            &format!(
                "write {stored:?} there: redaction goes by the stored names. If a stored {published:?} is meant, rename that too"
            ),
        ));
    }
    Ok(())
}

fn conflict(rule: &Rule, problem: &str, fix: &str) -> Failure {
    Failure::usage(Code::RuleInvalid, format!("the rule for {:?} {problem}", rule.collections.as_str()), fix)
}
