//! Two ends of a connection, and a series of messages that each can predict.

use std::thread;
use std::time::{Duration, Instant};

use tercet_fabric::{
    Address, ConnectRequest, Connection, Encryption, Endpoint, EndpointContext, Error, Header,
    Listener, Message, Poller, PollerHandle, Secret, Secrets, Settings, dial,
};
use tercet_memory::{Arena, BUFFER_BYTES_MAX, POOL_BYTES_MIN, Pool};
use tokio::runtime::Runtime;

/// Turns a hang into a failure. It is far above any real wait, even on an emulated CPU.
pub(crate) const WAIT_TIMEOUT: Duration = Duration::from_secs(120);

/// Around each limit of inline, eager and pooled messages.
const SIZES: [usize; 12] =
    [0, 1, 8, 188, 189, 512, 4096, 4097, 32768, 32769, 100_000, BUFFER_BYTES_MAX];

pub(crate) fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
pub(crate) fn spin_until<T>(what: &str, mut find: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::yield_now();
    }
}

/// Passes on the result of a handshake, unless that timed out. Then the error is the payload of a
/// panic, so that a caller on a machine that stalls can tell it from other failures.
#[track_caller]
pub(crate) fn in_time<T>(result: Result<T, Error>) -> Result<T, Error> {
    match result {
        Err(error @ (Error::Timeout(_) | Error::Unreachable)) => {
            eprintln!("{error}");
            std::panic::panic_any(error)
        }
        result => result,
    }
}

/// A listener, and the control thread of both ends.
pub(crate) struct Site {
    pub listener: Listener,
    pub control: Runtime,
    pub settings: Settings,
    /// The dialer's. The listener has the default.
    pub encryption: Encryption,
}

pub(crate) fn secret() -> Secrets {
    Secret::new("shared").into()
}

pub(crate) async fn admit(listener: &mut Listener) -> Result<ConnectRequest, Error> {
    listener.accept().await.unwrap().authenticate(&secret()).await
}

/// What the control thread knows of a core.
pub(crate) struct Core {
    handle: PollerHandle,
    arena: Arena,
    pub endpoint_context: EndpointContext,
}

impl Core {
    pub(crate) fn new(settings: Settings) -> Self {
        let (handle, arena) = (PollerHandle::new().unwrap(), Arena::new(POOL_BYTES_MIN).unwrap());
        Self {
            endpoint_context: EndpointContext::new(
                handle.clone(),
                arena.region().clone(),
                settings,
            ),
            handle,
            arena,
        }
    }

    pub(crate) fn start(self) -> (Poller, Pool, EndpointContext) {
        (Poller::new(&self.handle).unwrap(), Pool::new(self.arena), self.endpoint_context)
    }
}

/// One end, before it moves to its thread.
pub(crate) struct Unattached(Core, Connection);

impl Site {
    pub(crate) fn new(address: &str) -> Self {
        let control = Runtime::new().unwrap();
        let (address, encryption) = (address.parse().unwrap(), Encryption::Auto);
        let listener = control.block_on(Listener::bind(&address, &secret(), encryption));
        Self { listener: listener.unwrap(), control, settings: Settings::default(), encryption }
    }

    pub(crate) fn address(&self) -> Address {
        self.listener.address().clone()
    }

    /// The dialer's end, and the listener's, each on a core of its own.
    pub(crate) fn connect(&mut self) -> [Unattached; 2] {
        let [near, far] = [(); 2].map(|()| Core::new(self.settings));
        let [dialed, accepted] = self.link(&near.endpoint_context, &far.endpoint_context);
        [Unattached(near, dialed), Unattached(far, accepted)]
    }

    pub(crate) fn link(
        &mut self,
        near: &EndpointContext,
        far: &EndpointContext,
    ) -> [Connection; 2] {
        let (address, encryption) = (self.address(), self.encryption);
        let dialing = async {
            let offer = in_time(dial(&address, &secret(), encryption, b"request").await).unwrap();
            assert_eq!(offer.reply(), b"reply");
            assert_eq!(offer.is_encrypted(), encryption == Encryption::Always);
            in_time(offer.open(near).await).unwrap()
        };
        let accepting = async {
            let request = in_time(admit(&mut self.listener).await).unwrap();
            assert_eq!(request.body(), b"request");
            in_time(request.accept(b"reply", far).await).unwrap()
        };
        let (dialed, accepted) = self.control.block_on(async { tokio::join!(dialing, accepting) });
        [dialed, accepted]
    }
}

pub(crate) struct End {
    pub endpoint: Option<Endpoint>,
    pub poller: Poller,
    pub pool: Pool,
    pub sent: usize,
    pub received: usize,
}

pub(crate) fn header(number: usize) -> Header {
    noise(number as u64, size_of::<Header>()).try_into().unwrap()
}

impl End {
    pub(crate) fn new(Unattached(core, connection): Unattached) -> Self {
        let (mut poller, pool, _) = core.start();
        let endpoint = Some(connection.attach(&mut poller, pool.clone()).unwrap());
        Self { endpoint, poller, pool, sent: 0, received: 0 }
    }

    pub(crate) fn endpoint(&mut self) -> &mut Endpoint {
        self.endpoint.as_mut().unwrap()
    }

    /// Sends the next message of a series that the other end can predict.
    pub(crate) fn send(&mut self, size_of: impl Fn(usize) -> usize) -> bool {
        let (number, length) = (self.sent, size_of(self.sent));
        let Some(payload) = self.pool.copy_of(&noise(number as u64, length)) else { return false };
        let was_taken = self.endpoint().send(&header(number), Some(&payload));
        self.sent += usize::from(was_taken);
        was_taken
    }

    pub(crate) fn receive(&mut self, size_of: impl Fn(usize) -> usize) -> Result<bool, Error> {
        let Some(Message { header: found, payload }) = self.endpoint().receive()? else {
            return Ok(false);
        };
        let (number, length) = (self.received, size_of(self.received));
        assert_eq!((found, payload.is_some()), (header(number), length > 0), "message {number}");
        assert!(
            payload.as_deref().unwrap_or_default() == noise(number as u64, length),
            "payload {number}"
        );
        self.received += 1;
        Ok(true)
    }

    pub(crate) fn turn(&mut self) {
        self.poller.poll();
        while self.poller.take_deferred_drop().is_some() {}
        if let Some(endpoint) = &mut self.endpoint {
            endpoint.flush().unwrap();
        }
    }
}

/// Gives both ends their turns until `step` returns true.
#[track_caller]
pub(crate) fn run_until(ends: &mut [End; 2], mut step: impl FnMut(&mut End, &mut End) -> bool) {
    let deadline = Instant::now() + WAIT_TIMEOUT;
    let [near, far] = ends;
    while !step(near, far) {
        assert!(Instant::now() < deadline, "stuck at {} and {}", near.received, far.received);
        near.turn();
        far.turn();
        thread::yield_now();
    }
}

pub(crate) fn mixed(number: usize) -> usize {
    SIZES[fastrand::Rng::with_seed(number as u64).usize(..SIZES.len())]
}
