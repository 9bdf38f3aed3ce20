//! An image's files, which are closed while nobody needs them and opened again off the core.
//!
//! While they are closed the replica does not change the image, and has nothing in it that is not
//! synced. So no error of a writeback can be missed, and any change is another process's.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, RwLock, Weak};
use std::time::SystemTime;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;
use tercet_memory::SharedMap;

use super::{Files, ImageState, OpenImages};
use crate::disk::UNREACHABLE;
use crate::file_system::mapping_keeps_lock;
use crate::monitor::{Closes, Watches};
use crate::paths::Paths;

// The places of the files in each list of four.
const IMAGE: usize = 0;
const METADATA: usize = 1;
const SUMS: usize = 2;
const LOG: usize = 3;

/// Tells a file from any other. A closed file's inode number may be reused, but not its time of birth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Identity(u64, u64, Option<SystemTime>);

impl Identity {
    /// A device's node may be made anew.
    fn of(status: &Metadata) -> Self {
        match status.is_file() {
            true => Self(status.dev(), status.ino(), status.created().ok()),
            false => Self(status.rdev(), 0, None),
        }
    }
}

/// Which files are no longer at their paths.
#[derive(Debug)]
pub(crate) struct Gone {
    pub image: bool,
    pub metadata: bool,
    pub sums: bool,
    pub log: bool,
}

#[derive(Debug)]
pub(crate) struct ImageFiles {
    /// The files stay open while anybody else holds them.
    files: RwLock<Option<Arc<Files>>>,
    identities: [Identity; 4],
    /// How to open each file again. Unset for an image whose files never close.
    flags: OnceLock<[OFlags; 4]>,
    was_used: AtomicBool,
    has_reopened: AtomicBool,
    pub paths: Paths,
    pub watches: Watches,
    closes: Arc<Closes>,
    open_images: Arc<OpenImages>,
    this: Weak<Self>,
    state: Arc<ImageState>,
}

impl Deref for ImageFiles {
    type Target = ImageState;

    fn deref(&self) -> &ImageState {
        &self.state
    }
}

fn each_of(files: &Files) -> io::Result<[&File; 4]> {
    Ok([&files.image, &files.metadata, &files.sums, files.log()?])
}

impl ImageFiles {
    /// Starts to watch for other processes that close the files.
    pub(crate) fn new(
        files: &Arc<Files>,
        paths: Paths,
        closes: Arc<Closes>,
        open_images: Arc<OpenImages>,
    ) -> io::Result<Arc<Self>> {
        let [image, metadata, sums, log] =
            each_of(files)?.map(|file| file.metadata().map(|status| Identity::of(&status)));
        let identities = [image?, metadata?, sums?, log?];
        Ok(Arc::new_cyclic(|this| Self {
            watches: closes.watch(this, [&files.image, &files.sums], &paths.image),
            files: Some(files.clone()).into(),
            identities,
            flags: OnceLock::new(),
            was_used: true.into(),
            has_reopened: false.into(),
            paths,
            closes,
            open_images,
            this: this.clone(),
            state: files.state.clone(),
        }))
    }

    /// Lets the files close from now on, where that loses no guard. `mapping` is the image's, if it has one.
    pub(super) fn allow_closing(
        &self,
        files: &Files,
        mapping: Option<SharedMap>,
    ) -> io::Result<()> {
        // tmpfs does not reuse inode numbers.
        let has_births = self.is_in_memory || self.identities.iter().all(|it| it.2.is_some());
        if self.device.is_some() || !has_births || !mapping_keeps_lock(&files.image) {
            return Ok(());
        }
        let mapping = mapping.map_or_else(|| SharedMap::new(&files.image, 1), Ok)?;
        *self.mapping.lock().expect("a panic aborts the process") = Some(mapping);
        // Each later descriptor needs a lock too, for the writes that a kill leaves in the kernel. A
        // shared one still keeps out every tercet, since each begins with an exclusive one.
        files.image.try_lock_shared()?;
        files.log()?.try_lock_shared()?;
        let [image, metadata, sums, log] = each_of(files)?.map(fcntl_getfl);
        let kept = OFlags::DIRECT | OFlags::NOATIME | OFlags::DSYNC;
        _ = self.flags.set([image?, metadata?, sums?, log?].map(|flags| flags & kept));
        self.open_images.add(self.this.clone());
        Ok(())
    }

    fn paths(&self) -> [&Path; 4] {
        let Paths { image, metadata, sums, log, .. } = &self.paths;
        [image, metadata, sums, log].map(|path| path.as_path())
    }

    /// Also returns the status of the image, if that is in its place.
    pub(crate) fn find_gone(&self) -> (Gone, Option<Metadata>) {
        let found = self.paths().map(fs::metadata);
        let [image, metadata, sums, log] = std::array::from_fn(|index| match &found[index] {
            Ok(status) => Identity::of(status) != self.identities[index],
            Err(cause) => is_absence(cause),
        });
        let [status, ..] = found;
        // udev takes a device's names away for a moment when it looks at the device again.
        let is_renaming = self.device.is_some() && status.is_err() && self.paths.image.is_symlink();
        let gone = Gone { image: image && !is_renaming, metadata, sums, log };
        (gone, status.ok().filter(|_| !image))
    }

