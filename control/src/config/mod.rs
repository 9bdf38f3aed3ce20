//! The one config structure. Flags are shorthand for it, and `serve` reads it from TOML.

mod access;
mod addresses;
mod check;
mod host;
mod import;
mod preflight;
mod secrets;
mod snapshots;
mod tls;
mod transfers;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
pub use tercet_fabric::Address;
use tercet_fabric::{HostPort, ZERO_COPY_SMALL_BUFFERS};
use tercet_frontend::nvme::TransportKind;
use tercet_memory::{POOL_BYTES_MIN, ShareSize};
pub use tercet_protocol::{Durability, MEMBERS_MAX};

pub use access::{CommonName, GrantName, Iops};
pub use addresses::{
    HostNqn, HttpAddress, ListenAddress, NbdAddress, Network, NvmeAddress, ReplicaAddress,
};
pub(crate) use check::{VOLUMES_MAX, check_admitted, check_volume_size};
pub use host::HostConfig;
pub(crate) use host::check_name;
pub(crate) use import::ON_ANOTHER_HOST;
pub use import::{ImageFile, Import};
pub use snapshots::{SnapshotCount, SnapshotName, SnapshotPeriod};
pub use tercet_fabric::Encryption;
pub(crate) use tls::{Certificates, EtcdCredentials, client_config, common_name};
pub use tls::{ServerAddress, TlsListener};
pub use transfers::{MirrorAddress, SnapshotPath};
pub use values::{Cores, Poll, Rate, ScrubPeriod, Size, Span, Store, VolumeName};

const CONFIG_BYTES_MAX: u64 = 16 << 20;
/// The RDMA clients of a volume whose writes land in its pool, and so are never copied. Each keeps
/// some of that pool for as long as it is connected.
pub(crate) const ZERO_COPY_CLIENTS: usize = 4;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Config {
    pub dir: PathBuf,
    /// The CPUs that cores run on: by default, the last that the process may use.
    pub cores: Option<Cores>,
    pub poll: Poll,
    pub spin: Span,
    pub store: Store,
    pub secret_file: Option<PathBuf>,
    #[serde(deserialize_with = "values::from_text")]
    pub encryption: Encryption,
    /// The most that each volume and each image may take of its core's buffers.
    pub pool: Size,
    pub relaxed_ordering: bool,
    pub traffic_class: Option<u8>,
    /// The limit on each image's data that is not yet written back to its disk.
    pub max_dirty: Size,
    /// Where to listen for NBD clients: by default, `nbd.sock` in `dir`.
    pub nbd: Option<Vec<NbdAddress>>,
    /// Where to listen for native clients: by default, `native.sock` in `dir`.
    pub native: Option<Vec<ListenAddress>>,
    pub nvme: Vec<NvmeAddress>,
    pub allow: Vec<Network>,
    pub metrics: Option<HttpAddress>,
    /// Where to serve the HTTP API.
    pub api: Option<HttpAddress>,
    /// The certificate of the NBD, API and metrics listeners, and the chain behind it.
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    /// The authorities from which each NBD client over TCP must have a certificate.
    pub tls_client_ca: Option<PathBuf>,
    /// The kinds of listener that use `tls_cert`: by default, all.
    pub tls_listeners: Option<Vec<TlsListener>>,
    /// Where to listen for the mirrors of other clusters.
    pub mirror_listen: Option<MirrorAddress>,
    /// What the two ends of a mirror prove to each other: by default, the secret of `secret_file`.
    pub mirror_secret_file: Option<PathBuf>,
    /// The endpoints of etcd. With none, this relay alone serves its volumes.
    pub etcd: Vec<ServerAddress>,
    /// The authorities that etcd's certificate may come from. With this, etcd is reached over TLS.
    pub etcd_ca: Option<PathBuf>,
    /// The certificate that this process shows to etcd.
    pub etcd_cert: Option<PathBuf>,
    pub etcd_key: Option<PathBuf>,
    pub etcd_user: Option<String>,
    pub etcd_password_file: Option<PathBuf>,
    /// What the keys of one cluster start with.
    pub etcd_prefix: String,
    /// What the others in etcd call this relay or host. By default, its machine's name.
    pub name: Option<String>,
    /// How long replicas hear nothing from this relay before a standby takes its volumes.
    pub failover_after: Span,
    /// How long a host may be away before its copies are rebuilt elsewhere.
    pub rebuild_after: Span,
    /// With this, the process registers its replica's directory in etcd.
    pub host: Option<HostConfig>,
    #[serde(rename = "replica")]
    pub replicas: Vec<ReplicaConfig>,
    #[serde(rename = "volume")]
    pub volumes: Vec<VolumeConfig>,
    /// Never in a file, where it would take over again at each restart.
    #[serde(skip)]
    pub takeover: bool,
    /// Never in a file either, where it would stand ready to wipe whatever took a device's name.
    #[serde(skip)]
    pub overwrite_devices: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            dir: PathBuf::new(),
            cores: None,
            poll: Poll::default(),
            spin: Span(Duration::from_micros(200)),
            store: Store::default(),
            secret_file: None,
            encryption: Encryption::default(),
            pool: Size(POOL_BYTES_MIN as u64),
            relaxed_ordering: true,
            traffic_class: None,
            max_dirty: Size(64 << 30),
            nbd: None,
            native: None,
            nvme: Vec::new(),
            allow: Vec::new(),
            metrics: None,
            api: None,
            tls_cert: None,
            tls_key: None,
            tls_client_ca: None,
            tls_listeners: None,
            mirror_listen: None,
            mirror_secret_file: None,
            etcd: Vec::new(),
            etcd_ca: None,
            etcd_cert: None,
            etcd_key: None,
            etcd_user: None,
            etcd_password_file: None,
            etcd_prefix: "/tercet".into(),
            name: None,
            failover_after: Span(Duration::from_millis(300)),
            rebuild_after: Span(Duration::from_secs(600)),
            host: None,
            replicas: Vec::new(),
            volumes: Vec::new(),
            takeover: false,
            overwrite_devices: false,
        }
    }
}

