//! Writes a relay's content: all of it while it is small, and otherwise what has changed.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tercet_store::Directory;
use tokio::time::Instant;

use super::FILE_NAME;
use super::content::{Changed, Content};
use super::journal::{self, JOURNAL_NAME};
use crate::support::off_thread;

/// With more volumes than this, saves go to the journal.
const WHOLE_VOLUMES_MAX: usize = 16;
/// Spelling out every volume gets only one part in this many of the thread's time.
const SAVE_SPACING: u32 = 8;
/// That may seem long only because the thread had lost its CPU.
const SAVE_PAUSE_MAX: Duration = Duration::from_millis(100);

/// The journal that the file names, where both are known to be sound.
#[derive(Clone, Copy, Debug)]
struct Tail {
    number: u64,
    /// Where the next save goes.
    offset: u64,
    /// The length at which the file takes the journal in.
    fold_at: u64,
    /// The inodes of the file and the journal, which tell if either has been replaced.
    inodes: [u64; 2],
}

pub(super) struct Writer {
    directory: Arc<Directory>,
    /// No journal in the directory has a higher number. Zero if there is none.
    last_number: u64,
    /// The file is known to name a journal.
    names_journal: bool,
    tail: Option<Tail>,
    /// What a file without a journal is known to hold. It is empty after a failure.
    written: String,
    next_save: Option<Instant>,
}

impl Writer {
    pub(super) fn new(directory: Arc<Directory>, last_number: u64, names_journal: bool) -> Self {
        Self {
            directory,
            last_number,
            names_journal,
            tail: None,
            written: String::new(),
            next_save: None,
        }
    }

    /// Call before a save.
    pub(super) async fn pause(&self) {
        if let Some(due) = self.next_save.filter(|&due| due > Instant::now()) {
            tokio::time::sleep_until(due).await;
        }
    }

    /// `changed` has all that differs from the last save that succeeded.
    pub(super) async fn save(
        &mut self,
        content: &RefCell<Content>,
        changed: &Changed,
    ) -> Result<()> {
        if let Some(tail) = self.tail {
            let (directory, record) =
                (self.directory.clone(), content.borrow().record_of(changed)?);
            match off_thread(move || append(&directory, tail, &record)).await {
                Ok(tail) if tail.offset < tail.fold_at => self.tail = Some(tail),
                Ok(tail) => self.fold(tail).await,
                // The whole file would need more room still.
                Err(cause) if lacks_room(&cause) => {
                    let path = self.directory.path().join(JOURNAL_NAME);
                    return Err(cause).with_context(|| format!("{}: cannot write", path.display()));
                }
                Err(_) => self.tail = None,
            }
            if self.tail.is_some() {
                return Ok(());
            }
        }
        let count = content.borrow().volumes.len().max(content.borrow().configs.len());
        self.write_whole(content, count > WHOLE_VOLUMES_MAX).await
    }

    /// Leaves everything in the file.
    pub(super) async fn end_journal(&mut self, content: &RefCell<Content>) -> Result<()> {
        if self.tail.take().is_some() { self.write_whole(content, false).await } else { Ok(()) }
    }

    fn next_number(&mut self) -> u64 {
        self.last_number = self.last_number.saturating_add(1);
        self.last_number
    }

    /// Reads both files and writes them as one. That takes long, so none of it is done on this thread.
    async fn fold(&mut self, tail: Tail) {
        let (directory, number) = (self.directory.clone(), self.next_number());
        self.tail = off_thread(move || {
            let text = Content::read(directory.path()).ok()?.0?.text_before(Some(number)).ok()?;
            start_journal(&directory, &text, number).ok().or_else(|| {
                // Without room for a second file, the journal goes on.
                let is_untouched = inodes(&directory).is_ok_and(|found| found == tail.inodes);
                is_untouched.then_some(Tail { fold_at: 2 * tail.offset, ..tail })
            })
        })
        .await;
    }

    async fn write_whole(&mut self, content: &RefCell<Content>, with_journal: bool) -> Result<()> {
        let (began, directory) = (Instant::now(), self.directory.clone());
        let number = with_journal.then(|| self.next_number());
        let text = content.borrow_mut().text_before(number)?;
        self.next_save = Some(began + (began.elapsed() * SAVE_SPACING).min(SAVE_PAUSE_MAX));
        let written = std::mem::take(&mut self.written);
        if let Some(number) = number {
            let is_first = !self.names_journal;
            let start = move || {
                // The file must not name a journal before there is one.
                let path = directory.path().join(JOURNAL_NAME);
                if is_first && !path.exists() {
                    directory.install(&path, &journal::header(0), false)?;
                }
                start_journal(&directory, &text, number)
            };
            (self.tail, self.names_journal) = (Some(off_thread(start).await?), true);
            return Ok(());
        }
        self.names_journal = false;
        if written != text {
            let (text, has_journal) = (text.clone(), self.last_number > 0);
            off_thread(move || -> Result<()> {
                directory.install(&directory.path().join(FILE_NAME), text.as_bytes(), true)?;
                if has_journal {
                    // One that stays is ignored, since the file no longer names it.
                    _ = fs::remove_file(directory.path().join(JOURNAL_NAME));
                }
                Ok(())
            })
            .await?;
        }
        self.written = text;
        Ok(())
    }
}

fn lacks_room(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn inodes(directory: &Directory) -> io::Result<[u64; 2]> {
    let inode = |name| fs::metadata(directory.path().join(name)).map(|status| status.ino());
    Ok([inode(FILE_NAME)?, inode(JOURNAL_NAME)?])
}

/// Puts the file in place, and then an empty journal with this number. So the old journal lasts for as
/// long as the old file does.
fn start_journal(directory: &Directory, text: &str, number: u64) -> Result<Tail> {
    let (path, header) = (directory.path().join(JOURNAL_NAME), journal::header(number));
    directory.install(&directory.path().join(FILE_NAME), text.as_bytes(), true)?;
    directory.install(&path, &header, true)?;
    let (offset, fold_at) = (header.len() as u64, text.len() as u64);
    Ok(Tail { number, offset, fold_at, inodes: inodes(directory)? })
}

/// The record is durable when this returns. If there was no room, the journal is as it was.
fn append(directory: &Directory, tail: Tail, record: &[u8]) -> io::Result<Tail> {
    let file = File::options().write(true).open(directory.path().join(JOURNAL_NAME))?;
    let (line, seal) = (journal::line(tail.number, record), journal::line(tail.number, b""));
    let extra = file.metadata()?.len().checked_sub(tail.offset);
    if inodes(directory)? != tail.inodes || extra.is_none_or(|bytes| bytes > seal.len() as u64) {
        return Err(io::Error::other("another process has changed the relay's files"));
    }
    let written = directory.with_reserve(|| file.write_all_at(&line, tail.offset));
    if written.is_err() {
        file.set_len(tail.offset).and_then(|()| file.sync_data()).map_err(io::Error::other)?;
    }
    written?;
    // After a failed sync nothing is known of the journal, whatever the cause.
    let synced = file.sync_data().map_err(io::Error::other);
    synced.inspect_err(|_| _ = file.set_len(tail.offset))?;
    let offset = tail.offset + line.len() as u64;
    // Without it, only damage to this very save would go unnoticed.
    _ = file.write_all_at(&seal, offset);
    Ok(Tail { offset, ..tail })
}
