//! Forms of oplog entries: each is known, or stops the stream.
