use std::path::Path;

use crate::code::Code;
use crate::failure::{Failure, Result};

/// The secret given as `--<flag>` or in the file `--<flag>-file`. What an editor adds to a file is not part of it.
pub fn read(flag: &str, given: Option<&str>, file: Option<&Path>) -> Result<Option<String>> {
    let Some(path) = file else { return Ok(given.map(str::to_owned)) };
    if given.is_some() {
        return Err(Failure::usage(
            Code::SettingDuplicated,
            format!("both --{flag} and --{flag}-file are set"),
            "keep one of them",
        ));
    }
    let invalid = |problem: String| {
        let fix = "give a readable UTF-8 file that holds the secret and nothing else";
        Failure::usage(
            Code::SecretFileUnreadable,
            format!("--{flag}-file {}: {problem}", path.display()),
            fix,
        )
    };
    let text = super::file::read_small(path).map_err(|error| invalid(error.to_string()))?;
    match text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']) {
        "" => Err(invalid("it is empty".to_owned())),
        secret => Ok(Some(secret.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn line_ends_and_a_byte_order_mark_are_dropped_but_spaces_are_kept() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "\u{feff} p%s \r\n\r\n").unwrap();
        assert_eq!(super::read("password", None, Some(file.path())), Ok(Some(" p%s ".to_owned())));
    }
}
