//! Totals that one core writes and anyone reads, without stopping it.

use crossbeam_queue::ArrayQueue;
use tercet_fabric::Counter;
use tercet_frontend::Traffic;
use tercet_protocol::{Floor, LINKS_MAX, Load, Space};

use crate::SlowRequest;

/// One for each heartbeat with a request, which under load makes a minute.
const SLOWEST_KEPT: usize = 240;

/// On cache lines of their own.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct Counters {
    pub traffic: Traffic,
    /// In turns that did something.
    pub busy_ns: Counter,
    /// In turns that did not.
    pub idle_ns: Counter,
    pub sleeping_ns: Counter,
    pub sleeps: Counter,
    pub longest_turn_ns: Counter,
    /// The longest turn, for the present period of ten seconds and for the one before.
    pub recent_longest_turn_ns: [Counter; 2],
    /// Turns that found a completion.
    pub polls: Counter,
    /// Relays, images and connections that are not parked.
    pub awake: Counter,
}

/// Of one term.
#[derive(Debug)]
pub struct VolumeCounters {
    /// From a request's submission until its answer.
    pub read: Histogram,
    pub write: Histogram,
    pub flush: Histogram,
    pub bytes_read: Counter,
    pub bytes_written: Counter,
    /// For how long some request has waited for a cap.
    pub cap_wait_ns: Counter,
    pub slowest: ArrayQueue<SlowRequest>,
    pub links: [LinkCounters; LINKS_MAX],
}

impl Default for VolumeCounters {
    fn default() -> Self {
        let (read, write, flush, bytes_read, bytes_written, cap_wait_ns, links) =
            Default::default();
        let slowest = ArrayQueue::new(SLOWEST_KEPT);
        Self { read, write, flush, bytes_read, bytes_written, cap_wait_ns, slowest, links }
    }
}

/// What a replica has been asked, and how it has made writes durable.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct ImageCounters {
    load: [Counter; 4],
    pub log_records: Counter,
    pub syncs: Counter,
}

impl ImageCounters {
    #[inline]
    pub(crate) fn publish(&self, Load { reads, writes, bytes_read, bytes_written }: Load) {
        let counts = [reads, writes, bytes_read, bytes_written];
        self.load.iter().zip(counts).for_each(|(counter, count)| counter.set(count));
    }

    pub fn load(&self) -> Load {
        let [reads, writes, bytes_read, bytes_written] = self.load.each_ref().map(Counter::get);
        Load { reads, writes, bytes_read, bytes_written }
    }
}

#[derive(Debug)]
pub struct LinkCounters {
    /// From a write's arrival until the replica has confirmed it.
    pub latency: Histogram,
    /// The two parts of the link's latency: the replica's own time, and the rest.
    pub disk: Histogram,
    pub network: Histogram,
    /// The writes that it was not known to have, at the last heartbeat.
    pub lag_writes: Counter,
    space: [Counter; 4],
    /// A queue, since a rank that was read while it changed could be one that never was.
    floor: ArrayQueue<Floor>,
}

impl Default for LinkCounters {
    fn default() -> Self {
        let (latency, disk, network, lag_writes, space) = Default::default();
        Self { latency, disk, network, lag_writes, space, floor: ArrayQueue::new(1) }
    }
}

impl LinkCounters {
    #[inline]
    pub(crate) fn record(&self, latency_ns: u64, network_ns: u64) {
        let network_ns = network_ns.min(latency_ns);
        self.latency.record(latency_ns);
        self.disk.record(latency_ns - network_ns);
        self.network.record(network_ns);
    }

    pub(crate) fn clear(&self) {
        [&self.latency, &self.disk, &self.network].into_iter().for_each(Histogram::clear);
    }

    pub(crate) fn publish(
        &self,
        Space { used, promised, free, capacity }: Space,
        floor: Option<Floor>,
    ) {
        self.space
            .iter()
            .zip([used, promised, free, capacity])
            .for_each(|(counter, bytes)| counter.set(bytes));
        if let Some(floor) = floor {
            self.floor.force_push(floor);
        }
    }

    /// As the replica last said. All 0 until it has.
    pub fn space(&self) -> Space {
        let [used, promised, free, capacity] = self.space.each_ref().map(Counter::get);
        Space { used, promised, free, capacity }
    }

    /// What it had reached at the last heartbeat at which it was current, unless that was taken.
    pub fn take_floor(&self) -> Option<Floor> {
        self.floor.pop()
    }
}

/// Each doubling has 2^this buckets, so none is wider than an eighth of its values.
const STEP_BITS: u32 = 3;
/// Up to 2^40 ns, which is 18 minutes.
const BUCKETS: usize = (41 - STEP_BITS as usize) << STEP_BITS;

/// Latencies in nanoseconds.
#[derive(Debug)]
#[repr(align(128))]
pub struct Histogram {
    pub sum: Counter,
    pub max: Counter,
    buckets: [Counter; BUCKETS],
}

impl Default for Histogram {
    fn default() -> Self {
        let buckets = std::array::from_fn(|_| Counter::default());
        Self { sum: Counter::default(), max: Counter::default(), buckets }
    }
}

impl Histogram {
    #[inline]
    fn index_of(value: u64) -> usize {
        let shift = (value >> STEP_BITS | 1).ilog2();
        (((u64::from(shift) << STEP_BITS) + (value >> shift)) as usize).min(BUCKETS - 1)
    }

    #[inline]
    pub(crate) fn record(&self, value: u64) {
        self.max.raise_to(value);
        self.sum.add(value);
        self.buckets[Self::index_of(value)].add(1);
    }

    fn clear(&self) {
        [&self.sum, &self.max].into_iter().chain(&self.buckets).for_each(|counter| counter.set(0));
    }

    /// The highest value and the count of each that is not empty, in rising order.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        let highest = |index: u64| {
            let shift = (index >> STEP_BITS).saturating_sub(1);
            ((index - (shift << STEP_BITS) + 1) << shift) - 1
        };
        // No bucket above that of the largest value is in use, and most histograms are empty.
        let used = &self.buckets[..=Self::index_of(self.max.get())];
        let all = (0..).map(highest).zip(used.iter().map(Counter::get));
        all.filter(|&(_, count)| count > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_ends_at_most_an_eighth_above_its_values() {
        let around_powers =
            (5..40).flat_map(|power| [(1 << power) - 1, 1 << power, 3 << (power - 1)]);
        for value in (0..300).chain(around_powers) {
            let histogram = Histogram::default();
            histogram.record(value);
            let [(highest, 1)] = histogram.buckets().collect::<Vec<_>>()[..] else {
                panic!("{value}")
            };
            assert!((value..=value + value / 8).contains(&highest), "{value} is under {highest}");
        }
        let histogram = Histogram::default();
        histogram.record(u64::MAX);
        assert_eq!(histogram.buckets().collect::<Vec<_>>(), [((1 << 40) - 1, 1)]);
    }
}
