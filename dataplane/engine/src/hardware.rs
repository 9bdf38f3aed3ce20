//! The processor's own counters for one thread, where the machine offers them.

use perf_event::events::Hardware;
use perf_event::{Builder, Counter};

/// In user space only, which needs no privilege.
#[derive(Clone, Copy, Debug)]
pub struct HardwareCounts {
    pub cycles: Option<u64>,
    pub instructions: Option<u64>,
    pub cache_misses: Option<u64>,
}

pub(crate) struct HardwareCounters([Option<Counter>; 3]);

impl HardwareCounters {
    pub(crate) fn of_this_thread() -> Self {
        let open = |kind| {
            let mut counter = Builder::new().kind(kind).build().ok()?;
            counter.enable().ok().map(|()| counter)
        };
        Self([Hardware::CPU_CYCLES, Hardware::INSTRUCTIONS, Hardware::CACHE_MISSES].map(open))
    }

    /// From any thread.
    pub(crate) fn read(&mut self) -> HardwareCounts {
        let [cycles, instructions, cache_misses] = self.0.each_mut().map(|counter| {
            let reading = counter.as_mut()?.read_count_and_time().ok()?;
            // With more counters than the processor has, the kernel runs them in turns.
            let scaled = u128::from(reading.count) * u128::from(reading.time_enabled);
            scaled.checked_div(reading.time_running.into()).map(|count| count as u64)
        });
        HardwareCounts { cycles, instructions, cache_misses }
    }
}
