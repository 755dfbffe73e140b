//! `optail completions`.

use std::io::{ErrorKind, Write};

use clap::Command;
use clap_complete::Shell;

use crate::code::Code;
use crate::failure::{Failure, Result};

pub fn print(shell: Shell, mut command: Command) -> Result<()> {
    // Into memory first, because the generator panics at an output that fails.
    let mut script = Vec::new();
    let name = command.get_name().to_owned();
    clap_complete::generate(shell, &mut command, name, &mut script);
    let mut stdout = std::io::stdout();
    match stdout.write_all(&script).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(Failure::fatal(
            Code::StdoutFailed,
            format!("cannot write the completions: {error}"),
            "send them to a disk with room",
        )),
        _ => Ok(()),
    }
}
