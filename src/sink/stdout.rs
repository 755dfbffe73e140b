use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use tokio::task::block_in_place;

use super::output::{OpenedOutput, Output, SendError, Sink};
use super::records::Records;
use crate::failure::{Failure, Result};
use crate::state::Checkpoint;

/// Stdout keeps no checkpoint, so only the state directory has one. The lock on that directory keeps a second daemon
/// out.
pub struct StdoutOutput;

impl Output for StdoutOutput {
    type Sink = StdoutSink;

    async fn open(
        &mut self,
        _: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<OpenedOutput<StdoutSink>> {
        Ok(OpenedOutput::without_state(StdoutSink::open()?))
    }
}

/// Writes a whole batch at a time, past the line buffer of `std::io::Stdout`.
pub struct StdoutSink {
    out: File,
    is_file: bool,
    unsynced: bool,
}

impl StdoutSink {
    pub fn open() -> Result<Self> {
        let mut out = File::from(io::stdout().as_fd().try_clone_to_owned().map_err(Failure::of_stdout)?);
        let metadata = out.metadata().map_err(Failure::of_stdout)?;
        if metadata.is_file() && ends_mid_line(metadata.len()) {
            out.write_all(b"\n").map_err(Failure::of_stdout)?;
        }
        Ok(Self { out, is_file: metadata.is_file(), unsynced: false })
    }
}

impl Sink for StdoutSink {
    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        self.unsynced |= self.is_file && !records.bytes.is_empty();
        Ok(block_in_place(|| self.out.write_all(&records.bytes)).map_err(Failure::of_stdout)?)
    }

    async fn commit(&mut self, _: &[Checkpoint]) -> Result<()> {
        if std::mem::take(&mut self.unsynced) {
            block_in_place(|| self.out.sync_data()).map_err(Failure::of_stdout)
        } else {
            Ok(())
        }
    }
}

/// A kill can cut the last line of a file. Appending to that line would spoil an event that is whole.
fn ends_mid_line(length: u64) -> bool {
    let mut last = *b"\n";
    // Our own handle is for writing only.
    let read = |at| File::open("/dev/stdout")?.read_exact_at(&mut last, at);
    length.checked_sub(1).map(read).is_some_and(|read| read.is_ok()) && last != *b"\n"
}
