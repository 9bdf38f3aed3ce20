//! What is under test, and what it says of itself.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tercet_client::{Options, SECTOR_BYTES};
use tercet_fabric::{Address, Encryption, Secret, Secrets, dial};
use tercet_native::{Caller, Description, Hello, NATIVE_VERSION};

use super::Flags;
use super::queue::{FileQueue, NativeQueue, NbdQueue, NbdUri, Queue, Slots, VhostUserQueue};
use super::throwaway::Throwaway;
use crate::flags::allowed_cpus;

/// A longer outage ends the benchmark.
const OUTAGE_MAX: Duration = Duration::from_secs(10);

/// The value of `--connect`.
#[derive(Clone, Debug)]
pub(super) enum Access {
    Native(Address),
    Nbd(NbdUri),
    VhostUser(String),
    File(PathBuf),
}

impl FromStr for Access {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A path may have a colon, but only after its first slash.
        match text.split_once(':').filter(|(scheme, _)| !scheme.contains('/')) {
            None => Ok(Self::File(text.into())),
            Some(("vhost-user", path)) => Ok(Self::VhostUser(path.into())),
            Some((scheme, _)) if scheme.starts_with("nbd") => {
                text.parse().map(Self::Nbd).map_err(|error| error.to_string())
            }
            Some(_) => text.parse().map(Self::Native).map_err(|error| error.to_string()),
        }
    }
}

pub(super) struct Target {
    pub access: Access,
    pub size_bytes: u64,
    pub can_flush: bool,
    writes: bool,
    options: Options,
    secrets: Secrets,
    encryption: Encryption,
    volume: Option<String>,
    throwaway: Option<Throwaway>,
}

impl Target {
    /// Without `writes`, a file or a relay's volume is opened only for reading.
    pub(super) fn open(flags: &Flags, writes: bool) -> Result<Self> {
        let (access, secret, throwaway) = match &flags.connect {
            Some(access) => (access.clone(), flags.common.secret()?, None),
            None => {
                ensure!(
                    flags.common.secret_file.is_none(),
                    "--secret-file needs --connect; a throwaway relay has no secret"
                );
                let throwaway = Throwaway::start(flags, throwaway_cpu(flags)?)?;
                (Access::Native(throwaway.address.clone()), Secret::default(), Some(throwaway))
            }
        };
        let volume = flags.volume.as_ref().map(ToString::to_string);
        let relay =
            if let Access::Native(address) = &access { Some(address.to_string()) } else { None };
        ensure!(
            relay.is_some() || (volume.is_none() && flags.common.secret_file.is_none()),
            "--volume and --secret-file are for a relay's --native address; an NBD URI names its own export"
        );
        let (encryption, options) = (flags.common.encryption, Options::new(relay).secret(&secret));
        let mut options = options.encryption(encryption).reconnect_timeout(OUTAGE_MAX);
        if !writes {
            options = options.read_only();
        }
        options = volume.iter().fold(options, Options::volume);
        options = flags.common.traffic_class.into_iter().fold(options, Options::traffic_class);
        let probe = Slots { count: 1, bytes: SECTOR_BYTES };
        let (size_bytes, can_flush) = match &access {
            Access::Native(_) => (options.connect()?.size_bytes(), true),
            Access::File(path) => (FileQueue::open(path, probe, writes)?.size_bytes, true),
            Access::VhostUser(path) => {
                (VhostUserQueue::open(path, probe, writes)?.size_bytes, true)
            }
            Access::Nbd(uri) => {
                let server = NbdQueue::open(uri, probe)?;
                ensure!(!flags.fua || server.can_fua(), "{uri} does not offer FUA");
                ensure!(flags.flush_every.is_none() || server.can_flush(), "{uri} offers no flush");
                (server.size_bytes, server.can_flush())
            }
        };
        Ok(Self {
            access,
            size_bytes,
            can_flush,
            writes,
            options,
            secrets: secret.into(),
            encryption,
            volume,
            throwaway,
        })
    }

    pub(super) fn queue(&self, slots: Slots) -> Result<Box<dyn Queue>> {
        Ok(match &self.access {
            Access::Native(_) => Box::new(NativeQueue::open(&self.options, slots)?),
            Access::Nbd(uri) => Box::new(NbdQueue::open(uri, slots)?),
            Access::VhostUser(path) => Box::new(VhostUserQueue::open(path, slots, self.writes)?),
            Access::File(path) => Box::new(FileQueue::open(path, slots, self.writes)?),
        })
    }

    pub(super) fn is_throwaway(&self) -> bool {
        self.throwaway.is_some()
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        ensure!(!self.throwaway.as_ref().is_some_and(Throwaway::is_interrupted), "interrupted");
        Ok(())
    }

    /// Call when a request has been in flight for this long. The native client has its own limit.
    pub(super) fn check_silence(&self, silence: Duration) -> Result<()> {
        let is_native = matches!(self.access, Access::Native(_));
        ensure!(is_native || silence < OUTAGE_MAX, "no request has ended for {OUTAGE_MAX:?}");
        self.check_alive()
    }

    /// Only a relay's native front end tells anything.
    pub(super) fn describe(&self) -> Result<Option<Description>> {
        let Access::Native(address) = &self.access else { return Ok(None) };
        let caller = Caller { client: Default::default(), attempt: 0 };
        let volume = self.volume.clone();
        let hello = Hello {
            native: NATIVE_VERSION,
            volume,
            volume_id: None,
            snapshot: None,
            rollbacks: None,
            read_only: true,
            caller,
            describe: true,
            instead_of: None,
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let hello = serde_json::to_vec(&hello)?;
        let ask = async {
            let offer = dial(address, &self.secrets, self.encryption, &hello).await?;
            anyhow::Ok(serde_json::from_slice(offer.reply())?)
        };
        runtime.block_on(ask).with_context(|| format!("asking {address} for its setup"))
    }
}

/// The second of `--cores`, or else the last that the load does not take.
fn throwaway_cpu(flags: &Flags) -> Result<Option<usize>> {
    Ok(match (&flags.common.cores, &flags.common.cpus()?[..]) {
        (_, []) => None,
        (Some(_), [_, second, ..]) => Some(*second),
        (_, [first, ..]) => allowed_cpus()?.into_iter().rfind(|cpu| cpu != first),
    })
}
