//! Every state of a send, failed at every step.

use crate::card::{Card, Kind, Step};
use crate::conformance::rig::{End, Site, mixed, run_until, spin_until};
use crate::{close, connect, load_until_failure, spoil_free_buffers};

#[test]
fn every_send_state_fails_cleanly_at_every_step() {
    use {Kind::*, Step::*};

    let sends = [Credit, Inject, Eager, Offer, Pull].into_iter();
    let sends = sends
        .flat_map(|kind| [Post, Transit, Acknowledgement, Flush, Silence].map(|step| (kind, step)));
    for (kind, step) in sends.chain([Post, Flush, Silence].map(|step| (Receive, step))) {
        // The very first of its kind, which may be on a connection that no core has seen; one in
        // the first window; and one after the queues have wrapped around.
        for passes in [0, 5, 150] {
            println!("{kind:?} at {step:?}, after {passes}");
            let card = Card::plug();
            let mut site = Site::new(&card.address());
            let mut ends = site.connect().map(End::new);
            card.with(|card| card.fault = Some((kind, step, passes)));
            let (first, error) = load_until_failure(&mut ends);
            assert_eq!(card.with(|card| card.fault), None, "it failed by itself: {error}");
            let [failed, other] = ends.get_disjoint_mut([first, 1 - first]).unwrap();
            if matches!(step, Transit | Acknowledgement) {
                assert!(error.to_string().contains("packet loss, PFC or a wrong MTU"), "{error}");
            }
            assert!(!failed.send(mixed) && failed.receive(mixed).is_err());
            spoil_free_buffers(failed);
            close(failed);
            spin_until("the other end to notice", || {
                other.turn();
                other.receive(mixed).err()
            });
            close(other);
            assert!(failed.received <= other.sent && other.received <= failed.sent);
            drop((ends, site));
            card.await_unused();
        }
    }
}

#[test]
fn completions_of_a_destroyed_queue_pair_do_not_reach_its_successor() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    let (mut poller, pool, endpoint_context) =
        crate::conformance::rig::Core::new(site.settings).start();
    for round in 0..5 {
        let [mut near, mut far] = site
            .link(&endpoint_context, &endpoint_context)
            .map(|end| end.attach(&mut poller, pool.clone()).unwrap());
        let message = spin_until("a message", || {
            poller.poll();
            _ = near.send(&[round; 40], None);
            near.flush().and(far.flush()).unwrap();
            far.receive().unwrap()
        });
        assert_eq!(message.header, [round; 40]);
        // Receives that succeeded and flushes stay in the queue, while the CQ slots are taken
        // again.
        (0..20).for_each(|_| _ = near.send(&[round; 40], None));
        near.flush().unwrap();
        drop((near, far));
        while poller.take_deferred_drop().is_some() {}
    }
}

#[test]
fn the_card_notices_a_buffer_that_is_reused_too_early() {
    let card = Card::plug();
    let mut site = Site::new(&card.address());
    let mut ends = connect(&mut site);
    let mut payload = ends[0].pool.allocate(512).unwrap();
    let (first_byte, payload) = (payload.as_mut_ptr(), payload.freeze());
    run_until(&mut ends, |near, _| near.endpoint().send(&[0; 40], Some(&payload)));
    ends[0].endpoint().flush().unwrap();
    // SAFETY: no reference to the byte is alive, and this card runs only when it is called.
    unsafe { *first_byte ^= 1 };
    drop(payload);
    ends.iter_mut().for_each(close);
    let violations = card.with(|card| std::mem::take(&mut card.violations));
    assert_eq!(violations, ["memory was reused while the card had it"]);
}
