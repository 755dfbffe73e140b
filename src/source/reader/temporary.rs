//! For a replay, keeps the documents of the server's temporary collections on disk until a rename shows which
//! collection they are for.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use crate::code::Code;
use crate::event::{Filter, Namespace};
use crate::failure::{Failure, Result};
use crate::oplog::{FillStep, Operation};

const BATCH_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct TemporaryCollections {
    /// By full name. A collection is kept only if the dump has shown every write to it.
    open: HashMap<String, SpilledCollection<BufWriter<File>>>,
    /// The watched collections that the dump has created as capped.
    capped: HashSet<String>,
}

struct SpilledCollection<F> {
    /// The documents as BSON, in the order of their inserts.
    file: F,
    is_capped: bool,
    inserted: u64,
    /// A capped collection that overflows deletes its oldest documents, so a count says which.
    deleted: u64,
}

/// What a temporary collection held at its rename.
pub struct Contents(SpilledCollection<BufReader<File>>);

/// Documents that an operation gives to a collection without an event of their own.
pub enum Arrival<'a> {
    /// `contents` is `None` if the dump does not show all of them.
    Renamed { to: Namespace<'a>, contents: Option<Contents> },
    /// The operation is an insert by `cloneCollectionAsCapped`, which writes straight to its target.
    Cloned,
}

impl TemporaryCollections {
    /// Takes every operation of the dump, in order.
    pub fn note<'a>(&mut self, operation: &Operation<'a>, filter: &Filter) -> Result<Option<Arrival<'a>>> {
        let Some((namespace, step)) = operation.fill_step() else { return Ok(None) };
        if filter.is_temporary(namespace) {
            // The target is always in the same database.
            let is_wanted = filter.watches(namespace.database());
            return if is_wanted {
                self.apply(namespace.full_name(), step).map_err(explain)
            } else {
                Ok(None)
            };
        }
        match step {
            FillStep::Create { is_capped: true } if filter.watches(namespace) => {
                self.capped.insert(namespace.full_name());
            }
            FillStep::Drop | FillStep::Rename { .. } => {
                self.capped.remove(&namespace.full_name());
            }
            _ => {}
        }
        let is_cloned = operation.silent_insert().is_some_and(|it| self.capped.contains(&it.full_name()));
        Ok(is_cloned.then_some(Arrival::Cloned))
    }

    fn apply<'a>(&mut self, name: String, step: FillStep<'a>) -> io::Result<Option<Arrival<'a>>> {
        match (step, self.open.get_mut(&name)) {
            (FillStep::Create { is_capped }, _) => {
                let file = BufWriter::new(tempfile::tempfile()?);
                self.open.insert(name, SpilledCollection { file, is_capped, inserted: 0, deleted: 0 });
            }
            (FillStep::Insert(document), Some(spilled)) => {
                spilled.file.write_all(document.bytes())?;
                spilled.inserted += 1;
            }
            (FillStep::Delete, Some(spilled)) if spilled.is_capped => spilled.deleted += 1,
            (FillStep::Rename { to }, _) => {
                let contents = self.open.remove(&name).map(Contents::read_back).transpose()?;
                return Ok(Some(Arrival::Renamed { to, contents }));
            }
            _ => drop(self.open.remove(&name)),
        }
        Ok(None)
    }
}

impl Contents {
    fn read_back(
        SpilledCollection { file, is_capped, inserted, deleted }: SpilledCollection<BufWriter<File>>,
    ) -> io::Result<Self> {
        let mut file = file.into_inner()?;
        file.rewind()?;
        Ok(Self(SpilledCollection { file: BufReader::new(file), is_capped, inserted, deleted }))
    }

    /// As many documents as fit a batch, and at least one. Empty at the end.
    pub fn next_batch(&mut self) -> Result<Vec<Vec<u8>>> {
        let (spilled, mut batch, mut bytes) = (&mut self.0, Vec::new(), 0);
        while spilled.inserted > 0 && bytes < BATCH_BYTES {
            let document = read_document(&mut spilled.file).map_err(explain)?;
            spilled.inserted -= 1;
            if spilled.deleted > 0 {
                spilled.deleted -= 1;
            } else {
                bytes += document.len();
                batch.push(document);
            }
        }
        Ok(batch)
    }
}

fn read_document(file: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut prefix = [0; 4];
    file.read_exact(&mut prefix)?;
    let mut bytes = vec![0; u32::from_le_bytes(prefix) as usize];
    prefix.chain(file).read_exact(&mut bytes)?;
    Ok(bytes)
}

fn explain(error: io::Error) -> Failure {
    Failure::fatal(
        Code::TemporaryFileFailed,
        format!("cannot keep the output of a command such as $out in a temporary file: {error}"),
        "set TMPDIR to a directory with room for it",
    )
}
