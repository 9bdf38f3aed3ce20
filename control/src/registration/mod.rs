//! A replica host's entry in etcd. It watches only its own keys and the cluster's id, and writes only
//! when something has changed, so a thousand hosts cost etcd little.

mod disk;

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use tercet_fabric::Address;
use tercet_protocol::ClusterId;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::catalog::{HostSpace, Presence, Registration};
use crate::config::ReplicaAddress;
use crate::election::{Key, Snapshot};
use crate::etcd::{Connection, LeaseTerms, TIMEOUT, apply};
use crate::log::events::Entry;
use crate::placement::{Registrar, Step};
use crate::replica::{Host, Replicas};
use crate::runtime::Runtime;
use crate::status::RegistrationStatus;
use crate::support::{off_thread, unix_ms};
use disk::Label;

/// No failover waits for this lease, so it is longer than a relay's, and cheaper.
const LEASE: LeaseTerms = LeaseTerms {
    seconds: 5,
    renew_every: Duration::from_millis(1500),
    renewal_timeout: Duration::from_millis(1500),
};
const RETRY_EVERY: Duration = Duration::from_millis(500);
/// How long `ready` waits for etcd.
const START_TIMEOUT: Duration = Duration::from_secs(2);
const MEASURE_EVERY: Duration = Duration::from_secs(30);
/// After a copy has come or gone, the least pause before the next measurement. A measurement looks
/// at every image, so the pause is also this many times as long as the last one took.
const MEASURE_SPACING: (Duration, u32) = (Duration::from_millis(500), 20);
/// A creation that finds no room waits a little longer than this for news of a deletion.
const MEASURE_PAUSE_MAX: Duration = Duration::from_millis(1500);
const DISK_TIMEOUT: Duration = Duration::from_secs(30);

/// The two looks at the disk. They run apart, so that a slow write holds up no news of space.
#[derive(Clone, Copy)]
enum Look {
    Measurement,
    Write,
}

pub(crate) struct Registered {
    runtime: Rc<Runtime>,
    host: Rc<Host>,
    label: Label,
    overcommit: f64,
    registrar: RefCell<Registrar>,
    /// The host has something new to say.
    news: Notify,
    write_due: Notify,
    /// What each [`Look`] has last found wrong.
    faults: RefCell<[Option<String>; 2]>,
    connection: RefCell<Option<Connection>>,
    /// Why the cluster cannot use the host. `None` until etcd has been tried.
    standing: RefCell<Option<Result<(), String>>>,
    has_left: Cell<bool>,
}

impl Registered {
    /// `None` unless the process is a host. `bound` is its first listener, with the real port.
    pub(crate) async fn start(
        runtime: &Rc<Runtime>,
        replicas: &Replicas,
        bound: Option<&Address>,
    ) -> Result<Option<Rc<Self>>> {
        let config = &runtime.config;
        let (Some(own), Some(first), Some(bound)) = (&config.host, config.replicas.first(), bound)
        else {
            return Ok(None);
        };
        let address = match (&own.advertise, &first.listen.0) {
            (Some(advertised), _) => &advertised.0,
            (None, Address::Rdma(place) | Address::Tcp(place)) if place.port == 0 => bound,
            (None, listen) => listen,
        };
        let host = replicas.host_at(&first.listen.0).context("its listener has no directory")?;
        let (directory, given, name) =
            (host.directory(), config.name.is_some(), config.own_name()?);
        let label = off_thread(move || Label::open(&directory, name, given)).await?;
        host.set_disk(label.disk);
        let registration = Registration {
            zone: own.zone.clone(),
            address: ReplicaAddress::Fabric(address.clone()).absolute(),
            disk: Some(label.disk),
            cluster: None,
            space: HostSpace::default(),
        };
        let since_unix_ms = unix_ms(SystemTime::now());
        let presence = Presence { run: runtime.id, since_unix_ms, registration, fault: None };
        let registered = Rc::new(Self {
            runtime: runtime.clone(),
            registrar: Registrar::new(label.name.clone(), presence).into(),
            host,
            label,
            overcommit: own.overcommit,
            news: Notify::new(),
            write_due: Notify::new(),
            faults: RefCell::default(),
            connection: RefCell::default(),
            standing: RefCell::default(),
            has_left: Cell::new(false),
        });
        runtime.spawn(registered.clone().run());
        Ok(Some(registered))
    }

    /// Waits a moment for etcd, so that a volume can be placed here as soon as the host is ready.
    pub(crate) async fn until_tried(&self) {
        _ = timeout(START_TIMEOUT, self.runtime.until(|| self.standing.borrow().is_some())).await;
    }

    pub(crate) fn status(&self) -> RegistrationStatus {
        let Registration { zone, address, .. } = &self.registrar.borrow().own.registration;
        let standing = self.standing.borrow().clone();
        let reason = standing.unwrap_or_else(|| Err("etcd has not answered yet".into())).err();
        RegistrationStatus {
            name: self.label.name.to_string(),
            zone: zone.as_ref().map(ToString::to_string),
            address: address.to_string(),
            registered: reason.is_none(),
            reason,
        }
    }

    /// Tells the cluster at once, and not when the lease runs out.
    pub(crate) async fn leave(&self) {
        if let Some(connection) = self.connection.take() {
            connection.revoke_lease().await;
        }
    }

    async fn run(self: Rc<Self>) -> Result<()> {
        self.measure().await;
        tokio::select! {
            () = self.keep_measuring() => {}
            () = self.keep_writing() => {}
            () = self.keep_session() => self.leave().await,
        }
        Ok(())
    }

