//! Sorts more than fits in memory, in temporary files that have no name and so cannot be left behind.

use std::borrow::Cow;
use std::convert::Infallible;
use std::fmt::Display;
use std::fs::File;

use grenad::{CompressionType, MergeFunction, MergerIter, SortAlgorithm, Sorter};

use crate::code::Code;
use crate::failure::{Failure, Result};

/// When there are this many files, they are merged into one. The number is well within the usual limit on open files.
const MAX_FILES: usize = 256;
/// With fewer levels, the whole index of each file is held in memory.
const INDEX_LEVELS: u8 = 2;

/// Of two entries with one sort key, only the first is kept.
pub struct DiskSorter(Sorter<KeepFirst>);

pub struct SortedEntries(MergerIter<File, KeepFirst>);

impl DiskSorter {
    pub fn new(memory_bytes: usize) -> Result<Self> {
        // An unusable temporary directory is better found now than when the memory is full.
        tempfile::tempfile().map_err(unusable)?;
        let mut builder = Sorter::builder(KeepFirst);
        builder
            .dump_threshold(memory_bytes)
            .allow_realloc(false)
            .max_nb_chunks(MAX_FILES)
            .index_levels(INDEX_LEVELS)
            .sort_algorithm(SortAlgorithm::Unstable)
            .chunk_compression_type(CompressionType::Snappy);
        Ok(Self(builder.build()))
    }

    pub fn insert(&mut self, sort_key: &[u8], value: &[u8]) -> Result<()> {
        self.0.insert(sort_key, value).map_err(unusable)
    }

    pub fn sorted(self) -> Result<SortedEntries> {
        self.0.into_stream_merger_iter().map(SortedEntries).map_err(unusable)
    }
}

impl SortedEntries {
    /// `decode` gets the next sort key and its value.
    pub fn next<'a, T>(
        &'a mut self,
        decode: impl FnOnce(&'a [u8], &'a [u8]) -> Option<T>,
    ) -> Result<Option<T>> {
        let next = self.0.next().map_err(unusable)?;
        next.map(|(sort_key, value)| decode(sort_key, value).ok_or_else(|| unusable("one is corrupt")))
            .transpose()
    }
}

/// Takes a field of fixed size off the front of an entry.
pub fn take_field<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

fn unusable(error: impl Display) -> Failure {
    Failure::fatal(
        Code::TemporaryFileFailed,
        format!("cannot use temporary files in {:?}: {error}", std::env::temp_dir()),
        "set TMPDIR to a directory on a disk with room for the topics; nothing is lost",
    )
}

struct KeepFirst;

impl MergeFunction for KeepFirst {
    type Error = Infallible;

    fn merge<'a>(&self, _: &[u8], values: &[Cow<'a, [u8]>]) -> Result<Cow<'a, [u8]>, Infallible> {
        Ok(values.first().cloned().unwrap_or_default())
    }
}
