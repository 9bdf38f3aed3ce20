//! Time since a core began, without a system call.

use tercet_protocol::Instant;

pub(crate) struct Clock {
    source: quanta::Clock,
    start: u64,
}

impl Clock {
    pub(crate) fn new() -> Self {
        let source = quanta::Clock::new();
        Self { start: source.raw(), source }
    }

    pub(crate) fn read(&self) -> Instant {
        Instant(self.source.delta_as_nanos(self.start, self.source.raw()))
    }
}
