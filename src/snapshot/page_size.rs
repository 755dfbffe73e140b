//! How many documents one read asks for.

use std::time::Duration;

use super::collections::Page;
use crate::config::Framing;
use crate::runtime::RoundTrip;

/// A page is one batch. This bounds it both as read and as encoded. Each pair is for a near server and for a far one.
/// The server ends a reply at 16 MB anyway, but records are larger than their documents.
const PAGE_BYTES: [usize; 2] = [4 << 20, 20 << 20];
/// Kafka takes documents at a third of stdout's rate, so larger pages would only take memory that the producer needs.
const PAGE_BYTES_TO_KAFKA: [usize; 2] = [4 << 20, 10 << 20];
const MAX_PAGE_DOCUMENTS: [usize; 2] = [5000, 30_000];
/// The size of one document says little of the others, so the first page is small.
const FIRST_PAGE_DOCUMENTS: [usize; 2] = [64, 2048];
/// Changes wait for each page, so reads from a slow disk are kept short.
const PAGE_TIME: Duration = Duration::from_millis(200);

/// The default is that for a near server.
#[derive(Clone, Copy)]
pub struct PageBounds {
    bytes: usize,
    documents: usize,
    first_documents: usize,
}

impl PageBounds {
    pub fn new(round_trip: RoundTrip, framing: Framing) -> Self {
        Self {
            bytes: round_trip.scale(if framing == Framing::Lines { PAGE_BYTES } else { PAGE_BYTES_TO_KAFKA }),
            documents: round_trip.scale(MAX_PAGE_DOCUMENTS),
            first_documents: round_trip.scale(FIRST_PAGE_DOCUMENTS),
        }
    }
}

impl Default for PageBounds {
    fn default() -> Self {
        Self::new(RoundTrip::default(), Framing::Lines)
    }
}

/// For the scan of one collection.
#[derive(Default)]
pub struct PageSizer {
    pub bounds: PageBounds,
    limit: Option<u32>,
    bytes_each: Option<usize>,
    encoded_bytes_each: usize,
}

impl PageSizer {
    pub fn for_scan(bounds: PageBounds, document_bytes: Option<usize>) -> Self {
        let mut sizer = Self { bounds, bytes_each: document_bytes, ..Self::default() };
        let first = sizer.documents_that_fit().map(|fit| fit.min(bounds.first_documents));
        sizer.limit = first.map(|documents| documents as u32);
        sizer
    }

    pub fn limit(&self) -> u32 {
        self.limit.unwrap_or(FIRST_PAGE_DOCUMENTS[0] as u32)
    }

    /// Into the bytes of a page. It is at least one, or `None` if no document has been seen.
    pub fn documents_that_fit(&self) -> Option<usize> {
        Some((self.bounds.bytes / self.bytes_each?.max(self.encoded_bytes_each).max(1)).max(1))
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
        self.bytes_each = Some(bytes_each);
        let by_size = self.documents_that_fit().unwrap_or(1).min(self.bounds.documents) as u32;
        // A read may have been given only a share of the limit, as one of several that took their time side by side.
        let by_time = (f64::from(count.max(self.limit())) * PAGE_TIME.div_duration_f64(took)) as u32;
        self.limit = Some(by_size.min(4 * self.limit()).min(by_time.max(FIRST_PAGE_DOCUMENTS[0] as u32)));
    }
}
