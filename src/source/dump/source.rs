use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use tracing::warn;

use super::file::Dump;
use super::name_check::NameCheck;
use super::spool::Spool;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{CollectionId, DocumentKey, PreImageId, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::Document;
use crate::runtime::RoundTrip;
use crate::source::item::{Documents, Gap, Item, OpenTransactions, ReadDocuments, Ready, Source};
use crate::source::reader::{EntryReader, SilentWrites, TemporaryCollections, Window};
use crate::state::ResumePoint;

pub struct DumpSource<'a> {
    dump: Dump,
    /// The first batch, which was read to find the start and has yet to be decoded.
    first: Option<Vec<(Timestamp, Vec<u8>)>>,
    name_check: NameCheck<'a>,
    spool: Spool,
    reader: EntryReader,
}

impl<'a> DumpSource<'a> {
    /// `dump` is the opened `file`, and `first` is the batch that has already been read from it.
    pub fn new(
        settings: &'a Arc<Settings>,
        file: &'a Path,
        dump: Dump,
        first: Vec<(Timestamp, Vec<u8>)>,
        start: ResumePoint,
    ) -> Self {
        let from = start.shards[0].position.ts();
        if let Some(&(begins, _)) =
            first.first().filter(|&&(begins, _)| from != Timestamp::ZERO && from < begins)
        {
            warn!(code = %Code::DumpStartsLate, "--from is {from}, but the dump begins only at {begins}");
        }
        let silent_writes = SilentWrites::FromEntries(TemporaryCollections::default());
        Self {
            dump,
            first: Some(first),
            name_check: NameCheck::new(settings, file),
            spool: Spool::default(),
            reader: EntryReader::new(Arc::clone(settings), start, silent_writes, None),
        }
    }
}

impl Source for DumpSource<'_> {
    async fn wait(&mut self, _: Option<Timestamp>) -> Result<Ready> {
        let batch = self.first.take().map_or_else(|| self.dump.next_batch(), Ok)?;
        let Some(&(through, _)) = batch.last() else { return Ok(Ready::End) };
        self.name_check.note(&batch);
        batch
            .iter()
            .flat_map(|(_, bytes)| Document::new(bytes))
            .try_for_each(|entry| self.spool.keep_if_part(entry))?;
        let shards = vec![0; batch.len()];
        let entries = batch.into_iter().map(|(_, bytes)| bytes.into()).collect();
        self.reader.begin(Window { entries, shards, through, scanned: vec![(0, through)] });
        Ok(Ready::Other)
    }

    async fn read(&mut self, until: Option<Timestamp>) -> Result<Option<Item>> {
        let mut item = self.reader.read(until, &self.spool, None).await?;
        if let Some(Item::Gap(Gap { failure, .. })) = &mut item {
            // The usual fixes for lost history need a server and a checkpoint.
            "give a dump that begins earlier, or go on without those changes with --on-history-lost skip"
                .clone_into(&mut failure.fix);
        }
        Ok(item)
    }

    async fn look_up(
        &self,
        keys: &[(CollectionId<'_>, DocumentKey<'_>)],
        _: Timestamp,
        _: bool,
    ) -> Result<Documents> {
        let Some((CollectionId { namespace, .. }, _)) = keys.first() else { return Ok(Some(Vec::new())) };
        Err(Failure::usage(
            Code::ReplayUnsupported,
            format!(
                "an update in {namespace} has a path with digits, which `keep` publishes only if they are an array's \
                 index, and a replay cannot look the document up"
            ),
            "keep the whole array, and name what to leave out of it in `drop`",
        ))
    }

    async fn pre_images(&self, ids: &[PreImageId<'_>], _: Timestamp) -> Result<Documents> {
        if ids.is_empty() {
            return Ok(Some(Vec::new()));
        }
        // The settings of a replay are checked rule by rule, but several rules can add up to a need for images.
        let cause = "the rules need pre-images, and a replay has none";
        Err(Failure::usage(Code::ReplayUnsupported, cause, "remove partition-by"))
    }

    fn round_trip(&self) -> RoundTrip {
        RoundTrip::default()
    }

    fn open_transactions(&self) -> OpenTransactions {
        self.reader.open_transactions()
    }

    async fn unsettled_documents<'a>(&mut self, _: impl ReadDocuments<'a>) -> Result<HashSet<u64>> {
        self.reader.unsettled_documents(&self.spool).await
    }
}
