//! The shipped verbs provider, on a card that does the worst that real ones may.
//!
//! This program defines the functions of libibverbs and librdmacm itself, and the linker prefers
//! those to the libraries'. So every line of the provider runs as it is shipped.

mod async_events;
mod card;
mod completion_errors;
#[path = "../conformance/mod.rs"]
mod conformance;
#[path = "../../../../tests/allocations/counting.rs"]
mod counting;
#[path = "../../../../tests/in_process.rs"]
mod in_process;
mod nvme;
mod registration;
mod slow_firmware;
mod whole_path;

use card::Card;
use conformance::rig::{End, Site, mixed, run_until, secret, spin_until};
use conformance::{Effort, conform};
use tercet_fabric::{Encryption, Error, dial};

#[test]
fn the_provider_conforms_and_leaves_nothing() {
    let card = Card::plug();
    conform(&card.address(), Encryption::Auto, &Effort { races: 20_000, self_connections: 1000 });
    card.await_unused();
}

#[test]
fn an_iwarp_device_is_refused_by_name() {
    let card = Card::plug();
    card.speak_iwarp();
    let site = Site::new(&card.address());
    let said = site
        .control
        .block_on(dial(&site.address(), &secret(), Encryption::Auto, b""))
        .unwrap_err()
        .to_string();
    assert!(said.contains("strict0 speaks iWARP; switch it to RoCE"), "{said}");
    drop(site);
    card.await_unused();
}

/// A connection that has carried every size of message each way.
fn connect(site: &mut Site) -> [End; 2] {
    let mut ends = site.connect().map(End::new);
    exchange(&mut ends, 30);
    ends
}

#[track_caller]
fn exchange(ends: &mut [End; 2], count: usize) {
    let goals = [ends[0].sent + count, ends[1].sent + count];
    run_until(ends, |near, far| {
        for (end, goal) in [&mut *near, &mut *far].into_iter().zip(goals) {
            while end.sent < goal && end.send(mixed) {}
            while end.receive(mixed).unwrap() {}
        }
        [far.received, near.received] == goals
    });
}

/// Keeps messages going each way until an end fails. What arrives until then must be the series
/// that was sent, with no gap, no repeat and nothing of the provider's own.
fn load_until_failure(ends: &mut [End; 2]) -> (usize, Error) {
    spin_until("a failure", || {
        ends.iter_mut().enumerate().find_map(|(index, end)| {
            end.poller.poll();
            // Bursts make chains, and the pauses between them make credit messages.
            (0..fastrand::usize(..12).saturating_sub(7)).for_each(|_| _ = end.send(mixed));
            end.endpoint().flush().unwrap();
            std::iter::repeat_with(|| end.receive(mixed))
                .find(|found| !matches!(found, Ok(true)))?
                .err()
                .map(|error| (index, error))
        })
    })
}

/// Overwrites every buffer that the pool would hand out, which the card notices if it owns one.
fn spoil_free_buffers(end: &End) {
    for size in [4 << 10, 32 << 10, 128 << 10] {
        let buffers: Vec<_> = std::iter::from_fn(|| end.pool.allocate(size)).collect();
        buffers.into_iter().for_each(|mut buffer| buffer[0] ^= 0xff);
    }
}

/// Closes the end. Its buffers must all return, but none before the card is done with it.
fn close(end: &mut End) {
    end.endpoint = None;
    end.poller.poll();
    spoil_free_buffers(end);
    spin_until("every buffer", || {
        end.turn();
        (end.pool.buffers_in_use() == 0).then_some(())
    });
}
