//! What would stop a start on this host, as far as can be known without changing anything.

use std::fs;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, bail, ensure};
use rustix::fs::{Access, access};
use tercet_fabric::{Address, HostPort};
use tercet_frontend::nvme::TransportKind;

use super::{Certificates, Config, NbdAddress, NvmeAddress, ReplicaAddress};
use crate::support::listen::own_addresses;

const SOCKET_PATH_BYTES_MAX: usize = 107;

/// What two listeners cannot share.
enum Claim {
    Path(PathBuf),
    Tcp(SocketAddr),
    Rdma(SocketAddr),
}

impl Claim {
    fn collides_with(&self, other: &Self) -> bool {
        // Linux gives IPv4 to a listener on [::] too.
        let covers = |wide: &SocketAddr, other: &SocketAddr| {
            wide.ip() == other.ip()
                || (wide.ip().is_unspecified() && (wide.is_ipv6() || other.is_ipv4()))
        };
        match (self, other) {
            (Self::Path(one), Self::Path(other)) => one == other,
            (Self::Tcp(one), Self::Tcp(other)) | (Self::Rdma(one), Self::Rdma(other)) => {
                one.port() != 0
                    && one.port() == other.port()
                    && (covers(one, other) || covers(other, one))
            }
            _ => false,
        }
    }
}

impl Config {
    /// Checks the config for `serve --check`. It creates nothing, and works beside a running process.
    pub fn validate(&self) -> Result<()> {
        let problems: Vec<_> =
            self.problems().iter().map(|problem| format!("{problem:#}")).collect();
        match &problems[..] {
            [] => Ok(()),
            [problem] => bail!("{problem}"),
            _ => bail!("{} problems:\n  {}", problems.len(), problems.join("\n  ")),
        }
    }

    pub(crate) fn problems(&self) -> Vec<Error> {
        let mut results = vec![self.check().map(drop), self.read_secrets().map(drop)];
        results.push(self.read_mirror_secrets().map(drop));
        results.push(Certificates::read_current(self).map(drop));
        let dirs = self.directories();
        for dir in &dirs {
            results
                .push(check_directory(dir).with_context(|| format!("directory {}", dir.display())));
        }
        let mut merged = self.clone();
        merged.merge_listeners();
        let mut claims = Vec::<(String, Claim)>::new();
        for (name, claim) in merged.claims(&dirs) {
            let checked = claim.and_then(|claim| {
                if let Some((rival, _)) =
                    claims.iter().find(|(_, other)| claim.collides_with(other))
                {
                    bail!("the {rival} has that address too; give each its own");
                }
                claims.push((name.clone(), claim));
                Ok(())
            });
            results.push(checked.context(name));
        }
        let mut devices = Vec::new();
        for replica in &self.replicas {
            let dir = replica.dir.as_ref().unwrap_or(&self.dir);
            for (volume, path) in &replica.devices {
                let checked = check_device(path).and_then(|number| {
                    let image = (dir, volume);
                    let is_taken =
                        devices.iter().any(|&(other, user)| other == number && user != image);
                    ensure!(!is_taken, "it is given to two images; give each its own");
                    devices.push((number, image));
                    Ok(())
                });
                results.push(checked.with_context(|| format!("device {}", path.display())));
            }
        }
        results.into_iter().filter_map(Result::err).collect()
    }

    /// The addresses at which the process listens for relays and for native clients.
    pub(crate) fn fabric_listeners(&self) -> Vec<Address> {
        let default = (self.native.is_none() && self.is_relay())
            .then(|| Address::Shm(self.dir.join("native.sock")));
        let given =
            self.replicas.iter().map(|replica| &replica.listen).chain(self.native.iter().flatten());
        given.map(|address| address.0.clone()).chain(default).collect()
    }

    /// The directories that a start creates.
    fn directories(&self) -> Vec<&Path> {
        let mut dirs = vec![self.dir.as_path()];
        dirs.extend(self.replicas.iter().filter_map(|replica| replica.dir.as_deref()));
        for address in self.volumes.iter().flat_map(|volume| &volume.replicas) {
            if let ReplicaAddress::Local(dir) = address {
                dirs.push(dir);
            }
        }
        dirs.sort_unstable();
        dirs.dedup();
        dirs
    }

