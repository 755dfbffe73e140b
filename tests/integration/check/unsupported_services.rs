//! Services that speak MongoDB's protocol but have no oplog, as mocks on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use anyhow::Result;
use bson::{Document, doc};
use xtask::servers::Port;

use super::check;
use crate::fixtures::*;

#[test]
fn a_service_without_an_oplog_is_named_by_check_and_by_run() -> Result<()> {
    let refusal = |code: i32| doc! { "ok": 0, "code": code, "errmsg": "Feature not supported" };
    let nothing = doc! { "ok": 1, "cursor": { "id": 0_i64, "ns": "local.oplog.rs", "firstBatch": [] } };
    for (identity, find, sign) in [
        (doc! { "setName": "rs0" }, refusal(115), "\"Feature not supported\" (115)"),
        (doc! { "setName": "globaldb" }, nothing, "local.oplog.rs"),
        (doc! { "msg": "isdbgrid" }, doc! {}, "(303)"),
    ] {
        let port = Port::reserve()?;
        let mut hello = doc! {
            "ok": 1, "ismaster": true, "isWritablePrimary": true, "hosts": [port.address()], "primary": port.address(),
            "minWireVersion": 0, "maxWireVersion": 21, "maxBsonObjectSize": 16 << 20, "maxMessageSizeBytes": 48_000_000,
        };
        let is_member = identity.contains_key("setName");
        hello.extend(identity);
        let answer = move |command: &str| match command.to_lowercase().as_str() {
            "hello" | "ismaster" => hello.clone(),
            "buildinfo" => doc! { "ok": 1, "version": "99.0.0" },
            "find" => find.clone(),
            _ => refusal(303),
        };
        serve(TcpListener::bind(port.address())?, answer);

        let optail = optail()?.with(&["--uri", &format!("mongodb://{}", port.address())]);
        let facts = [sign, "Amazon DocumentDB", "Azure Cosmos DB", "change streams"];
        let findings = check(&optail, &[], 1)?.fails("mongodb-unsupported", &facts)?;
        if is_member {
            findings.warns("mongodb-version-untested", &["99.0.0", "newer"])?;
        }
        optail.spawn(&[])?.fails_with(1, "mongodb-unsupported", &facts)?;
        optail.spawn(&["--source", "change-stream"])?.fails_with(1, "mongodb-unsupported", &facts[1..])?;
    }
    Ok(())
}

/// Speaks just enough of MongoDB's protocol to answer each command by its name, until the tests end.
fn serve(listener: TcpListener, answer: impl Fn(&str) -> Document + Clone + Send + 'static) {
    const OP_MSG: i32 = 2013;
    /// The header, the flags, and the kind of the first section.
    const PREAMBLE: usize = 21;
    let converse = move |mut client: TcpStream| -> Result<()> {
        loop {
            let mut preamble = [0; PREAMBLE];
            client.read_exact(&mut preamble)?;
            let [length, request] =
                [0, 4].map(|at| i32::from_le_bytes(std::array::from_fn(|byte| preamble[at + byte])));
            let mut body = vec![0; usize::try_from(length)? - PREAMBLE];
            client.read_exact(&mut body)?;
            let reply = answer(Document::from_reader(&body[..])?.keys().next().map_or("", String::as_str))
                .to_vec()?;
            let header =
                [i32::try_from(PREAMBLE + reply.len())?, 0, request, OP_MSG, 0].map(i32::to_le_bytes);
            client.write_all(&[header.as_flattened(), &[0], &reply].concat())?;
        }
    };
    std::thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let converse = converse.clone();
            std::thread::spawn(move || converse(client));
        }
    });
}
