//! Keys of rules that make sense alone, but would not do together what their writer expects.

use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::route::{Rename, Rule, fold_case};

pub fn check(rules: &[Rule]) -> Result<()> {
    for rule in rules {
        let together =
            Vec::from_iter(rules.iter().filter(|other| rule.collections.intersects(&other.collections)));
        check_operations(rule, &together)?;
        for rename in &rule.renames {
            together
                .iter()
                .try_for_each(|hiding| check_is_hidden_by_stored_name(rule, rename, hiding, rules))?;
        }
    }
    Ok(())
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
fn check_is_hidden_by_stored_name(rule: &Rule, rename: &Rename, hiding: &Rule, all: &[Rule]) -> Result<()> {
    let stored = rename.path.as_str();
    let published =
        rename.path.parent().map_or_else(|| rename.name.clone(), |it| format!("{it}.{}", rename.name));
    // A third rule helps only if it holds for every collection that these two have in common.
    let helping =
        || all.iter().filter(|it| [rule, hiding].iter().any(|one| it.collections.includes(&one.collections)));
    let by_stored_name = Vec::from_iter(helping().flat_map(|it| hidden_within(it, stored)));
    let is_shown = |rest: &Vec<u8>| !by_stored_name.iter().any(|hidden| rest.starts_with(hidden));
    // A stored field of that name is plainly meant if it is renamed too.
    let is_other_field = helping().flat_map(|it| &it.renames).any(|it| it.path.as_str() == published);
    if !is_other_field && hidden_within(hiding, &published).iter().any(is_shown) {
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

/// What follows `path` in each of the rule's drops and hashes that begin with it. Each step ends with a dot.
fn hidden_within(rule: &Rule, path: &str) -> Vec<Vec<u8>> {
    let folded = |path: &str| [&fold_case(path.as_bytes()), &b"."[..]].concat();
    let hidden = rule.drop.iter().chain(&rule.hash);
    hidden.filter_map(|it| folded(it.as_str()).strip_prefix(&folded(path)[..]).map(<[u8]>::to_vec)).collect()
}

fn conflict(rule: &Rule, problem: &str, fix: &str) -> Failure {
    Failure::usage(Code::RuleInvalid, format!("the rule for {:?} {problem}", rule.collections.as_str()), fix)
}
