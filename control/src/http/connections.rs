//! Bounds a listener's connections, so that no address can keep the others out.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::IpAddr;

use tokio::task::JoinHandle;

use crate::support::accept::Source;

/// How much a connection deserves to stay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Standing {
    /// It has proved nothing, and may be in its TLS handshake.
    Stranger,
    Idle,
    /// It waits for an answer.
    Waiting,
}

/// The connections, oldest first. `T` tells a connection's [`Standing`].
pub(crate) struct Connections<T> {
    open: Vec<(Source, T, JoinHandle<()>)>,
    limit: usize,
    standing_of: fn(&T) -> Standing,
}

impl<T> Connections<T> {
    pub(crate) fn new(limit: usize, standing_of: fn(&T) -> Standing) -> Self {
        Self { open: Vec::new(), limit, standing_of }
    }

    /// Runs `conversation` in place of another if need be, or drops it if none may go.
    pub(crate) fn start(
        &mut self,
        peer: IpAddr,
        state: T,
        conversation: impl Future<Output = ()> + Send + 'static,
    ) {
        let source = Source::of(Some(peer));
        self.open.retain(|(.., task)| !task.is_finished());
        if self.open.len() == self.limit {
            let all =
                self.open.iter().map(|(source, state, _)| (*source, (self.standing_of)(state)));
            let Some(index) = choose_to_close(&Vec::from_iter(all), source) else { return };
            self.open.remove(index).2.abort();
        }
        self.open.push((source, state, tokio::spawn(conversation)));
    }
}

/// An address that has more than half of the connections makes room, and for another address it
/// even gives up one that waits. Otherwise strangers go first, and those of the busiest address.
fn choose_to_close(open: &[(Source, Standing)], newcomer: Source) -> Option<usize> {
    let mut counts = BTreeMap::<Source, usize>::new();
    open.iter().for_each(|(source, _)| *counts.entry(*source).or_default() += 1);
    let has_most = |source: &Source| counts[source] > open.len() / 2;
    let majority = counts.keys().copied().find(has_most);
    let candidates = open.iter().enumerate().filter(|(_, (source, standing))| {
        majority.is_none_or(|majority| majority == *source)
            && (*standing != Standing::Waiting || majority.is_some_and(|it| it != newcomer))
    });
    let first =
        candidates.min_by_key(|(_, (source, standing))| (standing, Reverse(counts[source])));
    first.map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::Standing::{Idle, Stranger, Waiting};
    use super::*;

    fn choose(open: &[(u8, Standing)], newcomer: u8) -> Option<usize> {
        let source = |host| Source::of(Some([192, 0, 2, host].into()));
        let open: Vec<_> = open.iter().map(|&(host, standing)| (source(host), standing)).collect();
        choose_to_close(&open, source(newcomer))
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_connections() {
        assert_eq!(choose(&[(1, Stranger), (2, Idle), (2, Stranger), (2, Stranger)], 2), Some(2));
        assert_eq!(choose(&[(1, Stranger), (2, Idle), (2, Idle), (2, Idle)], 2), Some(1));
        assert_eq!(choose(&[(1, Stranger), (2, Waiting), (2, Waiting), (2, Waiting)], 2), None);
        assert_eq!(choose(&[(1, Stranger), (3, Stranger), (2, Stranger), (2, Idle)], 2), Some(2));
    }

    #[test]
    fn another_address_gets_in_even_if_all_connections_wait() {
        assert_eq!(choose(&[(2, Waiting); 4], 1), Some(0));
        assert_eq!(choose(&[(1, Waiting), (1, Waiting), (2, Waiting), (2, Waiting)], 3), None);
    }

    #[test]
    fn strangers_go_before_those_that_have_shown_a_token() {
        assert_eq!(choose(&[(1, Idle), (1, Idle), (2, Stranger), (3, Stranger)], 4), Some(2));
    }
}
