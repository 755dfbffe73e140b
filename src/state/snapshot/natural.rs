//! The progress of a scan in natural order, which is the order of the records on disk.

use serde::{Deserialize, Serialize};

/// How many recent record ids a scan keeps to resume after, in case some of their documents are deleted.
const MAX_RESUME_RECORDS: usize = 8;

/// Neighbours by `_id` that lie further apart than this many records each cost a random read.
const SCATTERED: u64 = 10_000;

/// A scan by record id. Record ids start at 1, and are valid only within one `mongod` process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Natural {
    pub process: String,
    /// The server resumes only after a record that still exists. These are the candidates, and the last is tried first.
    #[serde(rename = "trail")]
    resume_records: Vec<i64>,
    #[serde(rename = "copiedThrough")]
    read_through: i64,
    last: i64,
}

impl Natural {
    pub fn new(process: String, last: i64) -> Self {
        Self { process, resume_records: Vec::new(), read_through: 0, last }
    }

    pub fn is_complete(&self) -> bool {
        self.read_through >= self.last
    }

    /// The record id for `$_resumeAfter`.
    pub fn resume_after(&self) -> Option<i64> {
        self.resume_records.last().copied()
    }

    /// Whether the scan resumes before documents that it has already read. The next read then fetches only ids, to find
    /// its place again.
    pub fn is_seeking(&self) -> bool {
        self.resume_after().unwrap_or(0) < self.read_through
    }

    /// The scan after a page that ended at the record `through`, which is `None` at the end of the collection.
    pub fn after_read(mut self, through: Option<i64>) -> Self {
        self.read_through = through.unwrap_or(self.last);
        self.push_resume_record(through);
        self
    }

    pub fn without_resume_record(mut self) -> Self {
        self.resume_records.pop();
        self
    }

    /// The scan after a seek. `records` are the record ids that follow [`resume_after`](Self::resume_after).
    pub fn after_seek(mut self, records: &[i64]) -> Self {
        let (read, new) = records.split_at(records.partition_point(|&id| id <= self.read_through));
        self.push_resume_record(read.last().copied());
        if read.is_empty() || !new.is_empty() {
            self.read_through = self.resume_after().unwrap_or(0);
        }
        self
    }

    fn push_resume_record(&mut self, record: Option<i64>) {
        self.resume_records.extend(record);
        self.resume_records.drain(..self.resume_records.len().saturating_sub(MAX_RESUME_RECORDS));
    }
}

/// Whether a scan by `_id` would mostly make random reads. `records` are the record ids of documents that follow one
/// another by `_id`.
pub fn is_scattered(records: &[i64]) -> bool {
    let far_apart = records.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) > SCATTERED).count();
    2 * far_apart > records.len()
}
