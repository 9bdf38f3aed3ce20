//! One thread for each directory, which looks at its disk's space and at what other processes do to
//! its images, and closes the files of those that are idle. Cores and control read the findings without
//! waiting for it.

mod closes;
mod ledger;
mod watched;

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tercet_protocol::Space;

use crate::backend::{Files, ImageFiles, OpenImages};
use crate::paths::Paths;
use crate::reserve::{Reserve, Usage};
use crate::{Condition, mtime};
pub(crate) use closes::{Closes, Watches};
use ledger::Ledger;
use watched::Watched;

/// How often a full disk is asked whether it has room again.
const TICK: Duration = Duration::from_millis(200);
const SURVEY_EVERY: Duration = Duration::from_secs(1);
/// A survey examines every image whose files are open, and this many in turn whether they are or not.
const ROUND_IMAGES: usize = 128;
/// For this long after its last write, in nanoseconds, an image counts as one that is being written.
const WRITER_MEMORY: u64 = 60_000_000_000;
const MIB: u64 = 1 << 20;

/// What the monitor last saw of one image.
#[derive(Debug, Default)]
pub(crate) struct Findings {
    space: [AtomicU64; 4],
    allowance: AtomicU64,

    foreign_changes: AtomicU32,
    is_missing: AtomicBool,
    lacks_log: AtomicBool,
}

impl Findings {
    pub(crate) fn condition(&self) -> Condition {
        let [used, promised, free, capacity] =
            self.space.each_ref().map(|bytes| bytes.load(Ordering::Relaxed));
        Condition {
            space: Space { used, promised, free, capacity },
            allowance: self.allowance.load(Ordering::Relaxed),

            foreign_changes: self.foreign_changes.load(Ordering::Acquire),
            is_missing: self.is_missing.load(Ordering::Relaxed),
            lacks_log: self.lacks_log.load(Ordering::Relaxed),
        }
    }

    pub(crate) fn count_foreign_change(&self) {
        self.foreign_changes.fetch_add(1, Ordering::Release);
    }

