//! One thread for each directory, which looks at its disk's space and at what other processes do to
//! its open images. Cores and control read the findings without waiting for it.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tercet_protocol::Space;
use tracing::warn;

use crate::backend::Files;
use crate::file_system::preallocates_unseen;
use crate::paths::Paths;
use crate::reserve::{Reserve, Usage};
use crate::{Condition, mtime};

/// How often a full disk is asked whether it has room again.
const TICK: Duration = Duration::from_millis(200);
const SURVEY_EVERY: Duration = Duration::from_secs(1);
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
    state: Mutex<State>,
}

/// The thread runs while there are images.
#[derive(Debug, Default)]
struct State {
    images: Vec<Watched>,
    inotify: Option<Arc<OwnedFd>>,
    usage: Usage,
    promised: u64,
}

#[derive(Debug)]
struct Watched {
    files: Weak<Files>,
    paths: Paths,
    /// Of the open image and metadata.
    identities: [(u64, u64); 2],
    device_bytes: Option<u64>,
    watches: Vec<i32>,
    has_lost_sums: Cell<bool>,
    /// If its file system preallocates: when that was last looked at, and how many blocks the image had.
    preallocation: Option<Cell<(u64, u64)>>,
}

impl Monitor {
    pub(crate) fn new(path: &Path, reserve: Arc<Reserve>) -> Self {
        Self { path: path.into(), reserve, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("a panic aborts the process")
    }

    /// The thread does nothing until the result is dropped.
    #[cfg(test)]
    pub(crate) fn pause(&self) -> impl Sized {
        self.state()
    }

    /// Watches the files for as long as they are open. Their findings are there when it returns.
    pub(crate) fn watch(self: &Arc<Self>, files: &Arc<Files>, paths: Paths) -> io::Result<()> {
        let identities =
            [identity(&files.image.metadata()?), identity(&files.metadata.metadata()?)];
        let device_bytes = files.device.as_ref().map(|device| device.claim().bytes);
        let mut state = self.state();
        if state.images.is_empty() {
            let (monitor, thread) = (self.clone(), thread::Builder::new());
            thread.name("store-monitor".into()).spawn(move || monitor.run())?;
            state.promised = self.promised_besides(&HashSet::new()).unwrap_or(0);
        }
        // This process's own closing of the same files must not count against the new ones.
        state.read_events();
        let mut watches = Vec::new();
        let added = [&files.image, &files.sums]
            .into_iter()
            .try_for_each(|file| state.add_watch(file).map(|watch| watches.push(watch)));
        if let Err(cause) = added {
            warn!(
                "{}: another process's writes to it will be found only by their checksums, since \
                 inotify failed (see the sysctls in fs.inotify): {cause}",
                paths.image.display()
            );
        }
        let image = Watched {
            files: Arc::downgrade(files),
            paths,
            identities,
            device_bytes,
            watches,
            has_lost_sums: Cell::new(false),
            preallocation: preallocates_unseen(&files.image).then(Cell::default),
        };
        state.usage = self.reserve.tend().unwrap_or(state.usage);
        image.publish(files, image.examine(files), state.promised, state.usage);
        state.images.push(image);
        Ok(())
    }

    fn run(&self) {
        let mut surveyed_at = Instant::now();
        let mut inotify = None;
        loop {
            wait_for_events(inotify.as_deref());
            let mut state = self.state();
            state.read_events();
            if surveyed_at.elapsed() >= SURVEY_EVERY {
                state.forget_closed();
                if state.images.is_empty() {
                    return;
                }
                self.survey(&mut state);
                surveyed_at = Instant::now();
            } else if self.reserve.is_full() {
                self.reserve.tend();
            }
            state.images.iter().for_each(Watched::limit_preallocation);
            inotify = state.inotify.clone();
        }
    }

    fn survey(&self, state: &mut State) {
        state.usage = self.reserve.tend().unwrap_or(state.usage);
        let open: Vec<_> =
            state.images.iter().filter_map(|image| Some((image, image.files.upgrade()?))).collect();
        let names = open.iter().map(|(image, _)| image.paths.image.as_path()).collect();
        if let Ok(closed) = self.promised_besides(&names) {
            let in_files = open.iter().filter(|(image, _)| image.device_bytes.is_none());
            state.promised =
                in_files.fold(closed, |sum, (_, files)| sum.saturating_add(files.room_bytes()));
        }
        for (image, files) in open {
            image.publish(&files, image.examine(&files), state.promised, state.usage);
        }
    }

    pub(crate) fn space(&self) -> io::Result<Space> {
        let Usage { free, capacity, .. } = self.reserve.tend().ok_or(ErrorKind::Other)?;
        let mut space = Space { used: 0, promised: 0, free, capacity };
        let paths = fs::read_dir(&self.path)?.flatten().map(|entry| entry.path());
        let images = paths.filter(|path| path.extension().is_some_and(|ending| ending == "img"));
        for status in images.flat_map(fs::metadata).filter(Metadata::is_file) {
            space.used += status.blocks() * 512;
            space.promised = space.promised.saturating_add(status.len());
        }
        Ok(space)
    }

    /// The lengths of the directory's other image files.
    fn promised_besides(&self, known: &HashSet<&Path>) -> io::Result<u64> {
        let paths = fs::read_dir(&self.path)?.flatten().map(|entry| entry.path());
        let images = paths.filter(|path| {
            path.extension().is_some_and(|ending| ending == "img") && !known.contains(&**path)
        });
        let files = images.flat_map(fs::metadata).filter(Metadata::is_file);
        Ok(files.fold(0, |sum, status| sum.saturating_add(status.len())))
    }
}

impl State {
    fn add_watch(&mut self, file: &File) -> io::Result<i32> {
        let inotify = match &self.inotify {
            Some(inotify) => inotify,
            None => {
                let flags = CreateFlags::CLOEXEC | CreateFlags::NONBLOCK;
                self.inotify.insert(inotify::init(flags)?.into())
            }
        };
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        Ok(inotify::add_watch(inotify, path, WatchFlags::CLOSE_WRITE)?)
    }

