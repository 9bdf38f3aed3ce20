//! Learns from inotify when another process closes an image or its checksums, having opened it for writing.
//!
//! inotify does not say who closed a file, so this process announces its own closes.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tracing::warn;

use crate::backend::ImageFiles;

/// A close is reported when the last user of the file lets go, and io_uring may do so a little later.
const OWN_CLOSE_DELAY_MAX: Duration = Duration::from_secs(1);

/// Of an image and its checksums.
pub(crate) type Watches = [Option<i32>; 2];

#[derive(Debug, Default)]
pub(crate) struct Closes(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    inotify: Option<Arc<OwnedFd>>,
    watches: HashMap<i32, Watch>,
    /// The images that other processes may have written to, each with one of its watches.
    foreign: HashMap<i32, Weak<ImageFiles>>,
    has_warned: bool,
}

#[derive(Debug)]
struct Watch {
    image: Weak<ImageFiles>,
    /// How many of this process's closes have yet to be reported, and when the last was made.
    own: Option<(u32, Instant)>,
}

impl Closes {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic aborts the process")
    }

    /// Readable when there is news.
    pub(super) fn source(&self) -> Option<Arc<OwnedFd>> {
        self.state().inotify.clone()
    }

    pub(crate) fn watch(
        &self,
        image: &Weak<ImageFiles>,
        files: [&File; 2],
        path: &Path,
    ) -> Watches {
        let mut state = self.state();
        // An earlier closing of the same files must not count against the new ones.
        state.read_events();
        files.map(|file| match state.add_watch(file) {
            Ok(watch) => {
                state.watches.insert(watch, Watch { image: image.clone(), own: None });
                Some(watch)
            }
            Err(cause) => {
                if !std::mem::replace(&mut state.has_warned, true) {
                    warn!(
                        "{}: another process's writes to it, and perhaps to the images that are opened \
                         after it, will be found only by their times and checksums, since inotify \
                         failed (see the sysctls in fs.inotify): {cause}",
                        path.display()
                    );
                }
                None
            }
        })
    }

    /// Runs `close`, which closes the files that `are_reported` names.
    pub(crate) fn own(&self, watches: Watches, are_reported: [bool; 2], close: impl FnOnce()) {
        let mut state = self.state();
        // The kernel merges an event with an equal one before it, so none may wait on either side.
        state.read_events();
        close();
        for (watch, is_reported) in watches.into_iter().zip(are_reported) {
            if let Some(watch) =
                watch.filter(|_| is_reported).and_then(|it| state.watches.get_mut(&it))
            {
                watch.own = Some((watch.own_closes() + 1, Instant::now()));
            }
        }
        state.read_events();
    }

    pub(super) fn take_foreign(&self) -> Vec<Weak<ImageFiles>> {
        let mut state = self.state();
        state.read_events();
        std::mem::take(&mut state.foreign).into_values().collect()
    }

    /// For an image that has been dropped. A file that was opened again has the same watch, and keeps it.
    pub(super) fn forget(&self, watches: Watches) {
        let state = &mut *self.state();
        for watch in watches.into_iter().flatten() {
            if let Some(inotify) = &state.inotify
                && state.watches.get(&watch).is_some_and(|it| it.image.strong_count() == 0)
            {
                state.watches.remove(&watch);
                _ = inotify::remove_watch(inotify, watch);
            }
        }
    }
}

impl Watch {
    fn own_closes(&self) -> u32 {
        self.own.filter(|(_, at)| at.elapsed() < OWN_CLOSE_DELAY_MAX).map_or(0, |(count, _)| count)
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

    fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut reader = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = reader.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.foreign.extend(self.watches.iter().map(|(&id, it)| (id, it.image.clone())));
            } else if event.events().contains(ReadFlags::CLOSE_WRITE)
                && let Some(watch) = self.watches.get_mut(&event.wd())
            {
                match (watch.own_closes(), &mut watch.own) {
                    (1.., Some((count, _))) => *count -= 1,
                    _ => _ = self.foreign.insert(event.wd(), watch.image.clone()),
                }
            }
        }
    }
}