    fn set_space(&self, Space { used, promised, free, capacity }: Space) {
        let up = |bytes: u64| bytes.div_ceil(MIB).saturating_mul(MIB);
        let rounded = [up(used), up(promised), free - free % MIB, up(capacity)];
        for (cell, bytes) in self.space.iter().zip(rounded) {
            cell.store(bytes, Ordering::Relaxed);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Monitor {
    path: PathBuf,
    reserve: Arc<Reserve>,
    closes: Arc<Closes>,
    pub open_images: Arc<OpenImages>,
    state: Mutex<State>,
    ledger: Mutex<Ledger>,
}

/// The thread runs while there are images.
#[derive(Debug, Default)]
struct State {
    images: Vec<Watched>,
    /// Where the next survey's round begins.
    round: usize,
    usage: Usage,
}

impl Monitor {
    pub(crate) fn new(path: &Path, reserve: Arc<Reserve>) -> Self {
        let (closes, open_images, state, ledger) = Default::default();
        Self { path: path.into(), reserve, closes, open_images, state, ledger }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic aborts the process")
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().expect("a panic aborts the process")
    }

    /// The thread does nothing until the result is dropped.
    #[cfg(test)]
    pub(crate) fn pause(&self) -> impl Sized {
        self.state()
    }

    /// Watches the files until the result is dropped. Their findings are there when it returns.
    pub(crate) fn watch(
        self: &Arc<Self>,
        files: &Arc<Files>,
        paths: Paths,
    ) -> io::Result<Arc<ImageFiles>> {
        let mut state = self.state();
        let image = ImageFiles::new(files, paths, self.closes.clone(), self.open_images.clone())?;
        if state.images.is_empty() {
            let (monitor, thread) = (self.clone(), thread::Builder::new());
            thread.name("store-monitor".into()).spawn(move || monitor.run())?;
            _ = self.ledger().refresh(&self.path);
        }
        let mut watched = Watched::new(&image, files);
        state.usage = self.reserve.tend().unwrap_or(state.usage);
        self.examine(&mut watched, &image);
        watched.publish(&image, self.ledger().totals()[1], state.usage);
        state.images.push(watched);
        Ok(image)
    }

    fn run(&self) {
        let mut surveyed_at = Instant::now();
        loop {
            wait_for_events(self.closes.source().as_deref());
            let mut state = self.state();
            self.closes.take_foreign().iter().flat_map(|it| it.upgrade()).for_each(count_close);
            if surveyed_at.elapsed() >= SURVEY_EVERY {
                let dropped = state.images.extract_if(.., |it| it.image.strong_count() == 0);
                dropped.for_each(|watched| self.closes.forget(watched.watches));
                if state.images.is_empty() {
                    return;
                }
                self.survey(&mut state);
                surveyed_at = Instant::now();
            } else if self.reserve.is_full() {
                self.reserve.tend();
            }
            state.images.iter_mut().for_each(Watched::limit_preallocation);
        }
    }

    fn examine(&self, watched: &mut Watched, image: &ImageFiles) {
        if let Some(status) = watched.examine(image) {
            self.ledger().note(&image.paths.image, Some(&status));
        }
    }

    /// An image that is closed costs no system call, except in its turn.
    fn survey(&self, State { images, round, usage }: &mut State) {
        *usage = self.reserve.tend().unwrap_or(*usage);
        let promised = {
            let mut ledger = self.ledger();
            _ = ledger.refresh(&self.path);
            ledger.totals()[1]
        };
        let (count, now, mut writers) = (images.len(), mtime::now(), 0);
        *round = (*round + ROUND_IMAGES) % count;
        for (index, watched) in images.iter_mut().enumerate() {
            let Some(image) = watched.image.upgrade() else { continue };
            let was_open = std::mem::replace(&mut watched.is_open, !image.is_closed());
            // That includes an image which has failed to open, or has been closed to make way.
            let was_wanted = !watched.is_open && image.take_use();
            let has_turn = (index + count - *round) % count < ROUND_IMAGES;
            let is_missing = image.findings.is_missing.load(Ordering::Relaxed);
            if watched.is_open || was_open || was_wanted || has_turn || is_missing {
                self.examine(watched, &image);
                watched.keep_thick(&image);
            } else {
                image.mtime.note_alive(now);
            }
            watched.publish(&image, promised, *usage);
            writers += u64::from(image.mtime.is_written_since(now.saturating_sub(WRITER_MEMORY)));
            if watched.is_open {
                watched.close_if_idle(&image);
            }
        }
        self.reserve.set_writers(writers);
        self.open_images.forget_closed();
    }

    /// Takes note of an image file that has been made, removed or given more space.
    pub(crate) fn measure(&self, image: &Path) {
        self.ledger().note(image, fs::metadata(image).ok().as_ref());
    }

    pub(crate) fn space(&self) -> io::Result<Space> {
        let Usage { free, capacity, .. } = self.reserve.measure()?;
        let mut ledger = self.ledger();
        ledger.refresh(&self.path)?;
        let [used, promised] = ledger.totals();
        Ok(Space { used, promised, free, capacity })
    }
}

/// Another process has closed the image or its checksums.
fn count_close(image: Arc<ImageFiles>) {
    let changes = || image.findings.condition().foreign_changes;
    let before = changes();
    match image.open() {
        // Whoever learns of a truncation then finds an image that can be written.
        Ok(files) if files.restore_length() || changes() != before => {}
        Ok(files) => files.count_foreign_change(),
        Err(_) => image.findings.count_foreign_change(),
    }
}

fn wait_for_events(inotify: Option<&OwnedFd>) {
    let timeout = Timespec::try_from(TICK).expect("it is short");
    let mut sources = inotify.map(|inotify| PollFd::new(inotify, PollFlags::IN));
    if poll(sources.as_mut_slice(), Some(&timeout)) != Ok(0) {
        // A process that keeps opening an image must not keep this thread busy.
        thread::sleep(TICK / 20);
    }
}
