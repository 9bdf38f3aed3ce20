//! Keeps a volume or a replica that changes state without pause from pushing all else out of the event log.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::events::Entry;

pub(super) const PERIOD: Duration = Duration::from_secs(30);
const CHANGES_MAX: u32 = 20;

/// What changes, of which volume, and perhaps of which of its replicas.
type Subject = (&'static str, Option<String>, Option<String>);

struct Period {
    began: Instant,
    changes: u32,
    /// The last entry that was held back, so that the event log never ends in a state that is over.
    held: Option<Entry>,
}

#[derive(Default)]
pub(crate) struct Flapping(HashMap<Subject, Period>);

impl Flapping {
    pub(super) fn admit(
        &mut self,
        topic: &'static str,
        entry: Entry,
        now: Instant,
    ) -> Option<Entry> {
        let subject = (topic, entry.volume.clone(), entry.replica.clone());
        let period = self.0.entry(subject).or_insert(Period { began: now, changes: 0, held: None });
        period.changes += 1;
        if period.changes <= CHANGES_MAX {
            return Some(entry);
        }
        period.held = Some(entry);
        None
    }

    /// A subject that has flapped goes on with one entry a period, until it is calm for one.
    pub(super) fn release(&mut self, now: Instant) -> Vec<Entry> {
        let mut released = Vec::new();
        self.0.retain(|_, period| {
            if now < period.began + PERIOD {
                return true;
            }
            let Some(mut entry) = period.held.take() else { return false };
            let count =
                format!("the last of {} changes in {PERIOD:?}", period.changes - CHANGES_MAX);
            entry.cause =
                Some(entry.cause.map_or(count.clone(), |cause| format!("{cause} ({count})")));
            released.push(entry);
            (period.began, period.changes) = (now, CHANGES_MAX);
            true
        });
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_becomes_one_entry_a_period_and_ends_in_its_last_state() {
        let (mut flapping, start) = (Flapping::default(), Instant::now());
        let entry = |number: u32| Entry { event: number.to_string(), ..Entry::default() };
        assert_eq!(
            (0..100).filter_map(|number| flapping.admit("", entry(number), start)).count(),
            20
        );
        let other = Entry { volume: Some("other".into()), ..entry(0) };
        assert!(flapping.admit("", other, start).is_some() && flapping.release(start).is_empty());
        let [last] = &flapping.release(start + PERIOD)[..] else { panic!("not one entry") };
        assert_eq!(
            (&*last.event, last.cause.as_deref()),
            ("99", Some("the last of 80 changes in 30s"))
        );
        assert!(flapping.admit("", entry(100), start + PERIOD).is_none());
        assert_eq!([2, 3].map(|periods| flapping.release(start + PERIOD * periods).len()), [1, 0]);
        assert!(flapping.admit("", entry(101), start + PERIOD * 3).is_some());
    }
}
