//! Log lines and events for bad blocks, full disks and replicas that need a check.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use tercet_protocol::{Cause, CheckReason, Mismatch, Outcome, Rank, ReplicaState};
use tracing::{error, info, warn};

use super::Term;
use super::links::Link;
use crate::config::Size;
use crate::log::events::Entry;
use crate::support::word;

/// The first finding of a kind is reported at once, and later ones summed over this long.
const SUM_OVER: Duration = Duration::from_secs(5);
const RANGES_NAMED_MAX: usize = 4;

/// What the event log has last heard of one link.
#[derive(Clone, Copy, Default)]
pub(super) struct Reported {
    is_full: bool,
    needs_check: Option<CheckReason>,
    pub went_back: bool,
    has_forked: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Bad { replica: String, fate: &'static str },
    Lost,
}

#[derive(Default)]
struct Sum {
    bytes: u64,
    /// The first few ranges.
    ranges: Vec<Range<u64>>,
}

impl Sum {
    fn add(&mut self, bytes: Range<u64>) {
        self.bytes += bytes.end - bytes.start;
        if let Some(before) = self.ranges.iter_mut().find(|range| range.end == bytes.start) {
            before.end = bytes.end;
        } else if self.ranges.len() < RANGES_NAMED_MAX {
            self.ranges.push(bytes);
        }
    }

    fn describe(&self) -> String {
        let length = |range: &Range<u64>| range.end - range.start;
        let named =
            self.ranges.iter().map(|range| format!("{} bytes at {}", length(range), range.start));
        let rest = self.bytes - self.ranges.iter().map(length).sum::<u64>();
        let rest = (rest > 0).then(|| format!("and {} more", Size(rest)));
        named.chain(rest).collect::<Vec<_>>().join(", ")
    }
}

/// One volume's findings that wait, each with when its kind was last reported.
#[derive(Default)]
pub(super) struct BadBlocks(RefCell<BTreeMap<Kind, (Instant, Sum)>>);

impl BadBlocks {
    /// Returns what is to be reported at once.
    fn add(&self, kind: Kind, bytes: Range<u64>, now: Instant) -> Option<(Kind, Sum)> {
        let (mut kinds, mut first) = (self.0.borrow_mut(), Sum::default());
        if let Some((_, sum)) = kinds.get_mut(&kind) {
            sum.add(bytes);
            return None;
        }
        kinds.insert(kind.clone(), (now, Sum::default()));
        first.add(bytes);
        Some((kind, first))
    }

