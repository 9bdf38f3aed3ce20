//! The format of `relay.journal`, which has the changes that were saved since `relay.json` was written.
//!
//! Its first line has its number, by which `relay.json` names it. Each further line is one save: a
//! checksum, a space and JSON. An empty record follows the last save once that is durable, so that
//! damage to that save does not pass for a write that a crash cut short. The next save overwrites it.

use anyhow::{Context, Result, ensure};
use tercet_protocol::checksum;

pub(super) const JOURNAL_NAME: &str = "relay.journal";
const MAGIC: &str = "tercet relay journal ";

pub(super) struct Journal<'a> {
    pub number: u64,
    lines: &'a [u8],
}

/// It covers the journal's number too, so that no line of an earlier journal counts.
fn prefix(number: u64, record: &[u8]) -> String {
    format!("{:08x} ", checksum(record) ^ checksum(&number.to_le_bytes()))
}

pub(super) fn line(number: u64, record: &[u8]) -> Vec<u8> {
    [prefix(number, record).as_bytes(), record, b"\n"].concat()
}

pub(super) fn header(number: u64) -> Vec<u8> {
    line(0, format!("{MAGIC}{number}").as_bytes())
}

fn record_in(number: u64, line: &[u8]) -> Option<&[u8]> {
    let (start, record) = line.strip_suffix(b"\n")?.split_at_checked("00000000 ".len())?;
    (start == prefix(number, record).as_bytes()).then_some(record)
}

fn lines_of(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|&byte| byte == b'\n')
}

impl<'a> Journal<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Result<Self> {
        let first = lines_of(bytes).next().unwrap_or_default();
        let number =
            || str::from_utf8(record_in(0, first)?).ok()?.strip_prefix(MAGIC)?.parse().ok();
        let number = number().context("its first line is not that of a journal")?;
        Ok(Self { number, lines: &bytes[first.len()..] })
    }

    /// Leaves out a last one that is torn, which nobody was told had been saved.
    pub(super) fn records(&self) -> Result<Vec<&'a [u8]>> {
        let mut lines = lines_of(self.lines).map(|line| record_in(self.number, line));
        let mut records: Vec<_> = lines.by_ref().map_while(|record| record).collect();
        ensure!(lines.all(|it| it.is_none()), "line {} fails its checksum", records.len() + 2);
        records.retain(|record| !record.is_empty());
        Ok(records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(bytes: &[u8]) -> Result<usize> {
        Ok(Journal::parse(bytes)?.records()?.len())
    }

    #[test]
    fn a_save_that_is_torn_anywhere_is_left_out() {
        let (saved, next) = ([header(7), line(7, b"first")].concat(), line(7, b"the second one"));
        for place in 1..next.len() {
            // What the save was to overwrite, and what a file system shows of blocks that it never wrote.
            let mut old = line(7, b"");
            old.resize(next.len(), 0);
            let (head, tail) = next.split_at(place);
            for torn in [head, &[head, &old[place..]].concat(), &[&old[..place], tail].concat()] {
                let expected = if torn == next { 2 } else { 1 };
                assert_eq!(count(&[&saved, torn].concat()).unwrap(), expected, "{place}");
            }
        }
        assert_eq!(count(&[saved, line(6, b"of an earlier journal")].concat()).unwrap(), 1);
    }

    #[test]
    fn damage_to_any_save_that_was_durable_is_refused() {
        let saved = [header(7), line(7, b"first"), line(7, b"second")].concat();
        for place in 0..saved.len() - 1 {
            let mut bytes = [&saved[..], &line(7, b"")].concat();
            assert_eq!(count(&bytes).unwrap(), 2);
            bytes[place] ^= 1;
            assert!(count(&bytes).is_err(), "{place}");
        }
    }
}
