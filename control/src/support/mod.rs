//! Small tools that know nothing of volumes.

pub(crate) mod accept;
pub(crate) mod listen;
pub(crate) mod refusal;
pub(crate) mod signals;
pub(crate) mod tls;
pub(crate) mod waiting;

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use serde::Serialize;

pub(crate) fn random_id() -> Result<[u8; 16]> {
    let mut id = [0; 16];
    getrandom::fill(&mut id).context("drawing random bytes")?;
    Ok(id)
}

/// Differs for each machine, and for each start of its kernel.
pub(crate) fn boot_id() -> Result<String> {
    const PATH: &str = "/proc/sys/kernel/random/boot_id";
    Ok(std::fs::read_to_string(PATH).context(PATH)?.trim().into())
}

/// Runs work that may wait for a disk on another thread.
pub(crate) async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a panic aborts the process")
}

/// Holds a value that is dropped on another thread, since closing a file may wait for its disk.
pub(crate) struct DroppedOffThread<T: Send + 'static>(Option<T>);

impl<T: Send> From<T> for DroppedOffThread<T> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Send> std::ops::Deref for DroppedOffThread<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("only a drop takes it")
    }
}

impl<T: Send> Drop for DroppedOffThread<T> {
    fn drop(&mut self) {
        let value = self.0.take();
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn_blocking(move || drop(value));
        }
    }
}

pub(crate) fn unix_ms(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64)
}

/// A state as the JSON spells it.
pub fn word(state: impl Serialize) -> String {
    serde_json::to_value(state)
        .ok()
        .and_then(|word| word.as_str().map(Into::into))
        .expect("a state is a string")
}

/// The items with commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
