//! A replica's two files, and the calls on them that block.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};

use crate::live::LivePage;
use crate::{Batch, Medium, Note};

#[derive(Debug)]
pub(crate) struct Files {
    pub image: File,
    pub metadata: File,
}

impl Files {
    /// Linux marks a page clean when its writeback fails, and goes on serving it from the cache.
    pub(super) fn sync_and_drop_cache(&self) -> io::Result<()> {
        let results = [&self.image, &self.metadata].map(|file| {
            let synced = file.sync_data();
            synced.and(fadvise(file, 0, None, Advice::DontNeed).map_err(Into::into))
        });
        results.into_iter().collect()
    }
}

pub(crate) fn write_durably(file: &File, batch: &Batch) -> io::Result<()> {
    batch.pieces().try_for_each(|(offset, bytes)| file.write_all_at(bytes, offset))?;
    file.sync_data()
}

/// Zeros past the end.
pub(crate) fn read_padded(file: &File, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
    let available = file.metadata()?.len().saturating_sub(offset).min(bytes.len() as u64);
    let (inside, beyond) = bytes.split_at_mut(available as usize);
    beyond.fill(0);
    file.read_exact_at(inside, offset)
}

pub(crate) struct FileMedium {
    pub files: Files,
    pub page: Option<LivePage>,
}

impl Medium for FileMedium {
    fn read_metadata(&mut self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        read_padded(&self.files.metadata, offset, bytes)
    }

    fn write_metadata(&mut self, batch: &Batch) -> io::Result<()> {
        write_durably(&self.files.metadata, batch)
    }

    fn sync_and_drop_cache(&mut self) -> io::Result<()> {
        self.files.sync_and_drop_cache()
    }

    fn inherited_note(&mut self) -> Option<Note> {
        self.page.as_ref()?.inherited()
    }

    fn note(&mut self, note: Note) {
        self.page.iter().for_each(|page| page.claim(note));
    }
}
