//! For `--verify`: which write each part of the span must hold.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use tercet_client::SECTOR_BYTES;
use tercet_control::config::Size;

use super::content::{self, scramble};

/// A gibibyte of memory.
const UNITS_MAX: u64 = 1 << 28;
const IN_FLIGHT: u32 = 1 << 31;
const UNWRITTEN: u32 = 0;

pub(super) struct WriteHistory {
    unit_bytes: u64,
    /// How often each unit has been written.
    versions: Vec<u32>,
    /// So that an earlier benchmark's data never passes.
    seed: u64,
}

impl WriteHistory {
    /// Every offset and length is a multiple of `unit_bytes`, a power of two.
    pub(super) fn new(span: u64, unit_bytes: u64) -> Result<Self> {
        ensure!(
            span / unit_bytes <= UNITS_MAX,
            "with this --bs, --verify keeps track of {} at most; give a smaller --span",
            Size(UNITS_MAX * unit_bytes)
        );
        let versions = vec![UNWRITTEN; (span / unit_bytes) as usize];
        Ok(Self { unit_bytes, versions, seed: fastrand::u64(..) })
    }

    fn units(&self, offset: u64, length: usize) -> Range<usize> {
        (offset / self.unit_bytes) as usize..((offset + length as u64) / self.unit_bytes) as usize
    }

    /// Requests in flight together take effect in any order, so they must not overlap.
    pub(super) fn is_in_flight(&self, offset: u64) -> bool {
        self.versions[(offset / self.unit_bytes) as usize] & IN_FLIGHT != 0
    }

    pub(super) fn set_in_flight(&mut self, offset: u64, is_in_flight: bool) {
        let version = &mut self.versions[(offset / self.unit_bytes) as usize];
        *version = *version & !IN_FLIGHT | if is_in_flight { IN_FLIGHT } else { 0 };
    }

    pub(super) fn has_written(&self, offset: u64, length: usize) -> bool {
        self.versions[self.units(offset, length)].iter().any(|&version| version != UNWRITTEN)
    }

    fn key(&self, offset: u64) -> Option<u64> {
        let version = self.versions[(offset / self.unit_bytes) as usize] & !IN_FLIGHT;
        (version != UNWRITTEN).then(|| scramble(scramble(self.seed ^ offset) ^ u64::from(version)))
    }

    /// Fills `bytes` with the next version of what lies there.
    pub(super) fn write(&mut self, offset: u64, bytes: &mut [u8]) {
        let units = self.units(offset, bytes.len());
        self.versions[units]
            .iter_mut()
            .for_each(|version| *version = *version % (IN_FLIGHT - 1) + 1);
        let mut keys = (offset..).step_by(SECTOR_BYTES).map(|offset| self.key(offset));
        content::fill(bytes, || keys.next().flatten().expect("it has a version now"));
    }

    pub(super) fn check(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        for (offset, found) in (offset..).step_by(SECTOR_BYTES).zip(bytes.as_chunks().0) {
            if self.key(offset).is_some_and(|key| *found != content::sector(key)) {
                let what = match content::find_foreign(found) {
                    _ if *found == [0; SECTOR_BYTES] => "zeros",
                    None => "another write of a benchmark",
                    Some(_) => "data that no benchmark wrote",
                };
                bail!(
                    "verify failed: the sector at byte {offset} holds {what}, not what was last written there; \
                     is another client writing?"
                );
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_write_in_its_own_place_passes() {
        let mut history = WriteHistory::new(4096, 1024).unwrap();
        let [old, new, elsewhere] = [0, 0, 1024].map(|offset| {
            let mut bytes = [0; 1024];
            history.write(offset, &mut bytes);
            bytes
        });
        history.set_in_flight(0, true);
        history.check(0, &new).unwrap();
        let torn = [&new[..512], &old[512..]].concat();
        for wrong in [&old[..], &elsewhere, &torn, &[0; 1024]] {
            history.check(0, wrong).unwrap_err();
        }
        WriteHistory::new(4096, 1024).unwrap().check(0, &old).unwrap();
    }
}
