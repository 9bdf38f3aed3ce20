//! Looks up host names, and keeps each name's last good answer through an outage of the name servers.

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Mutex;
use std::time::Duration;

use tokio::sync::watch;

use crate::Error;

/// How long a lookup may take before a name's last good answer is used in its place.
const FRESH_ANSWER_TIMEOUT: Duration = Duration::from_millis(250);
/// How long the first lookup of a name may take. It allows for one name server that is silent.
const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(12);
/// Beyond this many names, the idle ones are forgotten.
const NAMES_MAX: usize = 4096;

/// What is known of one name. The addresses have port 0.
#[derive(Debug, Default)]
struct Lookups {
    is_running: bool,
    last_good: Vec<SocketAddr>,
    last_error: String,
}

type LookUp = fn(&str) -> io::Result<Vec<SocketAddr>>;

pub(crate) struct Resolver {
    names: Mutex<BTreeMap<String, watch::Sender<Lookups>>>,
    look_up: LookUp,
}

pub(crate) static SYSTEM: Resolver =
    Resolver::new(|host| Ok((host, 0).to_socket_addrs()?.collect()));

impl Resolver {
    const fn new(look_up: LookUp) -> Self {
        Self { names: Mutex::new(BTreeMap::new()), look_up }
    }

    /// The addresses of a host, with port 0. Every call asks again, since a host may have moved.
    pub(crate) async fn resolve(&self, host: &str) -> Result<Vec<SocketAddr>, Error> {
        if let Ok(address) = host.parse() {
            return Ok(vec![SocketAddr::new(address, 0)]);
        }
        let mut lookups = self.start(host);
        let is_known = !lookups.borrow().last_good.is_empty();
        let limit = if is_known { FRESH_ANSWER_TIMEOUT } else { FIRST_ANSWER_TIMEOUT };
        _ = tokio::time::timeout(limit, lookups.wait_for(|lookups| !lookups.is_running)).await;
        match &*lookups.borrow() {
            Lookups { last_good, .. } if !last_good.is_empty() => Ok(last_good.clone()),
            Lookups { is_running: true, .. } => Err(Error::Timeout("resolving the host name")),
            Lookups { last_error, .. } => Err(Error::Io {
                action: "resolving the host name",
                cause: io::Error::other(last_error.clone()),
            }),
        }
    }

    /// A name has one lookup at a time, on a thread of its own, since a lookup cannot be cancelled.
    fn start(&self, host: &str) -> watch::Receiver<Lookups> {
        let mut names = self.names.lock().expect("no holder panics");
        if names.len() >= NAMES_MAX {
            names.retain(|_, lookups| lookups.borrow().is_running);
        }
        let lookups = names.entry(host.into()).or_default();
        if lookups.send_if_modified(|lookups| !std::mem::replace(&mut lookups.is_running, true)) {
            let (own, host, look_up) = (lookups.clone(), host.to_owned(), self.look_up);
            let thread = std::thread::Builder::new().name("tercet-lookup".into());
            if let Err(cause) = thread.spawn(move || finish(&own, look_up(&host))) {
                finish(lookups, Err(cause));
            }
        }
        lookups.subscribe()
    }
}

fn finish(lookups: &watch::Sender<Lookups>, answer: io::Result<Vec<SocketAddr>>) {
    lookups.send_modify(|lookups| {
        lookups.is_running = false;
        match answer {
            Ok(found) if found.is_empty() => lookups.last_error = "it has no address".into(),
            Ok(found) => lookups.last_good = found,
            Err(cause) => lookups.last_error = cause.to_string(),
        }
    });
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

    use super::*;

    #[tokio::test]
    async fn a_name_keeps_its_last_good_address_and_follows_a_move() {
        static LOOKUPS: AtomicU8 = AtomicU8::new(0);
        let resolver = Resolver::new(|_| match LOOKUPS.fetch_add(1, SeqCst) {
            count @ (1 | 3) => Ok(vec![SocketAddr::from(([192, 0, 2, count], 0))]),
            0 | 2 => Err(io::Error::other("no such name")),
            _ => loop {
                std::thread::park();
            },
        });
        assert!(resolver.resolve("a").await.unwrap_err().to_string().contains("no such name"));
        let mut seen = Vec::new();
        while LOOKUPS.load(SeqCst) < 5 {
            seen.push(resolver.resolve("a").await.unwrap()[0].ip().to_string());
        }
        seen.push(resolver.resolve("a").await.unwrap()[0].ip().to_string());
        seen.dedup();
        assert_eq!(seen, ["192.0.2.1", "192.0.2.3"]);
        assert_eq!(LOOKUPS.load(SeqCst), 5, "a second thread waits for the silent server");
    }
}
