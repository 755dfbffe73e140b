//! Threads that keep changing a collection, whatever happens to its servers.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use bson::Document;
use mongodb::Collection;
use rand::SeedableRng;
use rand::rngs::StdRng;

const PAUSE: Duration = Duration::from_millis(10);

pub type Job = fn(&Collection<Document>, &mut StdRng) -> Result<()>;

/// One for each job. They stop when this is dropped.
pub struct Writers {
    stop: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Writers {
    pub fn start(collection: &Collection<Document>, jobs: &[Job], seed: u64) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let start = |(&job, number): (&Job, u64)| {
            let (collection, stop) = (collection.clone(), Arc::clone(&stop));
            let mut rng = StdRng::seed_from_u64(seed ^ number << 32);
            std::thread::spawn(move || {
                while !stop.load(Ordering::Relaxed) {
                    // Failures are expected. The change stream tells which writes took effect.
                    job(&collection, &mut rng).ok();
                    std::thread::sleep(PAUSE);
                }
            })
        };
        let threads = jobs.iter().zip(1..).map(start).collect();
        Self { stop, threads }
    }
}

impl Drop for Writers {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
