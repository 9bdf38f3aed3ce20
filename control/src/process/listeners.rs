//! Opens all the listeners that a config asks for.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use rustix::process::{Resource, geteuid, getrlimit};
use tercet_fabric::{Address, Encryption, HostPort, Listener, Secrets};
use tercet_memory::CLIENT_POOL_BYTES;
use tracing::warn;

use crate::config::{ListenAddress, NbdAddress, Size, VolumeName};
use crate::frontends::{native, nbd, nvme};
use crate::observe::Parts;
use crate::relay::listen_for_mirrors;
use crate::support::listen::bind_all;

/// The addresses that are listened on, with their real ports.
pub(super) struct Bound {
    pub listeners: Vec<Address>,
    pub nbd: Vec<NbdAddress>,
    pub native: Vec<Address>,
    pub nvme: Vec<Address>,
    pub mirror: Vec<Address>,
}

fn warn_of_memlock(address: &Address, pool: Size) {
    let memlock = getrlimit(Resource::Memlock).current.filter(|&limit| limit < pool.0);
    if let (Address::Rdma(_), Some(limit), false) = (address, memlock, geteuid().is_root()) {
        warn!(
            "{address}: its peers need at least {pool} of locked memory, and the limit is {}; raise it \
             with `ulimit -l unlimited` or LimitMEMLOCK=infinity",
            Size(limit)
        );
    }
}

/// Returns a listener for each address that this one stands for.
async fn bind(
    address: &Address,
    secrets: &Secrets,
    encryption: Encryption,
    pool: Size,
) -> Result<Vec<Listener>> {
    warn_of_memlock(address, pool);
    let bind_each = async |place: &HostPort, provider: fn(HostPort) -> Address| {
        let bind_one = async |wanted: SocketAddr| {
            let listener = Listener::bind(&provider(wanted.into()), secrets, encryption).await?;
            let (Address::Rdma(bound) | Address::Tcp(bound)) = listener.address() else {
                unreachable!("it has a port")
            };
            let port = bound.port;
            Ok((listener, port))
        };
        bind_all(place, bind_one).await
    };
    let bound = match address {
        Address::Rdma(place) => bind_each(place, Address::Rdma).await,
        Address::Tcp(place) => bind_each(place, Address::Tcp).await,
        Address::Shm(_) => Listener::bind(address, secrets, encryption)
            .await
            .map(|listener| vec![listener])
            .map_err(Into::into),
    };
    bound.with_context(|| format!("listener {address}"))
}

/// Binds them all before any takes a peer, so that a failure here leaves nothing to stop.
pub(super) async fn open(
    Parts { runtime, replicas, relay, nvme: target, .. }: &Parts,
) -> Result<Bound> {
    let (config, secrets) = (&runtime.config, &runtime.secrets());
    let pool = Size(config.share_size().stock_bytes() as u64);
    let (mut for_relays, mut for_native, mut for_nbd, mut for_nvme) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (index, replica) in config.replicas.iter().enumerate() {
        for_relays.extend(
            bind(&replica.listen.0, secrets, config.encryption, pool)
                .await?
                .into_iter()
                .map(|listener| (index, listener)),
        );
    }
    let default =
        config.is_relay().then(|| ListenAddress(Address::Shm(config.dir.join("native.sock"))));
    for address in config.native.as_deref().unwrap_or(default.as_slice()) {
        for_native.extend(
            bind(&address.0, secrets, config.encryption, Size(CLIENT_POOL_BYTES as u64)).await?,
        );
    }
    let default = config.is_relay().then(|| NbdAddress::Unix(config.dir.join("nbd.sock")));
    for address in config.nbd.as_deref().unwrap_or(default.as_slice()) {
        for_nbd.extend(nbd::Listener::bind(address, config).await?);
    }
    for address in &config.nvme {
        warn_of_memlock(&address.to_address(), pool);
        for_nvme.extend(nvme::Listener::bind(address, config).await?);
    }
    let for_mirrors = match &config.mirror_listen {
        Some(address) => {
            bind(
                &Address::Tcp(address.0.clone()),
                &runtime.mirror_secrets(),
                config.encryption,
                pool,
            )
            .await?
        }
        None => Vec::new(),
    };
    if !for_nvme.is_empty() {
        relay
            .announce_nvme_listeners(&for_nvme.iter().map(|(_, port)| *port).collect::<Vec<_>>())?;
        target.start().await?;
    }

    let bound = Bound {
        listeners: for_relays.iter().map(|(_, listener)| listener.address().clone()).collect(),
        native: for_native.iter().map(|listener| listener.address().clone()).collect(),
        mirror: for_mirrors.iter().map(|listener| listener.address().clone()).collect(),
        nbd: for_nbd.iter().map(|(_, address)| address.clone()).collect(),
        nvme: for_nvme.iter().map(|&(_, port)| nvme::address_of(port)).collect(),
    };
    for_relays
        .into_iter()
        .for_each(|(index, listener)| runtime.spawn(replicas.clone().listen(index, listener)));
    for_native
        .into_iter()
        .for_each(|listener| runtime.spawn(native::listen(relay.clone(), listener)));
    for_nbd.into_iter().for_each(|(listener, _)| runtime.spawn(listener.listen(relay.clone())));
    for_nvme.into_iter().for_each(|(listener, _)| runtime.spawn(listener.listen(target.clone())));
    for listener in for_mirrors {
        let target = target.clone();
        let has_clients = move |label: &VolumeName| !target.clients_of(label).is_empty();
        runtime.spawn(listen_for_mirrors(relay.clone(), listener, has_clients));
    }
    Ok(bound)
}
