//! The conformance suite: what every provider must do.

use std::thread;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tercet_fabric::{
    Address, Arena, BUFFER_BYTES_MAX, Connection, Endpoint, Error, Header, Listener, Message,
    Owner, POOL_BYTES_MIN, Poller, PollerHandle, Pool, Secret, VerbsSettings, Wait, dial,
};
use tokio::runtime::Runtime;

use crate::support::scratch::Scratch;
use crate::support::{PATIENCE, assert_contains, assert_same_bytes, noise};

/// Around each limit of inline, eager and pooled messages.
const SIZES: [usize; 12] =
    [0, 1, 8, 188, 189, 512, 4096, 4097, 32768, 32769, 100_000, BUFFER_BYTES_MAX];

#[test]
fn shm_conforms() {
    let scratch = Scratch::in_memory();
    conform(&format!("shm:{}", scratch.path("fabric.sock")));
}

#[test]
fn tcp_conforms() {
    conform("tcp:127.0.0.1:0");
}

#[test]
#[cfg(feature = "verbs")]
fn verbs_conforms() {
    use crate::support::lab;
    lab::run(|| conform(&format!("rdma:{}:0", lab::address())));
}

fn conform(address: &str) {
    let mut site = Site::new(address);
    for (name, case) in [
        ("both ways", messages_arrive_whole_and_in_order_both_ways as fn(&mut Site)),
        ("first word", either_end_may_speak_first),
        ("back pressure", a_receiver_that_waits_slows_the_sender_and_loses_nothing),
        ("empty pool", an_empty_pool_delays_a_message),
        ("closing", closing_is_noticed_and_returns_every_buffer),
        ("sleeping", no_wake_up_is_lost),
        ("secret", a_wrong_secret_is_refused_on_both_sides),
        ("answers", a_request_can_be_answered_or_rejected),
    ] {
        println!("{name}");
        case(&mut site);
    }
}

/// A listener, and the control thread of both ends.
struct Site {
    listener: Listener,
    control: Runtime,
}

fn secret() -> Secret {
    Secret::new("shared")
}

/// One end, before it moves to its thread.
struct Unattached(PollerHandle, Arena, Connection);

impl Site {
    fn new(address: &str) -> Self {
        let control = Runtime::new().unwrap();
        let listener = control.block_on(Listener::bind(&address.parse().unwrap(), secret()));
        Self { listener: listener.unwrap(), control }
    }

    fn address(&self) -> Address {
        self.listener.address().clone()
    }

    /// The dialer's end, and the listener's.
    fn connect(&mut self) -> [Unattached; 2] {
        let [(near_poller, near_arena, near), (far_poller, far_arena, far)] =
            [true, false].map(|relaxed_ordering| {
                let (poller, arena) =
                    (PollerHandle::new().unwrap(), Arena::new(POOL_BYTES_MIN).unwrap());
                let settings = VerbsSettings { relaxed_ordering };
                let owner = Owner::new(poller.clone(), arena.region().clone(), settings);
                (poller, arena, owner)
            });
        let address = self.address();
        let dialing = async {
            let offer = dial(&address, &secret(), b"request").await.unwrap();
            assert_eq!(offer.reply(), b"reply");
            offer.open(&near).await.unwrap()
        };
        let accepting = async {
            let request = self.listener.accept().await.unwrap().authenticate().await.unwrap();
            assert_eq!(request.body(), b"request");
            request.accept(b"reply", &far).await.unwrap()
        };
        let (dialed, accepted) = self.control.block_on(async { tokio::join!(dialing, accepting) });
        [Unattached(near_poller, near_arena, dialed), Unattached(far_poller, far_arena, accepted)]
    }
}

struct End {
    endpoint: Option<Endpoint>,
    poller: Poller,
    pool: Pool,
    sent: usize,
    received: usize,
}

fn header(number: usize) -> Header {
    noise(number as u64, size_of::<Header>()).try_into().unwrap()
}

impl End {
    fn new(Unattached(handle, arena, connection): Unattached) -> Self {
        let (mut poller, pool) = (Poller::new(&handle).unwrap(), Pool::new(arena));
        let endpoint = Some(connection.attach(&mut poller, pool.clone()).unwrap());
        Self { endpoint, poller, pool, sent: 0, received: 0 }
    }

    fn endpoint(&mut self) -> &mut Endpoint {
        self.endpoint.as_mut().unwrap()
    }

