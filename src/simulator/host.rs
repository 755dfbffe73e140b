//! What a daemon keeps on its own host: the state directory, and the file that stdout goes to.

use std::sync::Mutex;

use tokio::time::Instant;

use super::link::Link;
use super::world::Published;
use crate::failure::Result;
use crate::sink::{OpenedOutput, Output, Records, SendError, Sink};
use crate::state::Checkpoint;
use crate::store::CheckpointStore;

#[derive(Default)]
pub struct SimStore(Mutex<Saved>);

#[derive(Default)]
struct Saved {
    latest: Option<Vec<u8>>,
    synced: Option<Vec<u8>>,
}

impl SimStore {
    pub fn cut_power(&self) {
        let mut saved = self.0.lock().unwrap();
        saved.latest = saved.synced.clone();
    }
}

impl CheckpointStore for SimStore {
    fn load(&self, _: &str) -> Result<Option<Checkpoint>> {
        self.0.lock().unwrap().latest.as_ref().map(|bytes| Checkpoint::decode(bytes, "the model")).transpose()
    }

    fn save(&self, _: &str, checkpoint: &Checkpoint) -> Result<()> {
        self.0.lock().unwrap().latest = Some(checkpoint.encode());
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        let mut saved = self.0.lock().unwrap();
        saved.synced = saved.latest.clone();
        Ok(())
    }

    fn names(&self) -> Vec<String> {
        Vec::new()
    }
}

#[derive(Default)]
pub struct StdoutModel {
    pub lines: Vec<Published>,
    /// A power cut loses the lines after these.
    pub synced: usize,
}

#[derive(Clone)]
pub struct SimStdout(pub Link);

impl Output for SimStdout {
    type Sink = Self;

    async fn open(&mut self, _: impl FnOnce(Option<Checkpoint>) -> Result<()>) -> Result<OpenedOutput<Self>> {
        Ok(OpenedOutput::without_state(self.clone()))
    }
}

impl Sink for SimStdout {
    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        // A crash can fall between any two lines.
        for line in records.bytes.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
            self.0.travel().await;
            let line = Published {
                topic: String::new(),
                json: line.to_vec(),
                record: None,
                visible_at: Instant::now(),
            };
            self.0.world.with(|world| world.stdout.lines.push(line));
        }
        Ok(())
    }

    async fn commit(&mut self, _: &[Checkpoint]) -> Result<()> {
        self.0.travel().await;
        self.0.world.with(|world| world.stdout.synced = world.stdout.lines.len());
        self.0.travel().await;
        Ok(())
    }
}
