//! Which of a listener's connections may shake hands, so that no address keeps the others out.
//!
//! An address that is alone may have every place. A free place goes to the waiting address that holds
//! the fewest. If none is free, the address that holds the most loses its oldest, once that is slow.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

/// The most handshakes that one listener has in progress.
const PLACES: usize = 512;
/// The most connections that wait for a place.
const WAITING_MAX: usize = 2048;
/// A handshake keeps its place for this long, so that a busy host's honest ones all finish.
const GRACE: Duration = Duration::from_secs(2);

/// The peers that count as one: an IPv4 address, an IPv6 /64, or all those of a Unix socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source(Option<IpAddr>);

impl Source {
    pub(crate) fn of(address: Option<IpAddr>) -> Self {
        Self(address.map(|address| match address.to_canonical() {
            IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
            address => address,
        }))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(IpAddr::V4(address)) => address.fmt(formatter),
            Some(IpAddr::V6(network)) => write!(formatter, "{network}/64"),
            None => formatter.write_str("this host"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PlaceId(Source, u64);

pub(super) enum Next<T> {
    Start(T, PlaceId),
    /// Until a place can be revoked, or a connection comes or finishes.
    WaitUntil(Instant),
    /// Until a connection comes or finishes.
    Wait,
}

/// `T` is a connection that waits. `G` is kept for each place, and dropped when that is revoked.
pub(super) struct Handshakes<T, G> {
    /// Each source's places by their numbers, with when each was given.
    places: BTreeMap<Source, BTreeMap<u64, (Instant, G)>>,
    /// Each source's connections with their numbers, the oldest first.
    waiting: BTreeMap<Source, VecDeque<(u64, T)>>,
    arrivals: u64,
}

impl<T, G> Handshakes<T, G> {
    pub(super) fn new() -> Self {
        Self { places: BTreeMap::new(), waiting: BTreeMap::new(), arrivals: 0 }
    }

    /// If too many wait, it drops the oldest of the source that has the most, and returns that source.
    pub(super) fn add(&mut self, source: Source, connection: T) -> Option<Source> {
        self.arrivals += 1;
        self.waiting.entry(source).or_default().push_back((self.arrivals, connection));
        if self.waiting.values().map(VecDeque::len).sum::<usize>() <= WAITING_MAX {
            return None;
        }
        let (&largest, _) = self.waiting.iter().max_by_key(|(_, queue)| queue.len())?;
        self.take_waiting(largest);
        Some(largest)
    }

    pub(super) fn next(&mut self, now: Instant, guard: G) -> Next<T> {
        let held_by = |source: &Source| self.places.get(source).map_or(0, BTreeMap::len);
        let waiting = self.waiting.iter();
        let first = waiting.map(|(source, queue)| (held_by(source), queue[0].0, *source)).min();
        let Some((held, _, source)) = first else { return Next::Wait };
        if self.places.values().map(BTreeMap::len).sum::<usize>() == PLACES {
            let (&largest, places) =
                self.places.iter().max_by_key(|(_, places)| places.len()).expect("all are taken");
            let (&number, &(since, _)) = places.first_key_value().expect("no entry is empty");
            // Otherwise the two would only change roles.
            if places.len() <= held + 1 {
                return Next::Wait;
            }
            if now < since + GRACE {
                return Next::WaitUntil(since + GRACE);
            }
            self.finish(PlaceId(largest, number));
        }
        let (number, connection) = self.take_waiting(source);
        self.places.entry(source).or_default().insert(number, (now, guard));
        Next::Start(connection, PlaceId(source, number))
    }

    /// Frees a place, unless it has been revoked.
    pub(super) fn finish(&mut self, PlaceId(source, number): PlaceId) {
        let Some(places) = self.places.get_mut(&source) else { return };
        places.remove(&number);
        if places.is_empty() {
            self.places.remove(&source);
        }
    }

    fn take_waiting(&mut self, source: Source) -> (u64, T) {
        let queue = self.waiting.get_mut(&source).expect("it waits");
        let oldest = queue.pop_front().expect("no entry is empty");
        if queue.is_empty() {
            self.waiting.remove(&source);
        }
        oldest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Table = Handshakes<usize, ()>;

    fn source(text: &str) -> Source {
        Source::of(Some(text.parse().unwrap()))
    }

    fn add(table: &mut Table, source: Source, count: usize) {
        (0..count).for_each(|number| assert_eq!(table.add(source, number), None));
    }

    fn start_all(table: &mut Table, now: Instant) -> Vec<PlaceId> {
        let next = || if let Next::Start(_, id) = table.next(now, ()) { Some(id) } else { None };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn a_source_is_an_ipv4_address_or_an_ipv6_network() {
        assert_eq!(source("2001:db8:0:1::1"), source("2001:db8:0:1:ffff::2"));
        assert_ne!(source("2001:db8:0:1::1"), source("2001:db8:0:2::1"));
        assert_eq!(source("::ffff:192.0.2.1"), source("192.0.2.1"));
        assert_ne!(source("::ffff:192.0.2.1"), source("::ffff:192.0.2.2"));
    }

    #[test]
    fn one_source_gets_all_its_connections_in_and_loses_none() {
        let (mut table, now) = (Table::new(), Instant::now());
        add(&mut table, source("192.0.2.1"), 4 * PLACES);
        for _ in 0..4 {
            let started = start_all(&mut table, now);
            assert_eq!((started.len(), start_all(&mut table, now + 9 * GRACE).len()), (PLACES, 0));
            started.into_iter().for_each(|id| table.finish(id));
        }
        assert!(table.places.is_empty() && table.waiting.is_empty());
    }

    #[test]
    fn a_free_place_goes_to_the_source_that_holds_the_fewest() {
        let (mut table, now) = (Table::new(), Instant::now());
        add(&mut table, source("192.0.2.1"), 2 * PLACES);
        let started = start_all(&mut table, now);
        add(&mut table, source("192.0.2.2"), 1);
        table.finish(started[7]);
        assert_eq!(start_all(&mut table, now)[0].0, source("192.0.2.2"));
    }

    #[test]
    fn slow_handshakes_make_room_until_the_shares_are_equal() {
        let (mut table, now) = (Table::new(), Instant::now());
        add(&mut table, source("192.0.2.1"), PLACES);
        let revoked = start_all(&mut table, now)[0];
        add(&mut table, source("192.0.2.2"), PLACES);
        assert!(matches!(table.next(now, ()), Next::WaitUntil(due) if due == now + GRACE));
        assert_eq!(start_all(&mut table, now + GRACE).len(), PLACES / 2);
        table.finish(revoked);
        assert_eq!(start_all(&mut table, now + 9 * GRACE).len(), 0);
    }

    #[test]
    fn the_source_with_the_most_waiting_makes_room_there() {
        let mut table = Table::new();
        add(&mut table, source("192.0.2.1"), WAITING_MAX);
        assert_eq!(table.add(source("192.0.2.2"), 0), Some(source("192.0.2.1")));
        assert_eq!(table.waiting.values().map(VecDeque::len).collect::<Vec<_>>(), [2047, 1]);
    }
}
