//! State changes, kept across restarts. A thread of its own writes them, and a disk that is full
//! or hung only delays them.

mod files;

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::{info, warn};
use utoipa::ToSchema;

use crate::support::unix_ms;

pub(crate) use files::read_if_any;
pub use files::{History, read};

/// A process at its limit of volumes may record this many at once.
const BACKLOG_MAX: usize = 16_384;
const CAUSE_BYTES_MAX: usize = 1024;
const RETRY: Duration = Duration::from_secs(1);
const FINISH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Entry {
    pub volume: Option<String>,
    /// The replica's address, or an image's path.
    pub replica: Option<String>,
    /// A new state, or a word such as `grown`.
    pub event: String,
    pub cause: Option<String>,
    pub epoch: Option<u64>,
    /// Who has logged in, been refused, or given the command.
    pub by: Option<String>,
}

impl Entry {
    fn is_about_login(&self) -> bool {
        ["login", "refused", "more-logins", "more-refusals"].contains(&self.event.as_str())
    }
}

/// A line of the event log, and of `events --json`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct TimedEntry {
    pub time_unix_ms: u64,
    #[serde(flatten)]
    pub entry: Entry,
}

impl TimedEntry {
    fn now(entry: Entry) -> Self {
        Self { time_unix_ms: unix_ms(SystemTime::now()), entry }
    }
}

enum Message {
    Entry(TimedEntry),
    /// Dropped once what came before it is written, or has failed to be.
    Receipt(oneshot::Sender<()>),
}

#[derive(Default)]
struct Backlog {
    waiting: AtomicUsize,
    dropped: AtomicUsize,
}

pub(crate) struct EventLog {
    messages: Sender<Message>,
    backlog: Arc<Backlog>,
}

impl EventLog {
    /// The directory is locked.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let ((messages, inbox), backlog) = (mpsc::channel(), Arc::<Backlog>::default());
        let writer = Writer {
            dir: dir.into(),
            pending: VecDeque::new(),
            backlog: backlog.clone(),
            is_failing: false,
        };
        let thread = std::thread::Builder::new().name("event-log".into());
        thread.spawn(move || writer.run(&inbox)).context("starting the event log's thread")?;
        Ok(Self { messages, backlog })
    }

    /// Adds the time. Never waits for the disk.
    pub(crate) fn record(&self, mut entry: Entry) {
        if self.backlog.waiting.load(Relaxed) >= BACKLOG_MAX {
            self.backlog.dropped.fetch_add(1, Relaxed);
            return;
        }
        let texts = entry.cause.iter_mut().chain(&mut entry.by);
        for text in texts.filter(|text| text.len() > CAUSE_BYTES_MAX) {
            *text = String::from_utf8_lossy(&text.as_bytes()[..CAUSE_BYTES_MAX]).into_owned();
        }
        self.backlog.waiting.fetch_add(1, Relaxed);
        _ = self.messages.send(Message::Entry(TimedEntry::now(entry)));
    }

    /// Waits, for a bounded time, until what was recorded is written.
    pub(crate) async fn finish(&self) {
        let (receipt, written) = oneshot::channel();
        _ = self.messages.send(Message::Receipt(receipt));
        if tokio::time::timeout(FINISH_TIMEOUT, written).await.is_err() {
            warn!("the last events may not be kept: their disk does not answer");
        }
    }
}

struct Writer {
    dir: PathBuf,
    pending: VecDeque<TimedEntry>,
    backlog: Arc<Backlog>,
    is_failing: bool,
}

impl Writer {
    fn run(mut self, inbox: &Receiver<Message>) {
        loop {
            let first = inbox.recv_timeout(if self.is_failing { RETRY } else { Duration::MAX });
            if matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            let mut receipts = Vec::new();
            for message in first.into_iter().chain(inbox.try_iter()) {
                match message {
                    Message::Entry(entry) => self.pending.push_back(entry),
                    Message::Receipt(receipt) => receipts.push(receipt),
                }
            }
            let result = self.write();
            match (&result, self.is_failing) {
                (Err(error), false) => warn!("events wait in memory: {error:#}"),
                (Ok(()), true) => info!("events are written again"),
                _ => {}
            }
            self.is_failing = result.is_err();
            drop(receipts);
        }
    }

    fn write(&mut self) -> Result<()> {
        while !self.pending.is_empty() {
            let before = self.pending.len();
            let result = files::append(&self.dir, &mut self.pending);
            self.backlog.waiting.fetch_sub(before - self.pending.len(), Relaxed);
            result?;
            if let count @ 1.. = self.backlog.dropped.swap(0, Relaxed) {
                let cause = Some(format!("{count} could not be written in time"));
                let entry = Entry { event: "events-dropped".into(), cause, ..Entry::default() };
                self.backlog.waiting.fetch_add(1, Relaxed);
                self.pending.push_back(TimedEntry::now(entry));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[tokio::test]
    async fn what_cannot_wait_in_memory_is_counted() {
        let dir = std::env::temp_dir().join(format!("tercet-log-{}", std::process::id()));
        let log = EventLog::open(&dir).unwrap();
        for epoch in 0..BACKLOG_MAX as u64 + 5 {
            let cause = (epoch == 0).then(|| "€".repeat(CAUSE_BYTES_MAX));
            log.record(Entry { epoch: Some(epoch), cause, ..Entry::default() });
        }
        let await_writer = async || {
            let (receipt, written) = oneshot::channel();
            log.messages.send(Message::Receipt(receipt)).unwrap();
            _ = written.await;
        };
        // The writer must have them all before it can write any, or its count would come among them.
        await_writer().await;
        fs::create_dir(&dir).unwrap();
        await_writer().await;
        let mut entries = read(&dir).unwrap().entries;
        fs::remove_dir_all(&dir).unwrap();

        let last = entries.pop().unwrap().entry;
        assert_eq!(last.event, "events-dropped");
        assert_eq!(last.cause.unwrap(), "5 could not be written in time");
        assert!(entries.iter().map(|timed| timed.entry.epoch.unwrap()).eq(0..BACKLOG_MAX as u64));
        assert!(entries[0].entry.cause.as_ref().unwrap().len() < CAUSE_BYTES_MAX + 3);
    }
}
