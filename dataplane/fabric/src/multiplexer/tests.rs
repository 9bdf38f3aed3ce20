//! Two multiplexers over a loopback, which refuses what a real connection would.

use tercet_memory::{BUFFER_BYTES_MAX, CorePool, POOL_BYTES_MIN, ShareSize, Stock};

use super::*;

/// One process's core.
struct Side {
    stock: Stock,
    core: CorePool,
    multiplexer: Multiplexer,
    notes: Vec<Vec<u8>>,
}

impl Side {
    fn new(endpoint: Endpoint) -> Self {
        let stock = Stock::new(ShareSize::new(POOL_BYTES_MIN, 0)).unwrap();
        let mut core = CorePool::default();
        let pool = core.open(stock.share().unwrap());
        let multiplexer = Multiplexer::new(endpoint, &pool, &WakeFlag::default(), Arc::default());
        Self { stock, core, multiplexer, notes: Vec::new() }
    }

    fn open(&mut self, id: u32) -> (Endpoint, Pool) {
        let pool = self.core.open(self.stock.share().unwrap());
        (self.multiplexer.open(id, pool.clone()).unwrap(), pool)
    }

    fn turn(&mut self) -> Result<(), Error> {
        self.multiplexer.receive(|note| self.notes.push(note.into()))?;
        self.multiplexer.flush().map(drop)
    }
}

fn sides() -> [Side; 2] {
    let (near, far) = Endpoint::loopback();
    [near, far].map(Side::new)
}

fn header(number: u32) -> Header {
    let mut header = [1; 40];
    header[4..8].copy_from_slice(&number.to_le_bytes());
    header
}

/// Each message's payload follows from its channel and its number.
fn payload(channel: usize, number: u32) -> Vec<u8> {
    let lengths = [0, 1, 4096, 5000, BUFFER_BYTES_MAX];
    vec![(channel as u32 * 31 + number) as u8; lengths[(channel + number as usize * 7) % 5]]
}

#[test]
fn every_channel_gets_its_messages_in_order_whoever_stalls_or_lacks_buffers() {
    for seed in 0..20 {
        let (mut random, [mut near, mut far]) = (fastrand::Rng::with_seed(seed), sides());
        let mut senders: Vec<_> = (0..6).map(|id| (near.open(id), 0)).collect();
        let mut receivers: Vec<_> = (0..6).map(|id| (far.open(id), 0, Vec::new())).collect();
        for round in 0..1500 {
            for (index, ((endpoint, pool), sent)) in senders.iter_mut().enumerate() {
                for _ in 0..random.usize(0..8) * usize::from(round < 1000) {
                    let Some(data) = pool.copy_of(&payload(index, *sent)) else { break };
                    *sent += u32::from(endpoint.send(&header(*sent), Some(&data)));
                }
                endpoint.flush().unwrap();
            }
            near.turn().and(far.turn()).unwrap();
            for (index, ((endpoint, _), taken, kept)) in receivers.iter_mut().enumerate() {
                // The first takes nothing for long, and the second lets its pool run out.
                if index != 1 || round % 300 == 0 || round > 1000 {
                    kept.clear();
                }
                while (index > 0 || round > 900)
                    && let Some(message) = endpoint.receive().unwrap()
                {
                    assert_eq!(message.header, header(*taken));
                    assert!(
                        message.payload.as_deref().unwrap_or_default() == payload(index, *taken)
                    );
                    kept.extend(message.payload);
                    *taken += 1;
                }
            }
            far.multiplexer.release_unused();
            if round == 900 {
                assert!(senders[0].1 < WINDOW.messages && senders[5].1 > 2000, "{seed}");
            }
        }
        let sent: Vec<_> = senders.iter().map(|(_, sent)| *sent).collect();
        assert_eq!(sent, Vec::from_iter(receivers.iter().map(|(_, taken, _)| *taken)), "{seed}");
    }
}

#[test]
fn channels_that_wait_for_the_connection_get_equal_bytes_whatever_their_messages_size() {
    let [mut near, mut far] = sides();
    let mut channels = [(0, 8 << 10), (1, 128 << 10), (2, 128 << 10)]
        .map(|(id, bytes)| (near.open(id), far.open(id).0, bytes, 0));
    for _ in 0..500 {
        for ((endpoint, pool), _, bytes, total) in &mut channels {
            let data = pool.allocate(*bytes).unwrap().freeze();
            while endpoint.send(&header(0), Some(&data)) {
                *total += *bytes;
            }
            endpoint.flush().unwrap();
        }
        near.turn().and(far.turn()).unwrap();
        for (_, receiver, ..) in &mut channels {
            while receiver.receive().unwrap().is_some() {}
        }
    }
    let totals = channels.map(|(.., total)| total);
    assert!(totals.iter().max().unwrap() * 8 < totals.iter().min().unwrap() * 10, "{totals:?}");
}

#[test]
fn a_close_and_the_end_of_the_connection_come_after_the_messages() {
    let [mut near, mut far] = sides();
    let [(mut first, _), (mut second, _), (mut unknown, _)] = [1, 2, 3].map(|id| near.open(id));
    let [(mut far_first, _), (mut far_second, _)] = [1, 2].map(|id| far.open(id));
    assert!([&mut first, &mut second, &mut unknown].iter_mut().all(|it| it.send(&header(7), None)));
    drop(first);
    near.multiplexer.send_note(b"note".into());
    near.turn().and(far.turn()).and(near.turn()).unwrap();
    assert_eq!(far.notes, [b"note"]);
    assert!(matches!(unknown.receive(), Err(Error::Closed)));
    assert!(matches!(second.receive(), Ok(None)));

    far.multiplexer.end(&Error::Silent);
    assert!([&mut far_first, &mut far_second].iter_mut().all(|it| it.receive().unwrap().is_some()));
    assert!(matches!(far_first.receive(), Err(Error::Closed)));
    assert!(matches!(far_second.receive(), Err(Error::Silent)));
}

#[test]
fn a_peer_that_breaks_a_rule_or_whose_frame_is_damaged_ends_the_connection() {
    let switch = |channel, messages| Frame::Switch { channel, sent: Amount { messages, bytes: 0 } };
    let taken = Amount { messages: 1, bytes: 0 };
    let mut cases = vec![
        vec![header(0)],
        vec![switch(1, 1).encode()],
        vec![Frame::Credit { channel: 1, taken }.encode()],
        vec![Frame::Note { payload_checksum: 1 }.encode()],
        [switch(1, 0).encode()].into_iter().chain((0..=WINDOW.messages).map(header)).collect(),
    ];
    for bit in 0..320 {
        let mut damaged = switch(2, 0).encode();
        damaged[bit / 8] ^= 1 << (bit % 8);
        cases.push(vec![switch(1, 0).encode(), damaged, header(0), switch(2, 1).encode()]);
    }
    for case in cases {
        let (mut peer, endpoint) = Endpoint::loopback();
        let mut side = Side::new(endpoint);
        let _channels = [1, 2].map(|id| side.open(id));
        let outcome = case.iter().try_for_each(|header| {
            assert!(peer.send(header, None));
            side.turn()
        });
        assert!(matches!(outcome, Err(Error::Malformed(_))), "{:?}", case[0]);
    }
}
