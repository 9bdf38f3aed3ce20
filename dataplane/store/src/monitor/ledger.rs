//! What a directory's image files use and are promised, kept up to date without listing them each time.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::ROUND_IMAGES;

/// Only another process's doings need a new listing, so a long one is seldom repeated.
const LISTING_LIFE_PER_IMAGE: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(super) struct Ledger {
    /// By file name: the bytes that are allocated, and the length.
    images: HashMap<OsString, [u64; 2]>,
    /// Wide, since another program's sparse files may have any length.
    totals: [u128; 2],
    listed_at: Option<Instant>,
}

impl Ledger {
    /// What the images use, and what they are promised.
    pub(super) fn totals(&self) -> [u64; 2] {
        self.totals.map(|bytes| bytes.try_into().unwrap_or(u64::MAX))
    }

    /// `None` for an image that is gone.
    pub(super) fn note(&mut self, image: &Path, status: Option<&Metadata>) {
        let Some(name) = image.file_name() else { return };
        let new = status.filter(|it| it.is_file()).map(|it| [it.blocks() * 512, it.len()]);
        let old = match new {
            Some(new) => self.images.insert(name.into(), new),
            None => self.images.remove(name),
        };
        for (index, total) in self.totals.iter_mut().enumerate() {
            let [old, new] = [old, new].map(|bytes| u128::from(bytes.unwrap_or_default()[index]));
            *total = *total - old + new;
        }
    }

    /// Lists the directory again, unless that takes long and has been done lately.
    pub(super) fn refresh(&mut self, directory: &Path) -> io::Result<()> {
        let life = LISTING_LIFE_PER_IMAGE * self.images.len().saturating_sub(ROUND_IMAGES) as u32;
        if self.listed_at.is_some_and(|at| at.elapsed() < life) {
            return Ok(());
        }
        let entries = fs::read_dir(directory)?.flatten();
        *self = Self { listed_at: Some(Instant::now()), ..Self::default() };
        for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().ends_with(b".img"))
        {
            let path = entry.path();
            self.note(&path, fs::metadata(&path).ok().as_ref());
        }
        Ok(())
    }
}
