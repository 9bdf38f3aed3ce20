//! `tercet attach` and `tercet detach`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::{ArgGroup, Args};
use nix::unistd::User;
use sd_notify::NotifyState;
#[cfg(feature = "ublk")]
use tercet_attach::ublk;
use tercet_attach::{Settings, Volume, nbd, vhost_user};
use tercet_client::Options;
use tercet_control::config::{Config, Cores, Encryption, NbdAddress, Poll, Size, Span};

use crate::print;
use crate::status::words::printable;

#[derive(Args)]
#[command(group(ArgGroup::new("device").required(true)))]
pub(crate) struct Flags {
    /// Each relay's native address: rdma:HOST:PORT, shm:PATH or tcp:HOST:PORT
    #[arg(long, value_name = "ADDR", required = true, num_args = 1..)]
    connect: Vec<String>,
    /// A volume, or VOLUME/SNAPSHOT [default: the key's volume, or the relay's first]
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
    /// A key from `tercet access grant`, or the cluster's secret
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// Make a block device, /dev/ublkbN
    #[arg(long, group = "device")]
    ublk: bool,
    /// Serve a vhost-user-blk disk at this socket, for QEMU or Cloud Hypervisor
    #[arg(long, value_name = "PATH", group = "device")]
    vhost_user: Option<PathBuf>,
    /// Serve NBD at this socket
    #[arg(long, value_name = "unix:PATH", group = "device")]
    nbd: Option<NbdAddress>,
    /// Give the socket to this user, such as the one that QEMU runs as
    #[arg(long, value_name = "USER", conflicts_with = "ublk", value_parser = user_id)]
    socket_owner: Option<u32>,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// The CPUs that its one polling core may run on, such as 2; or `any`
    #[arg(long, value_name = "LIST|any", default_value = "any")]
    cores: Cores,
    /// `busy` never sleeps while the disk is in use; `adaptive` sleeps after --spin without work [default: adaptive]
    #[arg(long, value_name = "busy|adaptive")]
    poll: Option<Poll>,
    /// How long an adaptive core polls after its last work [default: 200us]
    #[arg(long, value_name = "TIME")]
    spin: Option<Span>,
    /// When to encrypt TCP; `auto` does off loopback, and `off` only holds if the relay says it too [default: auto]
    #[arg(long, value_name = "auto|always|off")]
    encryption: Option<Encryption>,
    /// The IP traffic class byte of RDMA and TCP connections, from 0 to 255
    #[arg(long, value_name = "N")]
    traffic_class: Option<u8>,
}

fn user_id(name: &str) -> Result<u32> {
    Ok(User::from_name(name)?.context("this host has no such user")?.uid.as_raw())
}

impl Flags {
    fn settings(&self) -> Result<Settings> {
        let (secret_file, cores) = (self.secret_file.clone(), Some(self.cores.clone()));
        let config = Config { secret_file, cores, ..Config::default() };
        let mut options = Options::new(&self.connect)
            .secret(config.read_secret()?)
            .encryption(self.encryption.unwrap_or_default());
        if let Some(volume) = &self.volume {
            options = options.volume(volume);
        }
        if let Some(class) = self.traffic_class {
            options = options.traffic_class(class);
        }
        if self.read_only {
            options = options.read_only();
        }
        let cpus = config.core_settings()?.iter().filter_map(|core| core.cpu).collect();
        let sleeps = self.poll.unwrap_or(config.poll) == Poll::Adaptive;
        let spin = sleeps.then_some(self.spin.unwrap_or(config.spin).0);
        Ok(Settings { options, cpus, spin, socket_owner: self.socket_owner })
    }
}

fn announce(volume: &Volume, kind: &str, place: impl std::fmt::Display) {
    let (name, size) = (&volume.name, Size(volume.size_bytes));
    print(&(printable(&format!("ready: volume {name} of {size}, {kind} at {place}")) + "\n"));
    // Without systemd there is nobody to tell.
    _ = sd_notify::notify(&[NotifyState::Ready]);
}

pub(crate) fn run(flags: &Flags) -> Result<ExitCode> {
    let settings = flags.settings()?;
    match (&flags.vhost_user, &flags.nbd) {
        (Some(path), _) => vhost_user::run(&settings, path, |volume| {
            announce(volume, "vhost-user", path.display())
        }),
        (_, Some(address @ NbdAddress::Unix(path))) => {
            nbd::run(&settings, path, |volume| announce(volume, "NBD", address))
        }
        (_, Some(address)) => {
            bail!("--nbd takes only unix:PATH, since anyone could use the volume at {address}")
        }
        (None, None) => ublk::run(&settings, |volume, path| announce(volume, "block device", path)),
    }
    .map(|()| ExitCode::SUCCESS)
}

pub(crate) fn detach(device: &Path) -> Result<ExitCode> {
    ublk::detach(device).map(|()| ExitCode::SUCCESS)
}

#[cfg(not(feature = "ublk"))]
mod ublk {
    use super::{Path, Result, Settings, Volume, bail};

    pub(super) fn run(_: &Settings, _: impl FnOnce(&Volume, &str)) -> Result<()> {
        detach(Path::new(""))
    }

    pub(super) fn detach(_: &Path) -> Result<()> {
        bail!("this tercet was built without the feature `ublk`")
    }
}