    /// Sends the next message of a series that the other end can predict.
    fn send(&mut self, size_of: impl Fn(usize) -> usize) -> bool {
        let (number, length) = (self.sent, size_of(self.sent));
        let Some(payload) = self.pool.copy_of(&noise(number as u64, length)) else { return false };
        let was_taken = self.endpoint().send(&header(number), Some(&payload));
        self.sent += usize::from(was_taken);
        was_taken
    }

    fn receive(&mut self, size_of: impl Fn(usize) -> usize) -> Result<bool, Error> {
        let Some(Message { header: found, payload }) = self.endpoint().receive()? else {
            return Ok(false);
        };
        let (number, length) = (self.received, size_of(self.received));
        assert_eq!((found, payload.is_some()), (header(number), length > 0), "message {number}");
        assert_same_bytes(
            payload.as_deref().unwrap_or_default(),
            &noise(number as u64, length),
            "a payload",
        );
        self.received += 1;
        Ok(true)
    }

    fn turn(&mut self) {
        self.poller.poll();
        while self.poller.take_remains().is_some() {}
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.flush().unwrap();
        }
    }
}

/// Gives both ends their turns until `step` returns true.
#[track_caller]
fn run_until(ends: &mut [End; 2], mut step: impl FnMut(&mut End, &mut End) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    let [near, far] = ends;
    while !step(near, far) {
        assert!(Instant::now() < deadline, "stuck at {} and {}", near.received, far.received);
        near.turn();
        far.turn();
        thread::yield_now();
    }
}

fn mixed(number: usize) -> usize {
    SIZES[fastrand::Rng::with_seed(number as u64).usize(..SIZES.len())]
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
        crate::support::until("the first message", || {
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
        crate::support::until("the end to be noticed", || {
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
fn no_wake_up_is_lost(site: &mut Site) {
    const ROUNDS: usize = 500;
    let size_of = |number: usize| [0, 512, 8192][number % 3];
    let play = move |end: Unattached, lead: usize| {
        let (mut end, mut sleeps) = (End::new(end), 0);
        let End { endpoint, poller, pool, sent, received } = &mut end;
        let endpoint = endpoint.as_mut().unwrap();
        // The follower plays until the leader hangs up, so that its last message gets out.
        let mut turn = |poller: &mut Poller| {
            let mut worked = poller.poll();
            let Ok(message) = endpoint.receive() else { return (true, *received == ROUNDS) };
            worked |= message
                .inspect(|message| assert_eq!(message.header, header(*received)))
                .is_some_and(|_| {
                    *received += 1;
                    true
                });
            let payload = pool.copy_of(&vec![0; size_of(*sent)]).unwrap();
            if *sent < ROUNDS.min(*received + lead) && endpoint.send(&header(*sent), Some(&payload))
            {
                *sent += 1;
                worked = true;
            }
            (endpoint.flush().unwrap() || worked, lead == 1 && *received == ROUNDS)
        };
        let mut is_over = false;
        while !is_over {
            let wait = poller.try_wait(|poller| {
                let worked;
                (worked, is_over) = turn(poller);
                worked
            });
            if let Wait::BlockOn(fd) = wait {
                let timeout = Timespec::try_from(PATIENCE).unwrap();
                let ready = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).unwrap();
                assert_eq!(ready, 1, "a wake-up was lost");
                sleeps += 1;
                poller.poll();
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
    let address = site.address();
    for wrong in [Secret::new("guess"), Secret::default()] {
        let accepting = async { site.listener.accept().await.unwrap().authenticate().await };
        let both = async { tokio::join!(dial(&address, &wrong, b"request"), accepting) };
        let (dialed, accepted) = site.control.block_on(both);
        assert_contains(&dialed.unwrap_err().to_string(), "wrong secret");
        assert_contains(&accepted.unwrap_err().to_string(), "wrong secret");
    }
}

fn a_request_can_be_answered_or_rejected(site: &mut Site) {
    let (address, secret) = (site.address(), secret());
    let answering = async {
        let request = site.listener.accept().await.unwrap().authenticate().await.unwrap();
        request.answer(b"yes").await.unwrap();
        let request = site.listener.accept().await.unwrap().authenticate().await.unwrap();
        request.reject("not today").await;
    };
    let dialing = async {
        assert_eq!(dial(&address, &secret, b"first").await.unwrap().reply(), b"yes");
        let error = dial(&address, &secret, b"second").await.unwrap_err();
        assert_eq!(error.to_string(), "rejected: not today");
    };
    site.control.block_on(async { tokio::join!(answering, dialing) });
}
