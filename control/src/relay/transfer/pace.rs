//! Keeps a flow of bytes below a rate.

use std::time::Duration;

use tokio::time::{Instant, sleep_until};

use crate::config::Rate;

/// How much unused time a flow may make up for, since the work between two waits takes time too.
const CREDIT_MAX: Duration = Duration::from_millis(50);

pub(super) struct Pace {
    /// When the bytes so far are paid for.
    due: Instant,
}

impl Pace {
    pub(super) fn new() -> Self {
        Self { due: Instant::now() }
    }

    /// Returns when so many more bytes may go.
    pub(super) async fn wait_for(&mut self, bytes: u64, rate: Rate) {
        let (now, seconds) = (Instant::now(), bytes as f64 / rate.bytes_per_second() as f64);
        let unused = now.saturating_duration_since(self.due).min(CREDIT_MAX);
        self.due = self.due.max(now - unused) + Duration::from_secs_f64(seconds);
        if self.due > now {
            sleep_until(self.due).await;
        }
    }
}
