//! Keeps a volume or a replica that changes state without pause from pushing all else out of the journal.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::journal::Entry;
use crate::node::Node;

const PERIOD: Duration = Duration::from_secs(30);
const CHANGES_MAX: u32 = 20;

/// What changes, of which volume, and perhaps of which of its replicas.
type Subject = (&'static str, Option<String>, Option<String>);

struct Period {
    began: Instant,
    changes: u32,
    /// The last that was held back, so that the journal never ends in a state that is over.
    held: Option<Entry>,
}

#[derive(Default)]
pub(crate) struct Flapping(HashMap<Subject, Period>);

impl Flapping {
    fn admit(&mut self, topic: &'static str, entry: Entry, now: Instant) -> Option<Entry> {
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
    fn release(&mut self, now: Instant) -> Vec<Entry> {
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

impl Node {
    pub(crate) fn record_state(&self, entry: Entry) {
        self.record_change("state", entry);
    }

    /// Each topic has its own allowance, and its own last entry.
    pub(crate) fn record_change(&self, topic: &'static str, entry: Entry) {
        if let Some(entry) = self.flapping.borrow_mut().admit(topic, entry, Instant::now()) {
            self.journal.record(entry);
        }
    }

    /// As the process stops.
    pub(crate) fn record_held_states(&self) {
        self.release_states(Instant::now() + PERIOD);
    }

    fn release_states(&self, now: Instant) {
        self.flapping
            .borrow_mut()
            .release(now)
            .into_iter()
            .for_each(|entry| self.journal.record(entry));
    }
}

pub(crate) async fn release_periodically(node: Rc<Node>) -> Result<()> {
    loop {
        tokio::time::sleep(PERIOD / 10).await;
        node.release_states(Instant::now());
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
