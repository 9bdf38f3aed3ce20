//! The loop that takes connections, for every kind of listener.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most handshakes that one listener has in progress. Further peers wait in its backlog.
pub(crate) const HANDSHAKES_MAX: usize = 512;
/// An error of `accept`, such as running out of descriptors, would otherwise repeat at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Gives each connection to `start`, with a permit to hold until its handshake is over. An error of
/// `accept` goes to `report`, and the loop goes on.
pub(crate) async fn accept_loop<T>(
    mut accept: impl AsyncFnMut() -> Result<T>,
    mut start: impl FnMut(T, OwnedSemaphorePermit),
    report: impl Fn(anyhow::Error),
) -> Result<()> {
    let handshakes = Arc::new(Semaphore::new(HANDSHAKES_MAX));
    loop {
        let permit = handshakes.clone().acquire_owned().await?;
        match accept().await {
            Ok(connection) => start(connection, permit),
            Err(error) => {
                report(error);
                tokio::time::sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}
