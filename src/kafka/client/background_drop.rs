//! Closes clients in the background, because rdkafka takes up to 100 ms to close one and a start uses several.

use std::ops::Deref;

/// A client that is closed on a thread of its own. The client outlives its owner a little, so it must have nothing left
/// to send.
pub struct BackgroundDrop<T: Send + 'static>(Option<T>);

impl<T: Send> BackgroundDrop<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }

    /// Closes a client that may still send something, and waits for that. The client must not be used afterwards.
    pub fn close_now(&mut self) {
        self.0 = None;
    }
}

impl<T: Send> Deref for BackgroundDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("a closed client is not used")
    }
}

impl<T: Send> Drop for BackgroundDrop<T> {
    fn drop(&mut self) {
        // If no thread can be had, the client is dropped here.
        drop(self.0.take().map(|client| std::thread::Builder::new().spawn(move || drop(client))));
    }
}
