//! The conformance suite: what every provider must do.

pub(crate) mod rig;

use std::num::NonZeroU32;
use std::thread;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tercet_fabric::{Encryption, Endpoint, Poller, Secret, Secrets, Wait, dial};
use tercet_memory::{BUFFER_BYTES_MAX, BufferMut};
use tercet_scheduler::{RunQueue, WakeFlag};

use rig::{
    Core, End, Site, Unattached, WAIT_TIMEOUT, admit, header, in_time, mixed, noise, run_until,
    secret, spin_until,
};

/// How often each of two cases is repeated.
pub(crate) struct Effort {
    pub races: usize,
    pub self_connections: usize,
}

pub(crate) fn conform(address: &str, encryption: Encryption, effort: &Effort) {
    let mut site = Site { encryption, ..Site::new(address) };
    for (name, case) in [
        ("both ways", messages_arrive_whole_and_in_order_both_ways as fn(&mut Site)),
        ("first word", either_end_may_speak_first),
        ("back pressure", a_receiver_that_waits_slows_the_sender_and_loses_nothing),
        ("empty pool", an_empty_pool_delays_a_message),
        ("closing", closing_is_noticed_and_returns_every_buffer),
        ("resting", a_resting_endpoint_is_woken_by_a_message_and_by_its_end),
        ("counters", the_counters_add_up_and_count_a_stall_once),
        ("own memory", an_application_sends_from_its_own_memory_and_gets_it_back),
        ("discovery", one_discovered_value_opens_many_endpoints),
        ("secret", a_wrong_secret_is_refused_on_both_sides),
        ("answers", a_request_can_be_answered_or_rejected),
    ] {
        println!("{name}");
        case(&mut site);
    }
    a_connection_to_oneself_leaves_nothing(&mut site, effort.self_connections);
    no_wake_up_is_lost(&mut site, effort.races);
}

/// A run queue whose one member stands for the endpoint.
fn run_queue_of(endpoint: &mut Endpoint) -> RunQueue<()> {
    let mut run_queue = RunQueue::new(&WakeFlag::default());
    run_queue.add(|wake_flag| endpoint.wake_on_input(wake_flag));
    run_queue
}

/// On a core that never sleeps, and so has no doorbell to go by.
fn a_resting_endpoint_is_woken_by_a_message_and_by_its_end(site: &mut Site) {
    let mut ends = site.connect().map(End::new);
    let mut run_queue = run_queue_of(ends[1].endpoint());
    for round in 0..20 {
        run_until(&mut ends, |_, far| {
            assert!(!far.receive(mixed).unwrap());
            run_queue.take_turns(|()| false);
            run_queue.park_idle(|()| far.endpoint().is_quiet().then_some(u64::MAX));
            run_queue.all_parked()
        });
        let [near, far] = &mut ends;
        near.endpoint.take_if(|_| round == 19);
        let outcome = spin_until("a wake flag", || {
            _ = near.endpoint.is_some() && near.sent == round && near.send(mixed);
            near.turn();
            far.poller.poll();
            far.poller.sweep(1);
            let mut outcome = None;
            run_queue.take_turns(|()| {
                outcome = Some(far.receive(mixed)).filter(|found| !matches!(found, Ok(false)));
                far.endpoint().flush().unwrap()
            });
            outcome
        });
        assert_eq!(outcome.is_err(), round == 19);
    }
}

fn the_counters_add_up_and_count_a_stall_once(site: &mut Site) {
    let mut ends = site.connect().map(End::new);
    let stalls = |end: &End| {
        let counters = end.poller.counters();
        counters.credit_stalls.get() + counters.send_slot_stalls.get()
    };
    run_until(&mut ends, |near, _| near.send(|_| 512));
    let before = stalls(&ends[0]);
    while ends[0].send(|_| 512) {}
    (0..10).for_each(|_| assert!(!ends[0].send(|_| 512)));
    assert_eq!(stalls(&ends[0]), before + 1);

    let taken: Vec<_> = std::iter::from_fn(|| ends[1].pool.allocate(512)).collect();
    let mut kept = Vec::new();
    run_until(&mut ends, |_, far| {
        kept.extend(far.endpoint().receive().unwrap());
        far.poller.counters().buffer_stalls.get() > 0
    });
    ends[1].received = kept.len();
    drop((taken, kept));
    run_until(&mut ends, |near, far| !far.receive(|_| 512).unwrap() && far.received == near.sent);
    let (sent, near, far) =
        (ends[0].sent as u64, ends[0].poller.counters(), ends[1].poller.counters());
    // Over verbs, credits are messages too.
    assert!((sent..sent + 16).contains(&near.sends.get()), "{near:?}");
    assert!((sent..sent + 16).contains(&far.completions.get()), "{far:?}");
}

