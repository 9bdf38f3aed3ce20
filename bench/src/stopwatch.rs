//! Nanoseconds, from the processor's own counter.

use std::time::Duration;

pub(crate) struct Stopwatch {
    clock: quanta::Clock,
    start: u64,
}

impl Stopwatch {
    pub(crate) fn start() -> Self {
        let clock = quanta::Clock::new();
        Self { start: clock.raw(), clock }
    }

    pub(crate) fn read(&self) -> u64 {
        self.clock.delta_as_nanos(self.start, self.clock.raw())
    }
}

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