    /// Each listener's name, and its claim if nothing else is wrong with it.
    fn claims(&self, dirs: &[&Path]) -> Vec<(String, Result<Claim>)> {
        let admin = self.dir.join("admin.sock");
        let mut claims = vec![(format!("socket {}", admin.display()), claim_socket(&admin, dirs))];
        for address in self.fabric_listeners() {
            claims.push((format!("listener {address}"), self.claim_for_fabric(&address, dirs)));
        }
        let default = self.is_relay().then(|| NbdAddress::Unix(self.dir.join("nbd.sock")));
        for address in self.nbd.as_deref().unwrap_or(default.as_slice()) {
            let claim = match address {
                NbdAddress::Unix(path) => claim_socket(path, dirs),
                NbdAddress::Tcp(place) => own_address(place).and_then(|found| {
                    self.check_nbd_access(is_loopback(found))?;
                    Ok(Claim::Tcp(found))
                }),
            };
            claims.push((format!("NBD listener {address}"), claim));
        }
        for address in &self.nvme {
            claims.push((format!("NVMe listener {address}"), self.claim_for_nvme(address)));
        }
        if let Some(address) = &self.mirror_listen {
            let claim = own_address(&address.0).and_then(|found| {
                let has_secret = self.mirror_secret_file.is_some() || self.secret_file.is_some();
                ensure!(
                    has_secret || is_loopback(found),
                    "off loopback it needs `mirror_secret_file`"
                );
                Ok(Claim::Tcp(found))
            });
            claims.push((format!("mirror listener {address}"), claim));
        }
        for (kind, address) in [("metrics", &self.metrics), ("API", &self.api)] {
            claims.extend(address.iter().map(|address| {
                (format!("{kind} listener {}", address.0), own_address(&address.0).map(Claim::Tcp))
            }));
        }
        claims
    }

    fn claim_for_fabric(&self, address: &Address, dirs: &[&Path]) -> Result<Claim> {
        let has_secret = self.secret_file.is_some();
        match address {
            Address::Shm(path) => claim_socket(path, dirs),
            Address::Tcp(place) => {
                let found = own_address(place)?;
                ensure!(has_secret || is_loopback(found), "off loopback it needs `secret_file`");
                Ok(Claim::Tcp(found))
            }
            Address::Rdma(place) => {
                ensure!(has_secret, "RDMA has no loopback, so it always needs `secret_file`");
                claim_rdma(own_address(place)?)
            }
        }
    }

    fn claim_for_nvme(&self, address: &NvmeAddress) -> Result<Claim> {
        let found = own_address(&address.place)?;
        self.check_nvme_access(address, found)?;
        match address.transport {
            TransportKind::Rdma => claim_rdma(found),
            TransportKind::Tcp => Ok(Claim::Tcp(found)),
        }
    }
}

fn claim_rdma(address: SocketAddr) -> Result<Claim> {
    ensure!(
        fs::read_dir("/sys/class/infiniband").is_ok_and(|mut devices| devices.next().is_some()),
        "this host has no RDMA device; load its driver, or use a tcp: address"
    );
    Ok(Claim::Rdma(address))
}

fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

/// Whether its port is free is not asked, since the process may be running.
fn own_address(place: &HostPort) -> Result<SocketAddr> {
    let found = (place.host.as_str(), place.port).to_socket_addrs();
    let found = own_addresses(found.context("resolving the host name")?.collect());
    // The one that asks the most of the config stands for them all.
    let found = found
        .into_iter()
        .min_by_key(|&found| is_loopback(found))
        .context("the name has no address")?;
    let mut any_port = found;
    any_port.set_port(0);
    UdpSocket::bind(any_port).with_context(|| {
        format!("{} is not an address of this host; give one that is, or 0.0.0.0", found.ip())
    })?;
    Ok(found)
}

fn claim_socket(path: &Path, dirs: &[&Path]) -> Result<Claim> {
    let length = path.as_os_str().len();
    ensure!(
        length <= SOCKET_PATH_BYTES_MAX,
        "a socket's path can have {SOCKET_PATH_BYTES_MAX} bytes, and this one has {length}"
    );
    ensure!(
        !fs::symlink_metadata(path).is_ok_and(|found| !found.file_type().is_socket()),
        "the path exists, and is not a socket"
    );
    let path = std::path::absolute(path)?;
    let parent = path.parent().unwrap_or(&path);
    let is_created =
        |dir: &&Path| std::path::absolute(dir).is_ok_and(|dir| dir.starts_with(parent));
    if parent.exists() {
        check_directory(parent)?;
    } else {
        ensure!(dirs.iter().any(is_created), "its directory does not exist; create it");
    }
    Ok(Claim::Path(path))
}

fn check_directory(dir: &Path) -> Result<()> {
    let dir = std::path::absolute(dir)?;
    let nearest = dir.ancestors().find(|path| fs::symlink_metadata(path).is_ok()).unwrap_or(&dir);
    ensure!(nearest.is_dir(), "{} is in the way, and is not a directory", nearest.display());
    access(nearest, Access::WRITE_OK | Access::EXEC_OK).with_context(|| {
        format!(
            "this user cannot write in {}; change its owner, or run as tercet's user",
            nearest.display()
        )
    })
}

/// Returns its number. It is not opened, since a running process has it to itself.
fn check_device(path: &Path) -> Result<u64> {
    let found =
        fs::metadata(path).context("it cannot be found; give a name from /dev/disk/by-id")?;
    ensure!(found.file_type().is_block_device(), "it is not a block device");
    access(path, Access::READ_OK | Access::WRITE_OK)
        .context("this user cannot write to it; give it to tercet's user with a udev rule")?;
    Ok(found.rdev())
}
