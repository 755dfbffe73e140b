//! Credentials, roles and ACLs, on the servers that demand them.

use anyhow::Result;
use bson::doc;

use super::check;
use crate::fixtures::*;
use crate::kafka_security::{self, grant_documented_acls, sasl_stream};
use crate::mongodb_security::{ESCAPED_PASSWORD, PASSWORD, SECURE_REPLICA_SET, uri};

fn stream_as(user: &str) -> Result<Stream> {
    Ok(Stream::through(&SECURE_REPLICA_SET, &uri(&format!("{user}:{ESCAPED_PASSWORD}@"), ""))?
        .with(&["--log-level", "trace"]))
}

#[test]
fn an_account_that_cannot_stream_fails_and_one_that_sees_little_gets_warnings() -> Result<()> {
    check(&stream_as("optail")?.optail, &["--uri", &uri("optail:sesame@", "")], 1)?
        .fails("mongodb-auth-failed", &["password"])?;
    check(&stream_as("app")?.optail, &["--source", "oplog"], 1)?
        .fails("mongodb-unauthorized", &["local.oplog.rs", "`read`", "`local`"])?;
    check(&stream_as("managed")?.optail, &[], 0)?
        .warns("mongodb-unauthorized", &["hidden", "replSetGetConfig"])?;
    check(&stream_as("optail")?.optail, &["--follow", "secondary"], 0)?
        .confirms(&[&SECURE_REPLICA_SET.members[1].address(), "secondary"])?
        .confirms(&[&SECURE_REPLICA_SET.members[2].address(), "secondary"])?
        .warns("mongodb-unauthorized", &["listCollections"])?;
    Ok(())
}

#[test]
fn each_privilege_that_the_settings_need_is_named_until_it_is_granted() -> Result<()> {
    let stream = stream_as("checked")?;
    SECURE_REPLICA_SET.admin(doc! { "createRole": "checked", "privileges": [], "roles": ["optail"] })?;
    SECURE_REPLICA_SET.admin(doc! { "createUser": "checked", "pwd": PASSWORD, "roles": ["checked"] })?;
    keep_pre_images(&SECURE_REPLICA_SET, &stream.name, "items")?;
    SECURE_REPLICA_SET.mark_on_all()?;
    let grant = |database: &str, collection: &str, action: &str| {
        let privilege =
            doc! { "resource": { "db": database, "collection": collection }, "actions": [action] };
        SECURE_REPLICA_SET.admin(doc! { "grantPrivilegesToRole": "checked", "privileges": [privilege] })?;
        SECURE_REPLICA_SET.mark_on_all()
    };

    let optail = stream.optail.clone().with(&["--from", "snapshot", "--before", "--full-document", "lookup"]);
    check(&optail, &[], 1)?
        .fails("mongodb-unauthorized", &["`listCollections`"])?
        .fails("mongodb-unauthorized", &["config.system.preimages", "`find`"])?
        .fails("mongodb-unauthorized", &[&format!("\"{}.*\"", stream.name), "`find`"])?;
    grant(&stream.name, "", "listCollections")?;
    grant("config", "system.preimages", "find")?;
    assert_eq!(
        check(&optail, &[], 1)?
            .fails("mongodb-unauthorized", &[&stream.namespace(), "`find`"])?
            .count("failure"),
        1
    );
    grant(&stream.name, "", "find")?;
    assert_eq!(check(&optail, &[], 0)?.count("warning"), 0);
    optail.catch_up(&[])?.reports("snapshot-complete", &[])?;
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn the_documented_acls_are_needed_and_enough() -> Result<()> {
    let stream = sasl_stream("PLAIN", "limited")?.with(&["--delivery", "exactly-once"]);
    check(&stream.optail, &["--kafka-password", "sesame"], 1)?.fails("kafka-auth-failed", &["password"])?;
    let password = ["--kafka-password", kafka_security::PASSWORD];
    check(&stream.optail, &password, 1)?
        .fails("kafka-unauthorized", &[&stream.topic(), "ACL"])?
        .fails("kafka-unauthorized", &["transactional id", "prefix"])?;
    grant_documented_acls(&stream)?;
    check(&stream.optail, &password, 0)?.confirms(&["transactions", "--delivery exactly-once"])?;
    Ok(())
}