    /// False while the files are being opened or closed.
    pub(crate) fn is_closed(&self) -> bool {
        self.files.try_read().is_ok_and(|files| files.is_none())
    }

    /// The files, if they are open. It never waits, and does not count as a use.
    pub(crate) fn peek(&self) -> Option<Arc<Files>> {
        self.files.try_read().ok()?.clone()
    }

    /// The files, if they are open. It never waits, so a core may call it.
    pub(super) fn try_open(&self) -> Option<Arc<Files>> {
        self.was_used.store(true, Ordering::Relaxed);
        self.peek()
    }

    /// Whether anybody holds the files, or has asked for them since the last call.
    pub(crate) fn take_use(&self) -> bool {
        let is_held = self.peek().is_some_and(|files| Arc::strong_count(&files) > 2);
        self.was_used.swap(false, Ordering::Relaxed) || is_held
    }

    /// The files, opened again if need be. An error has the kind [`UNREACHABLE`].
    pub(crate) fn open(&self) -> io::Result<Arc<Files>> {
        if let Some(files) = self.try_open() {
            return Ok(files);
        }
        self.open_images.make_way();
        let mut place = self.files.write().expect("a panic aborts the process");
        if let Some(files) = &*place {
            return Ok(files.clone());
        }
        let files = Arc::new(self.reopen()?);
        self.has_reopened.store(true, Ordering::Relaxed);
        if !files.restore_length() && self.mtime.has_changed_since_close(&files.image) {
            files.count_foreign_change();
        }
        *place = Some(files.clone());
        drop(place);
        self.open_images.add(self.this.clone());
        Ok(files)
    }

    fn reopen(&self) -> io::Result<Files> {
        let mut found = [const { None }; 4];
        for index in [METADATA, LOG, SUMS, IMAGE] {
            let mut result = self.reopen_one(index, &mut found[index]);
            let lacks_descriptors = |cause: &io::Error| {
                matches!(Errno::from_io_error(cause), Some(Errno::MFILE | Errno::NFILE))
            };
            if result.as_ref().is_err_and(lacks_descriptors) && self.open_images.close_some() {
                result = self.reopen_one(index, &mut found[index]);
            }
            match result {
                // Checkpoints do the work of a log that is gone.
                Err(cause) if index == LOG && is_absence(&cause) => {}
                Err(cause) => {
                    let [image, _, sums, _] = found;
                    let are_open = [image.is_some(), sums.is_some()];
                    self.closes.own(self.watches, are_open, || drop((image, sums)));
                    let path = self.paths()[index].display();
                    return Err(io::Error::new(UNREACHABLE, format!("{path}: {cause}")));
                }
                Ok(()) => {}
            }
        }
        let [Some(image), Some(metadata), Some(sums), log] = found else {
            unreachable!("only the log may be lacking");
        };
        Ok(Files::new([image, metadata, sums], log, self.state.clone()))
    }

    /// Fills `place` only with the very file that was closed, and does so even if it cannot lock that.
    fn reopen_one(&self, index: usize, place: &mut Option<File>) -> io::Result<()> {
        let flags = self.flags.get().expect("the files have been closed")[index];
        let open = |flags: OFlags| {
            let mut options = OpenOptions::new();
            options.read(true).write(true).custom_flags(flags.bits().cast_signed());
            options.open(self.paths()[index])
        };
        let file = match open(flags) {
            // Only a file's owner may ask for that.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                open(flags - OFlags::NOATIME)
            }
            result => result,
        }?;
        if Identity::of(&file.metadata()?) != self.identities[index] {
            return Err(io::Error::new(ErrorKind::NotFound, "another file has taken its place"));
        }
        let file = place.insert(file);
        if index == IMAGE || index == LOG {
            file.try_lock_shared()?;
        }
        Ok(())
    }

    /// Closes the files unless they are needed, and returns whether it has. Without `may_sync`, it
    /// leaves them open until the store has synced the image.
    pub(crate) fn close(&self, may_sync: bool) -> bool {
        let Ok(mut place) = self.files.try_write() else { return false };
        let is_free = |files: &mut Arc<Files>| {
            Arc::get_mut(files).is_some_and(|files| self.prepare_closing(files, may_sync))
        };
        let Some(files) = place.take_if(is_free) else { return false };
        // The image's first descriptor lives on in the mapping, so inotify does not report it.
        let are_reported = [self.has_reopened.load(Ordering::Relaxed), true];
        self.closes.own(self.watches, are_reported, || drop(files));
        drop(place);
        self.release_pages();
        true
    }

    fn prepare_closing(&self, files: &Files, may_sync: bool) -> bool {
        let needs_sync = !self.is_in_memory && self.is_unsynced.load(Ordering::Relaxed);
        let mut failed_sync = self.failed_sync.lock().expect("a panic aborts the process");
        if self.flags.get().is_none() || failed_sync.is_some() || (needs_sync && !may_sync) {
            return false;
        }
        // The descriptor may be the only way left to a file that has been removed.
        let (gone, _) = self.find_gone();
        if gone.image || gone.metadata || gone.sums {
            return false;
        }
        if needs_sync {
            self.note_closing_sync(true);
            if let Err(cause) = files.image.sync_data() {
                *failed_sync = Some(cause);
                return false;
            }
            self.note_closing_sync(false);
        }
        self.mtime.settle(&files.image)
    }
}

fn is_absence(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}
