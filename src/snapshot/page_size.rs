//! How many documents one read asks for.

use std::time::Duration;

use super::collections::Page;

/// A page is one batch. This bounds it both as read and as encoded.
const PAGE_BYTES: usize = 4 << 20;
const FIRST_PAGE_DOCUMENTS: u32 = 64;
const MAX_PAGE_DOCUMENTS: u32 = 5000;
/// Changes wait for each page, so reads from a slow disk are kept short.
const PAGE_TIME: Duration = Duration::from_millis(200);

/// For the scan of one collection.
#[derive(Default)]
pub struct PageSizer {
    limit: Option<u32>,
    encoded_bytes_each: usize,
}

impl PageSizer {
    pub fn limit(&self) -> u32 {
        self.limit.unwrap_or(FIRST_PAGE_DOCUMENTS)
    }

    /// For a page of which only this many documents could be used. Returns whether a smaller page can help.
    pub fn shrink_to(&mut self, usable: u32) -> bool {
        let helps = (1..self.limit()).contains(&usable);
        self.limit = Some(usable.clamp(1, self.limit()));
        helps
    }

    pub fn note_encoded(&mut self, documents: u32, bytes: usize) {
        self.encoded_bytes_each = bytes.checked_div(documents as usize).unwrap_or(self.encoded_bytes_each);
    }

    pub fn learn_from(&mut self, page: &Page) {
        self.learn(page.count(), page.bytes(), page.took);
    }

    /// A read of this many documents or keys has given this many bytes.
    pub fn learn(&mut self, count: u32, bytes: usize, took: Duration) {
        let Some(bytes_each) = bytes.checked_div(count as usize) else { return };
        let by_size = (PAGE_BYTES / bytes_each.max(self.encoded_bytes_each).max(1)).max(1) as u32;
        let by_time = (f64::from(count) * PAGE_TIME.div_duration_f64(took)) as u32;
        let by_growth = MAX_PAGE_DOCUMENTS.min(4 * self.limit());
        self.limit = Some(by_size.min(by_growth).min(by_time.max(FIRST_PAGE_DOCUMENTS)));
    }
}
