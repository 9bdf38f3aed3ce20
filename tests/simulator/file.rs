//! A file of sectors behind a page cache, which behaves as badly as Linux's may.

#[derive(Clone)]
pub(crate) struct File<T> {
    pub cached: Vec<T>,
    pub durable: Vec<T>,
    /// The writes that no sync has covered, oldest first.
    unsynced: Vec<(usize, T)>,
}

impl<T: Clone + Default> File<T> {
    pub(crate) fn new(sectors: usize) -> Self {
        let blank = vec![T::default(); sectors];
        Self { cached: blank.clone(), durable: blank, unsynced: Vec::new() }
    }

    pub(crate) fn extend_to(&mut self, sectors: usize) {
        for copy in [&mut self.cached, &mut self.durable] {
            copy.resize(sectors.max(copy.len()), T::default());
        }
    }

    pub(crate) fn write(&mut self, sector: usize, content: T) {
        self.cached[sector] = content.clone();
        self.unsynced.push((sector, content));
    }

    /// Changes the medium and the cache alike, behind the process's back.
    pub(crate) fn overwrite(&mut self, sector: usize, content: T) {
        (self.cached[sector], self.durable[sector]) = (content.clone(), content);
    }

    pub(crate) fn unsynced_writes(&self) -> usize {
        self.unsynced.len()
    }

    /// The oldest `count` writes count as clean from now on, whether or not they have landed.
    pub(crate) fn write_back(&mut self, count: usize, mut lands: impl FnMut() -> bool) {
        for (sector, content) in self.unsynced.drain(..count) {
            if lands() {
                self.durable[sector] = content;
            }
        }
    }

    pub(crate) fn write_back_all(&mut self, lands: impl FnMut() -> bool) {
        self.write_back(self.unsynced.len(), lands);
    }

    pub(crate) fn drop_clean_pages(&mut self) {
        self.cached.clone_from(&self.durable);
        for (sector, content) in &self.unsynced {
            self.cached[*sector] = content.clone();
        }
    }
}