    fn read_events(&self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            let concerns = |image: &&Watched| {
                event.events().contains(ReadFlags::QUEUE_OVERFLOW)
                    || (event.events().contains(ReadFlags::CLOSE_WRITE)
                        && image.watches.contains(&event.wd()))
            };
            for files in self.images.iter().filter(concerns).filter_map(|it| it.files.upgrade()) {
                // Whoever learns of a truncation then finds an image that can be written.
                if !files.restore_length() {
                    files.count_foreign_change();
                }
            }
        }
    }

    fn forget_closed(&mut self) {
        let closed: Vec<_> =
            self.images.extract_if(.., |image| image.files.strong_count() == 0).collect();
        let Some(inotify) = &self.inotify else { return };
        for watch in closed.into_iter().flat_map(|image| image.watches) {
            // A file that was opened again has the same watch.
            if !self.images.iter().any(|image| image.watches.contains(&watch)) {
                _ = inotify::remove_watch(inotify, watch);
            }
        }
    }
}

impl Watched {
    /// Only for an image that cannot fit, since preallocation keeps the others from fragmenting.
    fn limit_preallocation(&self) {
        let Some((seen, files)) = self.preallocation.as_ref().zip(self.files.upgrade()) else {
            return;
        };
        let ((looked_at, before), space) = (seen.get(), files.findings.condition().space);
        if files.room_bytes().saturating_sub(space.used) > space.free
            && files.mtime.is_written_since(looked_at)
            && let Ok(status) = files.image.metadata()
        {
            seen.set((mtime::now(), status.blocks()));
            if status.blocks() > before {
                // A refusal costs only speed.
                _ = files.release_preallocations();
            }
        }
    }

    /// Returns what the image has allocated, if that can be told.
    fn examine(&self, files: &Files) -> Option<u64> {
        let [image, metadata] = [&self.paths.image, &self.paths.metadata].map(fs::metadata);
        let is_gone = |found: &io::Result<Metadata>, open: (u64, u64)| match found {
            Ok(status) => identity(status) != open,
            Err(cause) => matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory),
        };
        // udev takes a device's names away for a moment when it looks at the device again.
        let is_renaming = files.device.is_some() && image.is_err() && self.paths.image.is_symlink();
        let lacks_image = is_gone(&image, self.identities[0]) && !is_renaming;
        let is_missing = lacks_image || is_gone(&metadata, self.identities[1]);
        if !files.findings.is_missing.swap(is_missing, Ordering::Relaxed) && is_missing {
            let path = if lacks_image { &self.paths.image } else { &self.paths.metadata };
            warn!("{}: it has been removed or replaced while in use", path.display());
        }
        files.slow_faults.forget_old();
        let lacks_sums = files.sums.metadata().is_ok_and(|status| status.nlink() == 0);
        if lacks_sums && !is_missing && !self.has_lost_sums.replace(true) {
            warn!(
                "{}: it has been removed while in use; restart the replica while the other members \
                 are current, so that it gets its checksums from them",
                self.paths.sums.display()
            );
        }
        let lacks_log = files.log.metadata().is_ok_and(|status| status.nlink() == 0);
        if !files.findings.lacks_log.swap(lacks_log, Ordering::Relaxed) && lacks_log && !is_missing
        {
            let path = self.paths.log.display();
            warn!("{path}: it has been removed while in use, so writes are slower until a restart");
        }
        if !files.restore_length() && files.mtime.look(&files.image) {
            files.findings.count_foreign_change();
        }
        let status = image.ok().filter(|_| !lacks_image).or_else(|| files.image.metadata().ok());
        status.map(|status| status.blocks() * 512)
    }

    fn publish(&self, files: &Files, used: Option<u64>, promised: u64, usage: Usage) {
        let size = files.room_bytes();
        let allowance = if self.device_bytes.is_none() { usage.allowance } else { 0 };
        files.findings.allowance.store(allowance, Ordering::Relaxed);
        files.findings.set_space(match self.device_bytes {
            Some(capacity) => {
                Space { used: size, promised: size, free: capacity.saturating_sub(size), capacity }
            }
            None => Space {
                used: used.unwrap_or(files.findings.condition().space.used),
                promised: promised.max(size),
                free: usage.free,
                capacity: usage.capacity,
            },
        });
    }
}

/// A device's node may be made anew.
fn identity(status: &Metadata) -> (u64, u64) {
    if status.is_file() { (status.dev(), status.ino()) } else { (status.rdev(), 0) }
}

fn wait_for_events(inotify: Option<&OwnedFd>) {
    let timeout = Timespec::try_from(TICK).expect("it is short");
    let mut sources = inotify.map(|inotify| PollFd::new(inotify, PollFlags::IN));
    if poll(sources.as_mut_slice(), Some(&timeout)) != Ok(0) {
        // A process that keeps opening an image must not keep this thread busy.
        thread::sleep(TICK / 20);
    }
}
