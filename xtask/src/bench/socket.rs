//! The least that a client can do to read a cursor: one socket, and one buffer for every reply.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::ControlFlow;

use anyhow::{Context, Result, ensure};
use bson::{Document, RawArray, RawDocument, doc};

const OP_MSG: u32 = 2013;
/// The length, two ids, the opcode, the flags, and the kind of the one section.
const HEADER_BYTES: usize = 21;
const LARGEST_REPLY_BYTES: usize = 17 << 20;

/// Runs a `find` or an `aggregate`, and hands each batch to `visit` until the cursor ends or `visit` breaks.
pub fn read_cursor(
    address: &str,
    database: &str,
    mut command: Document,
    batch_size: u32,
    mut visit: impl FnMut(&RawArray) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let (mut socket, mut buffer) = (TcpStream::connect(address)?, vec![0; LARGEST_REPLY_BYTES]);
    socket.set_nodelay(true)?;
    loop {
        command.insert("$db", database);
        let reply = exchange(&mut socket, &command, &mut buffer)?;
        let cursor = reply.get_document("cursor").with_context(|| format!("{:?}", reply.get("errmsg")))?;
        let batch = cursor.get_array("nextBatch").or_else(|_| cursor.get_array("firstBatch"))?;
        let id = cursor.get_i64("id")?;
        if visit(batch)?.is_break() || id == 0 {
            return Ok(());
        }
        let (_, collection) =
            cursor.get_str("ns")?.split_once('.').context("the cursor has no collection")?;
        command = doc! { "getMore": id, "collection": collection, "batchSize": batch_size };
    }
}

fn exchange<'b>(socket: &mut TcpStream, command: &Document, buffer: &'b mut [u8]) -> Result<&'b RawDocument> {
    let body = command.to_vec()?;
    let header = [u32::try_from(HEADER_BYTES + body.len())?, 0, 0, OP_MSG, 0].map(u32::to_le_bytes);
    socket.write_all(&[header.as_flattened(), &[0], &body].concat())?;

    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let length = usize::try_from(u32::from_le_bytes(length))?;
    ensure!((HEADER_BYTES..=buffer.len()).contains(&length), "a reply has {length} bytes");
    socket.read_exact(&mut buffer[4..length])?;
    Ok(RawDocument::from_bytes(&buffer[HEADER_BYTES..length])?)
}
