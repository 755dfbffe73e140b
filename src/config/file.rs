use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: usize = 1 << 20;

/// Reads a file of settings or a secret. The path may be a mistake, and lead to a huge file or an endless device.
pub fn read_small(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MAX_BYTES {
        return Err(io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20)));
    }
    String::from_utf8(bytes).map_err(|_| io::Error::other("it is not UTF-8"))
}
