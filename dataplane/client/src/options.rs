//! Where and how to connect.

use std::time::Duration;

use tercet_fabric::{Encryption, Secret, Secrets, Settings};
use tercet_memory::POOL_BYTES_MIN;

use crate::{BlockingClient, Client, Error, Identity};

/// Where and how to connect. It is a plain value, which can open any number of clients.
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) addresses: Vec<String>,
    pub(crate) volume: Option<String>,
    pub(crate) secrets: Secrets,
    pub(crate) encryption: Encryption,
    pub(crate) is_read_only: bool,
    pub(crate) settings: Settings,
    pub(crate) pool_bytes: usize,
    pub(crate) reconnect_timeout: Option<Duration>,
    pub(crate) resends_writes: bool,
    pub(crate) waits_while_refused: bool,
    pub(crate) spin: Duration,
    pub(crate) identity: Option<Identity>,
}

impl Options {
    /// Each address is `rdma:HOST:PORT`, `shm:PATH` or `tcp:HOST:PORT`, as given to a relay's
    /// `--native`. The client uses whichever relay serves the volume.
    pub fn new(addresses: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            addresses: addresses.into_iter().map(Into::into).collect(),
            volume: None,
            secrets: Secrets::default(),
            encryption: Encryption::default(),
            is_read_only: false,
            settings: Settings { releases_promptly: true, ..Settings::default() },
            pool_bytes: POOL_BYTES_MIN,
            reconnect_timeout: None,
            resends_writes: true,
            waits_while_refused: false,
            spin: Duration::from_micros(50),
            identity: None,
        }
    }

    /// A volume's name, or `VOLUME/SNAPSHOT` to read a snapshot. By default, the relay's first volume.
    pub fn volume(self, name: impl Into<String>) -> Self {
        Self { volume: Some(name.into()), ..self }
    }

    /// The content of the relay's `--secret-file`, or of a key file from `tercet access grant`. White
    /// space at either end does not count.
    pub fn secret(self, secret: impl AsRef<[u8]>) -> Self {
        Self { secrets: Secret::from_text(secret.as_ref()).into(), ..self }
    }

    /// When the client wants a `tcp:` connection encrypted. By default, unless the relay has a
    /// loopback address. It is also encrypted if only the relay wants that.
    pub fn encryption(self, encryption: Encryption) -> Self {
        Self { encryption, ..self }
    }

    /// Opens the volume only for reading, so that writes fail with [`Error::ReadOnly`]. Such a client
    /// does not count on a volume that admits one writer at a time.
    pub fn read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// From 16 MiB, the default, to 4 GiB. RDMA locks the pool in memory.
    pub fn pool_bytes(self, pool_bytes: usize) -> Self {
        Self { pool_bytes, ..self }
    }

    /// Requests fail once they have waited this long for a relay that serves. Noticing that one does
    /// not takes up to 2 s more. By default they wait for ever, unless the client has a volume's key
    /// and every relay has refused it for 3 s.
    pub fn reconnect_timeout(self, timeout: Duration) -> Self {
        Self { reconnect_timeout: Some(timeout), ..self }
    }

    /// By default an unanswered write is sent again after a reconnection, and so may take effect twice:
    /// the second time, over what another client has written there meanwhile. If clients share sectors,
    /// turn this off, and such a write fails with [`Error::Interrupted`].
    pub fn resend_writes(self, resends_writes: bool) -> Self {
        Self { resends_writes, ..self }
    }

    /// Keeps requests waiting while every relay refuses the client's key, as for a filesystem, which
    /// an error would stop for good. By default they fail after 3 s of that.
    pub fn wait_while_refused(self) -> Self {
        Self { waits_while_refused: true, ..self }
    }

    /// Goes on as a client of an earlier process on this host, since its last boot. To the relays
    /// that is a reconnection: nothing that the earlier one sent can take effect later, a volume with
    /// one writer takes it back, and a volume that was replaced or rolled back refuses it.
    ///
    /// Two clients with one identity keep closing each other's connections.
    pub fn resume(self, identity: Identity) -> Self {
        Self { identity: Some(identity), ..self }
    }

    /// How long [`Client::wait`] polls before it sleeps. By default, 50 µs.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// Whether an RDMA card may place data in any order. By default it may, where it can.
    pub fn relaxed_ordering(mut self, is_allowed: bool) -> Self {
        self.settings.relaxed_ordering = is_allowed;
        self
    }

    /// The IP header's traffic class byte, for RDMA and TCP.
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.settings.traffic_class = Some(class);
        self
    }

    /// Tries each address once, and blocks meanwhile.
    pub fn connect(&self) -> Result<Client, Error> {
        Client::connect(self)
    }

    /// Connects as [`connect`](Self::connect) does, and returns a client whose calls block until
    /// they are answered.
    pub fn connect_blocking(&self) -> Result<BlockingClient, Error> {
        self.connect().map(BlockingClient::new)
    }
}
