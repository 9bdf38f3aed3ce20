//! The client's own control thread: it finds a relay, watches connections and keeps time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use tercet_fabric::{Address, Connection, Owner, Remains, Secret, Waker, dial};
use tercet_native::{Caller, HEARTBEAT, Hello, NATIVE_VERSION, Welcome};
use tercet_protocol::RunId;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::{Error, Options};

/// A frozen relay's kernel takes the connection, and then nothing more comes. A relay that has just
/// started may keep a client waiting for 2 s.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(2500);

/// The outcome of one pass over the addresses.
pub(crate) type Found = Result<(Connection, Welcome), String>;

enum Order {
    Find { after: Duration },
    Dispose(Remains),
}

pub(crate) struct Dialer {
    orders: Option<UnboundedSender<Order>>,
    pub found: mpsc::Receiver<Found>,
    ticks: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

struct Search {
    addresses: Vec<Address>,
    secret: Secret,
    hello: Hello,
    owner: Owner,
}

impl Dialer {
    pub(crate) fn spawn(options: &Options, owner: Owner, waker: Arc<Waker>) -> Result<Self, Error> {
        let addresses = options.addresses.iter().map(|address| address.trim().parse());
        let addresses: Vec<_> = addresses.collect::<Result<_, _>>().map_err(Error::Invalid)?;
        if addresses.is_empty() {
            return Err(Error::Invalid("no relay address was given".into()));
        }
        let mut client = RunId::default();
        getrandom::fill(&mut client.0).map_err(Error::resources)?;
        let (volume, caller) = (options.volume.clone(), Caller { client, attempt: 0 });
        let hello = Hello { native: NATIVE_VERSION, volume, volume_id: None, caller };
        let search = Search { addresses, secret: options.secret.clone(), hello, owner };

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (runtime, ticks) = (runtime.map_err(Error::resources)?, Arc::<AtomicU64>::default());
        let ((orders, inbox), (report, found)) = (unbounded_channel(), mpsc::channel());
        runtime.spawn(keep_time(ticks.clone(), waker.clone()));
        let thread = thread::Builder::new().name("tercet-client".into()).spawn(move || {
            runtime.block_on(obey(inbox, search, &report, &waker));
            // A name lookup that hangs is not waited for.
            runtime.shutdown_background();
        });
        Ok(Self {
            orders: Some(orders),
            found,
            ticks,
            thread: Some(thread.map_err(Error::resources)?),
        })
    }

    fn order(&self, order: Order) {
        self.orders.iter().zip([order]).for_each(|(orders, order)| _ = orders.send(order));
    }

    /// One [`Found`] follows.
    pub(crate) fn find(&self, after: Duration) {
        self.order(Order::Find { after });
    }

    pub(crate) fn dispose(&self, remains: Remains) {
        self.order(Order::Dispose(remains));
    }

    /// Rises once a heartbeat, which spares each poll a look at the clock.
    pub(crate) fn ticks(&self) -> u64 {
        self.ticks.load(Relaxed)
    }
}

impl Drop for Dialer {
    fn drop(&mut self) {
        self.orders = None;
        self.thread.take().into_iter().for_each(|thread| _ = thread.join());
    }
}

/// Also ends each sleep of the application's, so that it needs no timeout of its own.
async fn keep_time(ticks: Arc<AtomicU64>, waker: Arc<Waker>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        ticks.fetch_add(1, Relaxed);
        waker.wake();
    }
}

async fn obey(
    mut inbox: UnboundedReceiver<Order>,
    mut search: Search,
    report: &mpsc::Sender<Found>,
    waker: &Waker,
) {
    while let Some(after) = next_search(&mut inbox).await {
        let pass = async {
            tokio::time::sleep(after).await;
            search.pass().await
        };
        tokio::select! {
            found = pass => drop(report.send(found)),
            // No second search is ordered meanwhile, so this ends only with the client.
            _ = next_search(&mut inbox) => return,
        }
        waker.wake();
    }
}

async fn next_search(inbox: &mut UnboundedReceiver<Order>) -> Option<Duration> {
    loop {
        match inbox.recv().await? {
            Order::Find { after } => return Some(after),
            Order::Dispose(remains) => drop(remains),
        }
    }
}

impl Search {
    /// The relay that was used last is tried last.
    async fn pass(&mut self) -> Found {
        let mut reasons = Vec::new();
        for _ in 0..self.addresses.len() {
            let address = self.addresses[0].clone();
            self.addresses.rotate_left(1);
            match self.try_relay(&address).await {
                Ok(found) => return Ok(found),
                Err(reason) => reasons.push(format!("{address}: {reason}")),
            }
        }
        Err(reasons.join("; "))
    }

    async fn try_relay(&mut self, address: &Address) -> Found {
        self.hello.caller.attempt += 1;
        let hello = serde_json::to_vec(&self.hello).expect("plain data");
        let offer = tokio::time::timeout(ANSWER_TIMEOUT, dial(address, &self.secret, &hello)).await;
        let offer = offer.map_err(|_| "it does not answer")?.map_err(|error| error.to_string())?;
        let welcome: Welcome =
            serde_json::from_slice(offer.reply()).map_err(|_| "a malformed reply")?;
        let connection = offer.open(&self.owner).await.map_err(|error| error.to_string())?;
        (self.hello.volume, self.hello.volume_id) =
            (Some(welcome.volume.clone()), Some(welcome.volume_id));
        Ok((connection, welcome))
    }
}
