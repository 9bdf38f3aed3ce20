//! Keeps peers from flooding the log.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_secs(30);
const LINES_MAX: usize = 100;

/// In each period, a line is logged once, and only so many different ones.
pub(crate) struct Throttle(RefCell<(Instant, HashSet<String>)>);

impl Throttle {
    pub(crate) fn new() -> Self {
        Self(RefCell::new((Instant::now(), HashSet::new())))
    }

    pub(crate) fn admits(&self, line: &str) -> bool {
        let (since, logged) = &mut *self.0.borrow_mut();
        if since.elapsed() > PERIOD {
            *since = Instant::now();
            logged.clear();
        }
        logged.len() < LINES_MAX && logged.insert(line.into())
    }
}
