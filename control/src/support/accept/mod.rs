//! The loop that takes connections, for every kind of listener.

mod handshakes;

use std::cell::RefCell;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, sleep_until};

pub(crate) use handshakes::Source;
use handshakes::{Handshakes, Next};

/// An error of `accept`, such as running out of descriptors, would otherwise repeat at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A connection's place among its listener's handshakes. Dropping the last clone frees it.
///
/// The listener revokes a place that another address needs, and its holder must then close.
#[derive(Clone)]
pub(crate) struct Place(Rc<PlaceState>);

struct PlaceState {
    /// The listener revokes the place by dropping the sender.
    revocation: watch::Receiver<()>,
    free: Box<dyn Fn()>,
}

impl Drop for PlaceState {
    fn drop(&mut self) {
        (self.free)();
    }
}

impl Place {
    pub(crate) const REVOKED: &str = "its address had too many slow handshakes";

    /// A place that no listener counts or revokes, for a connection that is limited in another way.
    /// It keeps `guard`.
    pub(crate) fn apart(guard: impl Sized + 'static) -> Self {
        let (sender, revocation) = watch::channel(());
        let kept = (sender, guard);
        Self(Rc::new(PlaceState { revocation, free: Box::new(move || _ = &kept) }))
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.0.revocation.has_changed().is_err()
    }

    /// Runs a part of the handshake, and fails if the place is revoked first.
    pub(crate) async fn hold<T>(&self, part: impl Future<Output = T>) -> io::Result<T> {
        let mut revocation = self.0.revocation.clone();
        tokio::select! {
            biased;
            output = part => Ok(output),
            _ = revocation.changed() => Err(io::Error::other(Self::REVOKED)),
        }
    }
}

/// Gives each connection to `start`, with a place to hold until its handshake is over. `address_of`
/// gives `None` for a Unix socket. An error of `accept` goes to `report`, and the loop goes on.
pub(crate) async fn accept_loop<T: 'static>(
    mut accept: impl AsyncFnMut() -> Result<T>,
    address_of: impl Fn(&T) -> Option<IpAddr>,
    mut start: impl FnMut(T, Place),
    report: impl Fn(anyhow::Error),
) -> Result<()> {
    let handshakes = Rc::new(RefCell::new(Handshakes::<T, watch::Sender<()>>::new()));
    let changed = Rc::new(Notify::new());
    // It goes on while the places are full, since another address may be next in the backlog.
    let take = async {
        loop {
            match accept().await {
                Ok(connection) => {
                    let source = Source::of(address_of(&connection));
                    if let Some(source) = handshakes.borrow_mut().add(source, connection) {
                        report(anyhow!("closed a connection of {source}, which has too many"));
                    }
                    changed.notify_one();
                }
                Err(error) => {
                    report(error);
                    sleep(PAUSE_AFTER_ERROR).await;
                }
            }
        }
    };
    let give_places = async {
        loop {
            let (sender, revocation) = watch::channel(());
            let next = handshakes.borrow_mut().next(Instant::now(), sender);
            match next {
                Next::Start(connection, id) => {
                    let (handshakes, changed) = (Rc::downgrade(&handshakes), changed.clone());
                    let free = Box::new(move || {
                        if let Some(handshakes) = handshakes.upgrade() {
                            handshakes.borrow_mut().finish(id);
                            changed.notify_one();
                        }
                    });
                    start(connection, Place(Rc::new(PlaceState { revocation, free })));
                }
                Next::WaitUntil(due) => tokio::select! {
                    () = changed.notified() => {}
                    () = sleep_until(due.into()) => {}
                },
                Next::Wait => changed.notified().await,
            }
        }
    };
    tokio::select! {
        biased;
        never = give_places => never,
        never = take => never,
    }
}
