//! Lists and regular expressions in patterns, and what a pattern leaves out.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::Optail;
use xtask::servers::ReplicaSetPlan;

use crate::check::check;
use crate::fixtures::*;
use crate::mongodb_security::{ESCAPED_PASSWORD, SECURE_REPLICA_SET, uri};

/// A stream whose database has one document in each of these collections.
fn stream_of(collections: &[&str]) -> Result<Stream> {
    let stream = Stream::new()?;
    for name in collections {
        REPLICA_SET.collection(&stream.name, name).insert_one(doc! { "_id": 1 }).wait()?;
    }
    Ok(stream)
}

/// The collections of all that a first run publishes, in order of name.
fn published(optail: &Optail, flags: &[&str]) -> Result<Vec<String>> {
    let events = optail.on_another_host()?.catch_up(flags)?.events()?;
    let mut names =
        Vec::from_iter(events.iter().filter_map(|it| it["ns"]["coll"].as_str()).map(str::to_owned));
    names.sort();
    Ok(names)
}

#[test]
fn commas_make_a_list_in_a_flag_a_variable_and_the_file() -> Result<()> {
    let stream = stream_of(&["orders", "products", "secrets"])?;
    let (optail, list) = (&stream.optail, format!("{0}.orders, {0}.products", stream.name));
    assert_eq!(published(optail, &["--include", &list])?, ["orders", "products"]);
    assert_eq!(published(optail, &["--include", &list, "--from", "snapshot"])?, ["orders", "products"]);
    assert_eq!(published(optail, &["--exclude", &list])?, ["secrets"]);
    assert_eq!(published(&optail.clone().with_variable("OPTAIL_EXCLUDE", &list), &[])?, ["secrets"]);
    assert_eq!(check(optail, &["--include", &list], 0)?.confirms(&["2 collections"])?.count("warning"), 0);

    let stream = stream.with_settings("exclude = 'DB.orders,DB.products'")?;
    assert_eq!(published(&stream.optail, &[])?, ["secrets"]);
    Ok(())
}

#[test]
fn a_collection_with_that_very_name_is_no_list() -> Result<()> {
    let stream = stream_of(&["a", "a,b", "x|y"])?;
    let (optail, name) = (&stream.optail, format!("{}.a,b", stream.name));
    assert_eq!(published(optail, &["--include", &name])?, ["a,b"]);
    assert_eq!(published(optail, &["--exclude", &name])?, ["a", "x|y"]);
    assert_eq!(published(&optail.clone().with_variable("OPTAIL_EXCLUDE", &name), &[])?, ["a", "x|y"]);
    assert_eq!(published(optail, &["--include", &format!("{}.x|y", stream.name)])?, ["x|y"]);
    Ok(())
}

#[test]
fn snapshot_and_verify_take_a_list_or_a_name_with_a_comma() -> Result<()> {
    let stream = stream_of(&["a", "b", "a,b"])?.to(&BROKER);
    let _daemon = stream.optail.start(&[])?;
    let list = format!("{0}.a,{0}.b", stream.name);
    stream.optail.verify(&[&list])?.exits_with(0)?.reports("verify-passed", &["matching: 2"])?;
    stream.optail.snapshot(&[&list])?.exits_with(0)?.reports("snapshot-requested", &["collections: 2"])?;
    stream
        .optail
        .snapshot(&[&format!("{}.a,b", stream.name)])?
        .exits_with(0)?
        .reports("snapshot-requested", &["collections: 1"])?;
    Ok(())
}

#[test]
fn a_regular_expression_is_refused_wherever_a_pattern_stands() -> Result<()> {
    let stream = stream_of(&["orders", "products"])?;
    for expression in [r"DB\..*", "DB..*", "^DB.orders$", "DB.(orders|products)", "DB[.]orders"] {
        for flag in ["--include", "--exclude"] {
            let flags = [flag, &expression.replace("DB", &stream.name), "--until", "now"];
            let run = stream.optail.spawn(&flags)?.fails_with(
                2,
                "arguments-invalid|pattern-is-regex",
                &["regular expression"],
            )?;
            assert_eq!(run.output()?, "");
        }
    }
    stream.optail.snapshot(&[r"shop\..*"])?.fails_with(2, "arguments-invalid", &["regular expression"])?;
    stream.optail.replay(&["--exclude", "shop.(a|b)"])?.fails_with(
        2,
        "pattern-is-regex",
        &["regular expression"],
    )?;
    let stream = stream.with_settings("[[rule]]\ncollection = 'DB.(orders|products)'\ndrop = 'a'")?;
    check(&stream.optail, &[], 2)?.fails("pattern-is-regex", &["rule"])?;
    Ok(())
}