    fn release(&self, now: Instant) -> Vec<(Kind, Sum)> {
        let mut released = Vec::new();
        self.0.borrow_mut().retain(|kind, (reported_at, sum)| {
            if now < *reported_at + SUM_OVER {
                return true;
            }
            let goes_on = sum.bytes > 0;
            released.extend(goes_on.then(|| (kind.clone(), std::mem::take(sum))));
            *reported_at = now;
            goes_on
        });
        released
    }
}

fn report(term: &Term, (kind, sum): (Kind, Sum)) {
    let (name, ranges) = (term.name(), sum.describe());
    match kind {
        Kind::Bad { replica, fate } => {
            let cause = format!("{ranges}: {fate}");
            warn!("{name}: replica {replica} has bad blocks: {cause}");
            let entry = term.entry(None, "bad-block", Some(cause));
            term.log().record(Entry { replica: Some(replica), ..entry });
        }
        Kind::Lost => {
            let cause = format!("{ranges}: no reachable replica has a good copy, so reads fail");
            error!("{name}: data is lost: {cause}");
            term.record_event(None, "data-lost", Some(cause));
        }
    }
}

pub(super) fn note_mismatch(term: &Term, mismatch: Mismatch, replicas: &[String]) {
    let fate = match mismatch.outcome {
        Outcome::Mended => "mended",
        Outcome::Differs => "still bad",
        Outcome::NoMajority => "no good copy",
    };
    let bad = replicas.iter().map(|replica| Kind::Bad { replica: replica.clone(), fate });
    let bytes = mismatch.offset..mismatch.offset + u64::from(mismatch.length);
    for kind in bad.chain((mismatch.outcome == Outcome::NoMajority).then_some(Kind::Lost)) {
        if let Some(first) = term.bad_blocks.add(kind, bytes.clone(), Instant::now()) {
            report(term, first);
        }
    }
}

/// Reports the sums for as long as the term lasts.
pub(super) async fn report_sums(term: Rc<Term>) -> Result<()> {
    loop {
        term.until(|| !term.bad_blocks.0.borrow().is_empty()).await;
        tokio::time::sleep(SUM_OVER / 5).await;
        let released = term.bad_blocks.release(Instant::now());
        released.into_iter().for_each(|sum| report(&term, sum));
    }
}

/// Reports the findings that still wait, as the term ends.
pub(super) fn report_last_sums(term: &Term) {
    let released = term.bad_blocks.release(Instant::now() + SUM_OVER);
    released.into_iter().for_each(|sum| report(term, sum));
}

pub(super) fn note_rollback(term: &Term, link: &Link, rank: Rank, reached: Rank) {
    link.reported.update(|reported| Reported { went_back: true, ..reported });
    link.rollbacks.update(|count| count + 1);
    let cause = format!(
        "it has {rank}, but had reached {reached}, as after a restored snapshot; it does not count \
         until it is repaired"
    );
    error!("{}: replica {} went back in time: {cause}", term.name(), link.address);
    term.record_event(Some(&link.address), "went-back", Some(cause));
}

/// The relay hangs up on it at each try, which is no news. The log has the reason already.
pub(super) fn note_fork(term: &Term, link: &Link, cause: &Cause) {
    if !link.reported.replace(Reported { has_forked: true, ..link.reported.get() }).has_forked {
        term.record_event(Some(&link.address), "fork", Some(cause.to_string()));
    }
}

/// Call when the link's status may have changed.
pub(super) fn note_condition(term: &Term, link: &Link) {
    let Some(status) = term.report_of(link) else { return };
    let (before, name, address) = (link.reported.get(), term.name(), &link.address);
    // Only a current replica is sure to have told its condition since it connected.
    let now = if status.state == ReplicaState::Current {
        Reported { is_full: status.is_full, needs_check: status.needs_check, ..Reported::default() }
    } else {
        Reported { is_full: before.is_full || status.is_full, ..before }
    };
    link.reported.set(now);
    if now.is_full != before.is_full {
        let (event, text) = if now.is_full {
            (
                "disk-full",
                "its disk is full; trim, delete a volume or a snapshot, or enlarge the disk",
            )
        } else {
            ("disk-has-room", "its disk has room again")
        };
        let line = format!("{name}: replica {address}: {text}");
        if now.is_full {
            term.log().warn(line)
        } else {
            term.log().info(line)
        }
        term.log().record_change("space", term.entry(Some(address), event, Some(text.into())));
    }
    if let Some(reason) = now.needs_check.filter(|_| now.needs_check != before.needs_check) {
        link.image_changes.update(|count| count + u64::from(reason == CheckReason::Changed));
        let why = match reason {
            CheckReason::Damaged => "it has many bad blocks",
            CheckReason::Changed => "something else may have written to its image",
            CheckReason::Unread => "it has rejoined after a crash without rereading its data",
            CheckReason::Unsummed => "its data has no checksums yet",
        };
        let line = format!("{name}: replica {address} needs a check: {why}");
        if term.log().admits(&line) {
            if matches!(reason, CheckReason::Unread | CheckReason::Unsummed) {
                info!("{line}")
            } else {
                warn!("{line}")
            }
        }
        let cause = format!("{}: {why}", word(reason));
        term.log().record_change("check", term.entry(Some(address), "check-needed", Some(cause)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_becomes_one_report_a_period_that_adds_up() {
        let (blocks, start) = (BadBlocks::default(), Instant::now());
        let add = |index: u64| blocks.add(Kind::Lost, index * 4096..(index + 1) * 4096, start);
        let texts = |sums: Vec<(Kind, Sum)>| -> Vec<_> {
            sums.iter().map(|(_, sum)| sum.describe()).collect()
        };
        let indexes = [0, 1, 2].into_iter().chain((2..261).map(|index| index * 2));
        assert_eq!(texts(indexes.filter_map(add).collect()), ["4096 bytes at 0"]);
        assert!(blocks.release(start).is_empty());
        assert_eq!(
            texts(blocks.release(start + SUM_OVER)),
            ["8192 bytes at 4096, 4096 bytes at 16384, 4096 bytes at 24576, 4096 bytes at 32768, \
              and 1.0 MiB more"]
        );
        assert!(blocks.release(start + SUM_OVER * 2).is_empty() && add(0).is_some());
    }
}