/// A directory of images that relays elsewhere may use.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReplicaConfig {
    /// The directory of this replica's copies: by default, the process's.
    pub dir: Option<PathBuf>,
    pub listen: ListenAddress,
    /// The volumes whose images are block devices, and not files in `dir`.
    #[serde(default)]
    pub devices: BTreeMap<VolumeName, PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VolumeConfig {
    pub name: VolumeName,
    /// Used only to create it.
    pub size: Option<Size>,
    pub replicas: Vec<ReplicaAddress>,
    /// An index into `cores`. By default, the core with the fewest volumes.
    pub core: Option<usize>,
    /// `None` unless somebody has chosen one.
    pub durability: Option<Durability>,
    pub no_quorum_timeout: Option<Span>,
    #[serde(default = "default_recovery_grace")]
    pub recovery_grace: Span,
    #[serde(default)]
    pub repair_rate: Rate,
    #[serde(default)]
    pub scrub_every: ScrubPeriod,
    /// How fast a scrub reads: by default, a gentle rate that ends it within half its period.
    pub scrub_rate: Option<Rate>,
    #[serde(default)]
    pub snapshot_every: SnapshotPeriod,
    #[serde(default)]
    pub snapshot_keep: SnapshotCount,
    /// The NVMe hosts that it admits. With any, it is shut to the clients that it does not name.
    #[serde(default)]
    pub nvme_hosts: Vec<HostNqn>,
    /// The networks whose clients it admits, likewise.
    #[serde(default)]
    pub allow: Vec<Network>,
    /// It is shut to the network clients that it does not name, even if it names none.
    #[serde(default)]
    pub private: bool,
    #[serde(default)]
    pub read_only: bool,
    #[serde(default)]
    pub single_writer: bool,
    /// The cap on its clients' requests.
    pub iops: Option<Iops>,
    /// The cap on the bytes that its clients read and write.
    pub bandwidth: Option<Rate>,
    /// The name of the relay that serves it whenever that one runs.
    pub prefer: Option<String>,
    /// Only `volume import` sets this.
    #[serde(skip)]
    pub import: Option<Box<Import>>,
}

