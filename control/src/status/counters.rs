//! What the cores count, as `status` gives it.

use serde::{Deserialize, Serialize};
use tercet_engine::{CoreHandle, Histogram, PollMode};
use tercet_fabric::Counter;
use utoipa::ToSchema;

use super::schema;

/// Totals since the process began. `docs/configuration.md` explains each.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct CoreStatus {
    pub core: usize,
    /// `None` if it is not pinned.
    pub cpu: Option<usize>,
    pub poll: String,
    pub busy_ns: u64,
    pub idle_ns: u64,
    pub sleeping_ns: u64,
    pub sleeps: u64,
    pub longest_turn_ns: u64,
    /// The longest turn of the core's loop within the last 10 to 20 seconds.
    pub recent_longest_turn_ns: u64,
    pub awake: u64,
    pub polls: u64,
    pub completions: u64,
    pub completions_per_poll: f64,
    pub operations: u64,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub bytes_copied: u64,
    pub nvme_commands: u64,
    pub nvme_errors: u64,
    pub damaged_requests: u64,
    pub sends: u64,
    pub doorbells: u64,
    pub signalled_sends: u64,
    pub inline_sends: u64,
    pub stalls: Stalls,
    #[schema(value_type = schema::HardwareCount)]
    pub cycles: HardwareCount,
    #[schema(value_type = schema::HardwareCount)]
    pub instructions: HardwareCount,
    #[schema(value_type = schema::HardwareCount)]
    pub cache_misses: HardwareCount,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Stalls {
    pub credits: u64,
    pub buffers: u64,
    pub send_slots: u64,
    pub window: u64,
    pub caps: u64,
    pub shares: u64,
}

/// A number, or the word "unavailable".
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HardwareCount {
    Unavailable,
    #[serde(untagged)]
    Counted(u64),
}

/// A percentile is at most an eighth too high, and 0 while there is no sample.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Latency {
    pub count: u64,
    pub sum: u64,
    pub p50: u64,
    pub p99: u64,
    pub p999: u64,
    pub max: u64,
    /// The highest value and the count of each that is not empty.
    #[schema(value_type = Vec<Vec<u64>>)]
    pub buckets: Vec<(u64, u64)>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Latencies {
    pub read: Latency,
    pub write: Latency,
    pub flush: Latency,
}

impl Latencies {
    pub fn by_kind(&self) -> [(&'static str, &Latency); 3] {
        [("read", &self.read), ("write", &self.write), ("flush", &self.flush)]
    }
}

impl CoreStatus {
    pub(crate) fn of(core: &CoreHandle) -> Self {
        let (settings, own, fabric) = (core.settings(), core.counters(), core.poller().counters());
        let (traffic, hardware, polls) = (&own.traffic, core.hardware_counts(), own.polls.get());
        let completions = fabric.completions.get() + traffic.nbd_requests.get();
        let counted =
            |count: Option<u64>| count.map_or(HardwareCount::Unavailable, HardwareCount::Counted);
        Self {
            core: settings.number,
            cpu: settings.cpu,
            poll: if settings.poll == PollMode::Busy { "busy" } else { "adaptive" }.into(),
            busy_ns: own.busy_ns.get(),
            idle_ns: own.idle_ns.get(),
            sleeping_ns: own.sleeping_ns.get(),
            sleeps: own.sleeps.get(),
            longest_turn_ns: own.longest_turn_ns.get(),
            recent_longest_turn_ns: own
                .recent_longest_turn_ns
                .iter()
                .map(Counter::get)
                .fold(0, u64::max),
            awake: own.awake.get(),
            polls,
            completions,
            completions_per_poll: completions as f64 / polls.max(1) as f64,
            operations: traffic.operations.get(),
            bytes_read: traffic.bytes_read.get(),
            bytes_written: traffic.bytes_written.get(),
            bytes_copied: traffic.bytes_copied.get(),
            nvme_commands: traffic.nvme_commands.get(),
            nvme_errors: traffic.nvme_errors.get(),
            damaged_requests: traffic.damaged_requests.get(),
            sends: fabric.sends.get(),
            doorbells: fabric.doorbells.get(),
            signalled_sends: fabric.signalled_sends.get(),
            inline_sends: fabric.inline_sends.get(),
            stalls: Stalls {
                credits: fabric.credit_stalls.get(),
                buffers: fabric.buffer_stalls.get() + traffic.buffer_stalls.get(),
                send_slots: fabric.send_slot_stalls.get(),
                window: traffic.window_stalls.get(),
                caps: traffic.cap_stalls.get(),
                shares: traffic.share_stalls.get(),
            },
            cycles: counted(hardware.cycles),
            instructions: counted(hardware.instructions),
            cache_misses: counted(hardware.cache_misses),
        }
    }
}

impl Latency {
    pub(crate) fn of(histogram: &Histogram) -> Self {
        let buckets: Vec<_> = histogram.buckets().collect();
        let (count, max) = (buckets.iter().map(|(_, count)| count).sum(), histogram.max.get());
        let [p50, p99, p999] = [0.5, 0.99, 0.999].map(|share| {
            let mut below = 0;
            let reached = buckets.iter().find(|(_, more)| {
                below += more;
                below as f64 >= share * count as f64
            });
            reached.map_or(0, |&(highest, _)| highest.min(max))
        });
        Self { count, sum: histogram.sum.get(), p50, p99, p999, max, buckets }
    }
}
