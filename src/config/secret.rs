use std::path::Path;
use std::sync::Arc;

use crate::auth::ReadSecret;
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
    read_file(&format!("--{flag}-file"), path).map(Some)
}

/// Like [`read`], for a secret whose file is read again at every use.
pub fn rotating(flag: &str, given: Option<&str>, file: Option<&Path>) -> Result<Option<ReadSecret>> {
    match (given, file) {
        (None, Some(path)) => rotating_file(&format!("--{flag}-file"), path).map(Some),
        _ => Ok(read(flag, given, file)?.map(constant)),
    }
}

/// The file must be readable now. Later, a failure to read it is transient, because it may be half replaced.
pub fn rotating_file(origin: &str, path: &Path) -> Result<ReadSecret> {
    let first = read_file(origin, path)?;
    // A pipe can be read only once.
    if !path.is_file() {
        return Ok(constant(first));
    }
    let (origin, path) = (origin.to_owned(), path.to_owned());
    Ok(Arc::new(move || {
        read_file(&origin, &path).map_err(|it| Failure::transient(it.code, it.cause, it.fix))
    }))
}

fn constant(secret: String) -> ReadSecret {
    Arc::new(move || Ok(secret.clone()))
}

fn read_file(origin: &str, path: &Path) -> Result<String> {
    let invalid = |problem: String| {
        let fix = "give a readable UTF-8 file that holds the secret and nothing else";
        Failure::usage(Code::SecretFileUnreadable, format!("{origin} {}: {problem}", path.display()), fix)
    };
    let text = super::file::read_small(path).map_err(|error| invalid(error.to_string()))?;
    match text.trim_start_matches('\u{feff}').trim_matches(['\r', '\n']) {
        "" => Err(invalid("it is empty".to_owned())),
        secret => Ok(secret.to_owned()),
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