fn an_application_sends_from_its_own_memory_and_gets_it_back(site: &mut Site) {
    site.settings.releases_promptly = true;
    for size in [512, 4096, 100_000] {
        let mut ends = site.connect().map(End::new);
        let memory = [noise(0, size), noise(1, size)].concat();
        let (region, buffers) = BufferMut::divide(memory, NonZeroU32::new(size as u32).unwrap());
        ends[0].endpoint().register(&region).unwrap();
        for (number, buffer) in buffers.into_iter().enumerate() {
            let mut lent = Some(buffer.freeze());
            run_until(&mut ends, |near, _| near.endpoint().send(&header(number), lent.as_ref()));
            run_until(&mut ends, |_, far| far.receive(|_| size).unwrap());
            run_until(&mut ends, |near, _| {
                assert!(!near.receive(|_| 0).unwrap());
                lent = lent.take().unwrap().thaw().err();
                lent.is_none()
            });
        }
    }
    site.settings.releases_promptly = false;
}

fn one_discovered_value_opens_many_endpoints(site: &mut Site) {
    assert_eq!(site.control.block_on(site.address().discover()).unwrap(), [site.address()]);
    let mut pairs: Vec<_> = (0..4).map(|_| site.connect().map(End::new)).collect();
    for ends in &mut pairs {
        run_until(ends, |near, _| near.send(|_| 512));
        run_until(ends, |_, far| far.receive(|_| 512).unwrap());
    }
}

/// Both ends share a core and a pool, and close in either order with messages in flight.
fn a_connection_to_oneself_leaves_nothing(site: &mut Site, times: usize) {
    let (mut poller, pool, endpoint_context) = Core::new(site.settings).start();
    for round in 0..times {
        let attach = |connection: tercet_fabric::Connection| {
            connection.attach(&mut poller, pool.clone()).unwrap()
        };
        let mut ends: [Endpoint; 2] = site.link(&endpoint_context, &endpoint_context).map(attach);
        ends.rotate_left(round % 2);
        let payload = pool.copy_of(&noise(round as u64, mixed(round))).unwrap();
        let message = spin_until("its own message", || {
            poller.poll();
            for end in &mut ends {
                _ = end.send(&header(round), Some(&payload));
                end.flush().unwrap();
            }
            ends[0].receive().unwrap()
        });
        assert_eq!(message.header, header(round));
        drop((ends, payload, message));
        spin_until("every buffer", || {
            while poller.take_deferred_drop().is_some() {}
            poller.poll();
            (pool.buffers_in_use() == 0).then_some(())
        });
    }
}

fn messages_arrive_whole_and_in_order_both_ways(site: &mut Site) {
    const COUNT: usize = 600;
    run_until(&mut site.connect().map(End::new), |near, far| {
        for end in [&mut *near, &mut *far] {
            while end.sent < COUNT && end.send(mixed) {}
            while end.receive(mixed).unwrap() {}
        }
        (near.received, far.received) == (COUNT, COUNT)
    });
}

/// In the order of a core's turn: poll, send, flush.
fn either_end_may_speak_first(site: &mut Site) {
    for (speaker, size) in [0, 1].into_iter().flat_map(|end| [0, 512, 8192].map(|size| (end, size)))
    {
        let mut ends = site.connect().map(End::new);
        ends.rotate_left(speaker);
        let [speaks, listens] = &mut ends;
        spin_until("the first message", || {
            speaks.poller.poll();
            _ = speaks.sent == 0 && speaks.send(|_| size);
            speaks.endpoint().flush().unwrap();
            listens.turn();
            listens.receive(|_| size).unwrap().then_some(())
        });
    }
}

fn a_receiver_that_waits_slows_the_sender_and_loses_nothing(site: &mut Site) {
    for size in [4096, BUFFER_BYTES_MAX] {
        let mut ends = site.connect().map(End::new);
        let mut refusals = 0;
        run_until(&mut ends, |near, _| {
            refusals = if near.send(|_| size) { 0 } else { refusals + 1 };
            assert!(near.sent * size < 64 << 20, "nothing slows the sender");
            near.sent > 0 && refusals == 100
        });
        // The other direction stays open.
        run_until(&mut ends, |_, far| far.send(|_| 0));
        run_until(&mut ends, |near, _| near.receive(|_| 0).unwrap());
        run_until(&mut ends, |near, far| {
            far.receive(|_| size).unwrap() && far.received == near.sent
        });
    }
}

fn an_empty_pool_delays_a_message(site: &mut Site) {
    let mut ends = site.connect().map(End::new);
    let held: Vec<_> = std::iter::from_fn(|| ends[1].pool.allocate(BUFFER_BYTES_MAX)).collect();
    let size_of = |number| [0, BUFFER_BYTES_MAX, 1][number];
    run_until(&mut ends, |near, _| near.send(size_of) && near.sent == 3);
    run_until(&mut ends, |_, far| far.receive(size_of).unwrap());
    for _ in 0..100 {
        ends.iter_mut().for_each(End::turn);
        assert!(!ends[1].receive(size_of).unwrap());
    }
    drop(held);
    run_until(&mut ends, |_, far| far.receive(size_of).unwrap() && far.received == 3);
}