pub(crate) fn default_recovery_grace() -> Span {
    Span(Duration::from_secs(10))
}

impl VolumeConfig {
    pub fn new(name: VolumeName, size: Option<Size>, replicas: Vec<ReplicaAddress>) -> Self {
        Self {
            name,
            size,
            replicas,
            core: None,
            durability: None,
            no_quorum_timeout: None,
            recovery_grace: default_recovery_grace(),
            repair_rate: Rate::default(),
            scrub_every: ScrubPeriod::default(),
            scrub_rate: None,
            snapshot_every: SnapshotPeriod::default(),
            snapshot_keep: SnapshotCount::default(),
            nvme_hosts: Vec::new(),
            allow: Vec::new(),
            private: false,
            read_only: false,
            single_writer: false,
            iops: None,
            bandwidth: None,
            prefer: None,
            import: None,
        }
    }

    pub fn durability(&self) -> Durability {
        self.durability.unwrap_or_default()
    }
}

impl Config {
    /// Relative paths in the file start at the file's own directory. `dir` overrides the file's.
    pub fn load(path: &Path, dir: Option<PathBuf>) -> Result<Self> {
        let parse = || {
            let text = String::from_utf8(read_at_most(path, CONFIG_BYTES_MAX)?)
                .context("it is not UTF-8 text; save it as that")?;
            let mut config: Self = toml::from_str(&text).map_err(|error| explain(error, &text))?;
            ensure!(
                dir.is_some() || !config.dir.as_os_str().is_empty(),
                "the key `dir` is missing"
            );
            config.rebase(path.parent().unwrap_or(path))?;
            config.dir = dir.unwrap_or(config.dir);
            Ok(config)
        };
        parse().with_context(|| path.display().to_string())
    }

    fn rebase(&mut self, base: &Path) -> Result<()> {
        let mut paths = vec![&mut self.dir];
        paths.extend(&mut self.secret_file);
        paths.extend(&mut self.mirror_secret_file);
        let own = [&mut self.tls_cert, &mut self.tls_key, &mut self.tls_client_ca];
        let etcd = [&mut self.etcd_ca, &mut self.etcd_cert, &mut self.etcd_key];
        paths.extend(own.into_iter().chain(etcd).chain([&mut self.etcd_password_file]).flatten());
        for address in self.nbd.iter_mut().flatten() {
            if let NbdAddress::Unix(path) = address {
                paths.push(path);
            }
        }
        let advertised = self.host.iter_mut().flat_map(|host| &mut host.advertise);
        for address in self.native.iter_mut().flatten().chain(advertised) {
            if let Address::Shm(path) = &mut address.0 {
                paths.push(path);
            }
        }
        for ReplicaConfig { dir, listen, devices } in &mut self.replicas {
            paths.extend(dir.iter_mut().chain(devices.values_mut()));
            if let Address::Shm(path) = &mut listen.0 {
                paths.push(path);
            }
        }
        for address in self.volumes.iter_mut().flat_map(|volume| &mut volume.replicas) {
            if let ReplicaAddress::Local(path) | ReplicaAddress::Fabric(Address::Shm(path)) =
                address
            {
                paths.push(path);
            }
        }
        for path in paths {
            ensure!(
                !path.starts_with("~"),
                "only a shell knows what ~ means; write {} in full",
                path.display()
            );
            *path = base.join(&*path);
        }
        Ok(())
    }

