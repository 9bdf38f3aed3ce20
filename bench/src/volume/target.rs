//! The relay under test, and what it says of itself.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tercet_client::Options;
use tercet_fabric::{Address, Secret, dial};
use tercet_native::{Caller, Description, Hello, NATIVE_VERSION};

use super::Flags;
use super::throwaway::Throwaway;
use crate::flags::allowed_cpus;

/// A longer outage ends the benchmark.
const OUTAGE_MAX: Duration = Duration::from_secs(10);

pub(super) struct Target {
    pub address: Address,
    pub options: Options,
    pub size_bytes: u64,
    secret: Secret,
    volume: Option<String>,
    throwaway: Option<Throwaway>,
}

impl Target {
    pub(super) fn open(flags: &Flags) -> Result<Self> {
        let (address, secret, throwaway) = match &flags.connect {
            Some(address) => (address.clone(), flags.common.secret()?, None),
            None => {
                ensure!(
                    flags.common.secret_file.is_none(),
                    "--secret-file needs --connect; a throwaway relay has no secret"
                );
                let throwaway = Throwaway::start(flags, throwaway_cpu(flags)?)?;
                (throwaway.address.clone(), Secret::default(), Some(throwaway))
            }
        };
        let volume = flags.volume.as_ref().map(ToString::to_string);
        let mut options =
            Options::new([address.to_string()]).secret(&secret).reconnect_timeout(OUTAGE_MAX);
        options = volume.iter().fold(options, Options::volume);
        options = flags.common.traffic_class.into_iter().fold(options, Options::traffic_class);
        let size_bytes = options.connect()?.size_bytes();
        Ok(Self { address, options, size_bytes, secret, volume, throwaway })
    }

    pub(super) fn is_throwaway(&self) -> bool {
        self.throwaway.is_some()
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        ensure!(!self.throwaway.as_ref().is_some_and(Throwaway::is_interrupted), "interrupted");
        Ok(())
    }

    pub(super) fn describe(&self) -> Result<Description> {
        let caller = Caller { client: Default::default(), attempt: 0 };
        let volume = self.volume.clone();
        let hello =
            Hello { native: NATIVE_VERSION, volume, volume_id: None, caller, describe: true };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let hello = serde_json::to_vec(&hello)?;
        let ask = async {
            anyhow::Ok(serde_json::from_slice(
                dial(&self.address, &self.secret, &hello).await?.reply(),
            )?)
        };
        runtime.block_on(ask).with_context(|| format!("asking {} for its setup", self.address))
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