fn closing_is_noticed_and_returns_every_buffer(site: &mut Site) {
    for dialer_closes in [true, false] {
        let mut ends = site.connect().map(End::new);
        ends.rotate_left(dialer_closes.into());
        run_until(&mut ends, |stays, closes| {
            while stays.send(mixed) | closes.send(mixed) && stays.sent < 50 {}
            stays.receive(mixed).unwrap() && stays.received == 10
        });
        ends[1].endpoint = None;
        ends[1].turn();
        let stays = &mut ends[0];
        spin_until("the end to be noticed", || {
            stays.poller.poll();
            stays.endpoint().flush().and_then(|_| stays.receive(mixed)).err()
        });
        stays.endpoint = None;
        run_until(&mut ends, |near, far| {
            near.pool.buffers_in_use() + far.pool.buffers_in_use() == 0
        });
    }
}

/// Each end sleeps whenever it may, so one lost wake-up stops both.
fn no_wake_up_is_lost(site: &mut Site, races: usize) {
    let rounds = races / 2;
    let size_of = |number: usize| [0, 512, 0, 8192][number % 4];
    let play = move |end: Unattached, lead: usize| {
        let (mut end, mut sleeps) = (End::new(end), 0);
        let End { endpoint, poller, pool, sent, received } = &mut end;
        let endpoint = endpoint.as_mut().unwrap();
        let mut run_queue = run_queue_of(endpoint);
        // The follower plays until the leader hangs up, so that its last message gets out.
        let mut exchange = |endpoint: &mut Endpoint| {
            let mut worked = false;
            let Ok(message) = endpoint.receive() else { return (true, *received == rounds) };
            worked |= message
                .inspect(|message| assert_eq!(message.header, header(*received)))
                .is_some_and(|_| {
                    *received += 1;
                    true
                });
            let payload = pool.copy_of(&vec![0; size_of(*sent)]).unwrap();
            if *sent < rounds.min(*received + lead) && endpoint.send(&header(*sent), Some(&payload))
            {
                *sent += 1;
                worked = true;
            }
            (endpoint.flush().unwrap() || worked, lead == 1 && *received == rounds)
        };
        let mut turn = |poller: &mut Poller| {
            let (found, mut is_over) = (poller.poll(), false);
            let worked = run_queue.take_turns(|()| {
                let worked;
                (worked, is_over) = exchange(endpoint);
                worked
            });
            // Half of the sleeps are with the endpoint at rest.
            if fastrand::bool() {
                (0..2 - u8::from(worked)).for_each(|_| {
                    run_queue.park_idle(|()| (!worked && endpoint.is_quiet()).then_some(u64::MAX))
                });
            }
            (found || worked, is_over)
        };
        let mut is_over = false;
        while !is_over {
            // So that the peer's message meets every step of falling asleep.
            (0..fastrand::u32(..64)).for_each(|_| std::hint::spin_loop());
            let wait = poller.try_wait(|poller| {
                let worked;
                (worked, is_over) = turn(poller);
                worked
            });
            if let Wait::BlockOn(fd) = wait {
                let start = Instant::now();
                // As an application's own loop does, or as a core does.
                if fastrand::bool() {
                    let timeout = Timespec::try_from(WAIT_TIMEOUT).unwrap();
                    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap();
                    poller.poll();
                } else {
                    poller.sleep(Some(WAIT_TIMEOUT));
                }
                assert!(start.elapsed() < WAIT_TIMEOUT, "a wake-up was lost");
                sleeps += 1;
            }
        }
        end.endpoint = None;
        end.turn();
        sleeps
    };
    let [near, far] = site.connect();
    let follower = thread::spawn(move || play(far, 0));
    assert!(play(near, 1) + follower.join().unwrap() > 0, "neither ever slept");
}

fn a_wrong_secret_is_refused_on_both_sides(site: &mut Site) {
    let (address, encryption) = (site.address(), site.encryption);
    for wrong in [Secret::new("guess").into(), Secrets::default()] {
        let accepting = admit(&mut site.listener);
        let both =
            async { tokio::join!(dial(&address, &wrong, encryption, b"request"), accepting) };
        let (dialed, accepted) = site.control.block_on(both);
        assert!(in_time(dialed).unwrap_err().to_string().contains("wrong secret"));
        assert!(in_time(accepted).unwrap_err().to_string().contains("wrong secret"));
    }
}

fn a_request_can_be_answered_or_rejected(site: &mut Site) {
    let (address, secret, encryption) = (site.address(), secret(), site.encryption);
    let answering = async {
        let request = in_time(admit(&mut site.listener).await).unwrap();
        in_time(request.answer(b"yes").await).unwrap();
        let request = in_time(admit(&mut site.listener).await).unwrap();
        request.reject("not today").await;
    };
    let dialing = async {
        assert_eq!(
            in_time(dial(&address, &secret, encryption, b"first").await).unwrap().reply(),
            b"yes"
        );
        let error = in_time(dial(&address, &secret, encryption, b"second").await).unwrap_err();
        assert_eq!(error.to_string(), "rejected: not today");
    };
    site.control.block_on(async { tokio::join!(answering, dialing) });
}