    /// Drops each TCP listener on an IPv4 address that one of its kind on `[::]` already covers.
    pub(crate) fn merge_listeners(&mut self) {
        fn merge<T: Clone>(
            all: &mut Vec<T>,
            place: fn(&T) -> Option<&HostPort>,
            is_same_kind: fn(&T, &T) -> bool,
        ) {
            let given = all.clone();
            all.retain(|one| {
                let Some(own) =
                    place(one).filter(|own| own.port != 0 && own.host.parse::<Ipv4Addr>().is_ok())
                else {
                    return true;
                };
                let is_wide = |other: &HostPort| {
                    other.port == own.port && other.host.parse() == Ok(Ipv6Addr::UNSPECIFIED)
                };
                !given
                    .iter()
                    .any(|other| is_same_kind(one, other) && place(other).is_some_and(is_wide))
            });
        }
        fn tcp(ListenAddress(address): &ListenAddress) -> Option<&HostPort> {
            if let Address::Tcp(place) = address { Some(place) } else { None }
        }

        if let Some(all) = &mut self.nbd {
            merge(
                all,
                |address| if let NbdAddress::Tcp(place) = address { Some(place) } else { None },
                |_, _| true,
            );
        }
        self.native.iter_mut().for_each(|all| merge(all, tcp, |_, _| true));
        merge(
            &mut self.nvme,
            |address| (address.transport == TransportKind::Tcp).then_some(&address.place),
            |_, _| true,
        );
        merge(
            &mut self.replicas,
            |replica| tcp(&replica.listen),
            |one, other| one.dir == other.dir && one.devices == other.devices,
        );
    }

    /// Whether the process is a relay among others.
    pub(crate) fn has_etcd(&self) -> bool {
        !self.etcd.is_empty() && self.is_relay()
    }

    /// Whether a relay may take a volume that it finds on the replicas, which another may be serving.
    pub(crate) fn may_adopt(&self) -> bool {
        self.has_etcd() || self.takeover
    }

    /// Whether `allow` admits an NBD or NVMe client. An empty list is accepted only on loopback.
    pub(crate) fn allows(&self, peer: IpAddr) -> bool {
        self.allow.is_empty() || self.allow.iter().any(|network| network.0.contains(&peer))
    }

    pub(crate) fn has_nvme_over_rdma(&self) -> bool {
        self.nvme.iter().any(|address| address.transport == TransportKind::Rdma)
    }

    pub(crate) fn share_size(&self) -> ShareSize {
        let has_native_over_rdma =
            self.native.iter().flatten().any(|address| matches!(address.0, Address::Rdma(_)));
        let native =
            usize::from(has_native_over_rdma) * ZERO_COPY_CLIENTS * ZERO_COPY_SMALL_BUFFERS;
        let nvme =
            usize::from(self.has_nvme_over_rdma()) * tercet_frontend::nvme::ZERO_COPY_BUFFERS;
        // `doctor` asks this of a config that may be invalid.
        let cap = self.pool.0.clamp(POOL_BYTES_MIN as u64, check::POOL_BYTES_MAX);
        ShareSize::new(cap as usize, native + nvme)
    }
}

/// Text from a web page has spaces and quotes that look like TOML's, so the parser's words mislead.
fn explain(error: toml::de::Error, text: &str) -> anyhow::Error {
    let before = error.span().and_then(|span| text.get(..span.start));
    let line = before.and_then(|before| text.lines().nth(before.matches('\n').count()));
    let is_look_alike = |found: &char| "\u{a0}\u{200b}\u{202f}\u{3000}“”„‘’".contains(*found);
    match line.and_then(|line| line.chars().find(is_look_alike)) {
        Some(found) => anyhow::Error::new(error)
            .context(format!("try a plain space or quote in place of U+{:04X}", u32::from(found))),
        None => error.into(),
    }
}

fn read_at_most(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= limit, "it is longer than the limit of {}", Size(limit));
    Ok(bytes)
}
