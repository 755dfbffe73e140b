//! The progress of a scan in natural order, which is the order of the records on disk.

use serde::{Deserialize, Serialize};

/// How many of its last places a natural scan remembers, in case their documents are deleted.
const MAX_RESUME_RECORDS: usize = 8;

/// Neighbours by `_id` that lie further apart than this many records each cost a random read.
const SCATTERED: u64 = 10_000;

/// By record id, which starts at 1 and means something only within one `mongod` process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Natural {
    pub process: String,
    /// The server goes on only after a record that still exists. These are the latest to try, the last first.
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

    /// The record to go on after.
    pub fn resume_after(&self) -> Option<i64> {
        self.resume_records.last().copied()
    }

    /// Whether documents after the anchor may be copied already, so that the next read should only look at ids.
    pub fn is_seeking(&self) -> bool {
        self.resume_after().unwrap_or(0) < self.read_through
    }

    /// `None` at the end of the collection.
    pub fn after_read(mut self, through: Option<i64>) -> Self {
        self.read_through = through.unwrap_or(self.last);
        self.push_resume_record(through);
        self
    }

    pub fn without_resume_record(mut self) -> Self {
        self.resume_records.pop();
        self
    }

    /// `records` are the next ones after the anchor.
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

/// `records` are the record ids of documents that follow one another by `_id`.
pub fn is_scattered(records: &[i64]) -> bool {
    let far_apart = records.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) > SCATTERED).count();
    2 * far_apart > records.len()
}