#[test]
fn a_pattern_that_matches_only_as_a_regular_expression_or_as_a_list_is_refused() -> Result<()> {
    let stream = stream_of(&["orders", "products", "log_1", "fs.files", "fsck"])?;
    let refuses = |optail: &Optail, flags: &[&str]| {
        let run = optail.spawn(&[flags, &["--until", "now"]].concat())?.exits_with(2)?;
        assert_eq!(run.reports("pattern-is-regex|pattern-misspelt", &["regular expression"])?.output()?, "");
        anyhow::Ok(())
    };
    for text in ["DB.log_.*", "DB.ord.*", "DB.orders DB.products", "DB.orders;DB.products", "tes.*"] {
        let text = text.replace("DB", &stream.name);
        refuses(&stream.optail, &["--exclude", &text])?;
        refuses(&stream.optail, &["--include", &text])?;
    }
    for setting in ["drop = 'a'", "operations = 'insert'"] {
        let rule = format!("[[rule]]\ncollection = 'DB.ord.*'\n{setting}");
        refuses(&stream_of(&["orders"])?.with_settings(&rule)?.optail, &[])?;
    }

    let meant = "DB.fs.*,DB.orders,DB.orders.*".replace("DB", &stream.name);
    assert_eq!(published(&stream.optail, &["--include", &meant])?, ["fs.files", "orders"]);
    assert_eq!(
        published(&stream.optail, &["--exclude", &format!("{meant},tes")])?,
        ["fsck", "log_1", "products"]
    );
    Ok(())
}

#[test]
fn an_exclusion_that_misses_a_collection_by_a_typo_is_refused() -> Result<()> {
    let stream = stream_of(&["secrets", "log_2025", "config"])?;
    let (optail, secrets) = (&stream.optail, format!("{}.secrets", stream.name));
    for typo in ["DB.secret", "DB.Secrets", "secrets"].map(|it| it.replace("DB", &stream.name)) {
        let run = optail.spawn(&["--exclude", &typo, "--until", "now"])?.exits_with(2)?;
        assert_eq!(run.reports("pattern-misspelt", &[&format!("{secrets:?}")])?.output()?, "");
    }
    let no_typos = format!("{secrets},{0}.log_2026,{0}.absent,config", stream.name);
    assert_eq!(published(optail, &["--exclude", &no_typos])?, ["config", "log_2025"]);
    assert_eq!(published(optail, &["--exclude", &format!(" {secrets} ")])?, ["config", "log_2025"]);
    Ok(())
}

#[test]
fn an_account_that_may_not_list_gets_both_readings_of_a_list() -> Result<()> {
    let stream = Stream::through(&SECURE_REPLICA_SET, &uri(&format!("optail:{ESCAPED_PASSWORD}@"), ""))?;
    for name in ["a", "b", "c", "c,d"] {
        SECURE_REPLICA_SET.collection(&stream.name, name).insert_one(doc! {}).wait()?;
    }
    let [list, name] = ["DB.a,DB.b", "DB.c,d"].map(|it| it.replace("DB", &stream.name));
    assert_eq!(published(&stream.optail, &["--include", &list])?, ["a", "b"]);
    assert_eq!(published(&stream.optail, &["--exclude", &name])?, ["a", "b"]);
    Ok(())
}

#[test]
fn check_and_run_name_the_time_series_that_are_left_out() -> Result<()> {
    let options = vec!["--setParameter=featureFlagCreateViewlessTimeseriesCollections=true".to_owned()];
    let viewless = ReplicaSetPlan { version: "8.3.7", options, ..ReplicaSetPlan::of(1) }.start()?;
    // The second stream has no --include.
    for (replica_set, is_filtered) in [(&*REPLICA_SET, true), (&viewless, false)] {
        let stream = Stream::on(replica_set)?;
        stream.insert(0..1)?;
        replica_set
            .command(&stream.name, doc! { "create": "readings", "timeseries": { "timeField": "at" } })?;
        let readings = format!("{}.readings", stream.name);
        let optail =
            if is_filtered { stream.optail } else { stream.optail.with_variable("OPTAIL_INCLUDE", "") };

        check(&optail, &[], 0)?.warns("time-series-skipped", &[&readings])?;
        assert_eq!(check(&optail, &["--exclude", &readings], 0)?.count("warning"), 0);
        optail.spawn(&[])?.wait_for("time-series-skipped", &[&format!("{readings:?}")])?;
    }
    Ok(())
}