    /// Runs `work` off this thread. The host has a fault while it is overdue, and if it fails.
    async fn look<T: Send + 'static>(
        &self,
        look: Look,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Option<T> {
        let note = |fault| {
            let mut faults = self.faults.borrow_mut();
            faults[look as usize] = fault;
            self.registrar.borrow_mut().own.fault = faults.iter().flatten().next().cloned();
            self.news.notify_one();
        };
        let mut working = std::pin::pin!(off_thread(work));
        let outcome = match timeout(DISK_TIMEOUT, &mut working).await {
            Ok(outcome) => outcome,
            Err(_) => {
                note(Some("its disk does not answer".into()));
                working.await
            }
        };
        note(outcome.as_ref().err().map(|error| format!("its disk has failed: {error:#}")));
        outcome.ok()
    }

    async fn measure(&self) {
        let (directory, label) = (self.host.directory(), self.label.clone());
        if let Some(space) = self.look(Look::Measurement, move || label.measure(&directory)).await {
            self.registrar.borrow_mut().own.registration.space = HostSpace {
                free_bytes: space.free,
                promised_bytes: space.promised,
                capacity_bytes: space.capacity,
                limit_bytes: (space.capacity as f64 * self.overcommit) as u64,
            };
            self.write_due.notify_one();
        }
    }

    async fn keep_writing(&self) {
        loop {
            self.write_due.notified().await;
            let directory = self.host.directory();
            self.look(Look::Write, move || Ok(directory.try_disk()?)).await;
        }
    }

    async fn keep_measuring(&self) {
        loop {
            _ = timeout(MEASURE_EVERY, self.host.until_changed()).await;
            let began = Instant::now();
            self.measure().await;
            let pause = began.elapsed() * MEASURE_SPACING.1;
            sleep(pause.clamp(MEASURE_SPACING.0, MEASURE_PAUSE_MAX)).await;
        }
    }

    /// Returns once an operator has removed the host.
    async fn keep_session(&self) {
        let (config, mut lease, mut failures) = (&self.runtime.config, None, 0);
        for endpoint in config.etcd.iter().cycle() {
            let attempt = async {
                let (prefix, credentials) = (&config.etcd_prefix, self.runtime.etcd_credentials());
                let connection =
                    Connection::open(&endpoint.place, prefix, credentials, lease, LEASE).await?;
                lease = Some(connection.lease);
                self.connection.replace(Some(connection.clone()));
                tokio::select! {
                    ended = connection.keep_lease() => ended,
                    ended = self.attend(&connection, &mut failures) => ended,
                }
            };
            let Err(error) = attempt.await;
            if self.has_left.get() {
                return;
            }
            failures += 1;
            if failures > config.etcd.len() {
                self.note(Err(format!("etcd is lost: {endpoint}: {error:#}")));
                sleep(RETRY_EVERY).await;
            }
        }
    }

    async fn attend(&self, connection: &Connection, failures: &mut usize) -> Result<Infallible> {
        let (log, name, mut snapshot) = (&self.runtime.log, &self.label.name, Snapshot::default());
        let (keys, _, mut cluster) = connection.list_and_watch(&Key::Cluster.to_string()).await?;
        apply(log, &mut snapshot, keys);
        let (keys, _, mut own) = connection.list_and_watch(&format!("hosts/{name}/")).await?;
        apply(log, &mut snapshot, keys);
        let mut checked = None;
        loop {
            let id = snapshot.cluster().and_then(|cluster| cluster.id);
            if checked.replace(id) != Some(id) {
                self.find_cluster(id).await;
            }
            let step = self.registrar.borrow_mut().next_step(&snapshot, connection.lease);
            let is_change_due = matches!(step, Step::Commit(_));
            match step {
                Step::Commit(change) => _ = connection.commit(change).await?,
                Step::Registered => self.note(Ok(())),
                Step::OtherDisk => self.note(Err(format!(
                    "its directory is not the one that the host {name} had; mount that disk and \
                     restart, or if this disk replaces it, run `tercet host refill {name}`"
                ))),
                Step::Refused(cause) => self.note(Err(cause)),
                Step::Removed => {
                    self.note(Err("it has been removed, and registers again if restarted".into()));
                    self.has_left.set(true);
                    anyhow::bail!("it has been removed");
                }
            }
            // Whether or not a transaction was carried out, some key has changed.
            let changes = tokio::select! {
                changes = connection.next_changes(&mut own) => changes?,
                changes = connection.next_changes(&mut cluster) => changes?,
                () = self.news.notified(), if !is_change_due => Vec::new(),
                () = sleep(TIMEOUT), if is_change_due => anyhow::bail!("its watch is behind"),
            };
            apply(log, &mut snapshot, changes);
            *failures = 0;
        }
    }

    /// Finds out whose copies the host has. It is `theirs` if any copy says so.
    async fn find_cluster(&self, theirs: Option<ClusterId>) {
        let directory = self.host.directory();
        let found = off_thread(move || disk::cluster_of(&directory, theirs)).await;
        self.registrar.borrow_mut().own.registration.cluster = found;
    }

    fn note(&self, standing: Result<(), String>) {
        let before = self.standing.replace(Some(standing.clone()));
        if before.as_ref() == Some(&standing) {
            return;
        }
        let name = &self.label.name;
        let (event, cause) = match standing {
            Ok(()) => {
                let address = self.registrar.borrow().own.registration.address.clone();
                info!("this is the host {name}, at {address}");
                ("registered", format!("as {name}, at {address}"))
            }
            Err(cause) => {
                let line = format!("the cluster cannot use the host {name}: {cause}");
                if !self.runtime.log.admits(&line) {
                    return;
                }
                warn!("{line}");
                ("unregistered", cause)
            }
        };
        let entry = Entry { event: event.into(), cause: Some(cause), ..Entry::default() };
        self.runtime.log.record_change("registration", entry);
        self.runtime.announce_change();
    }
}
