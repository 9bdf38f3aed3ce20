//! An NVMe/TCP host that sends whatever it is told to, written from the specification, and relays
//! for it.

pub(crate) mod chap;
mod command;
mod host;
mod queue;

pub(crate) use command::*;
pub(crate) use host::*;
pub(crate) use queue::*;

use super::cluster::{self, Cluster};
use super::process::Process;
use super::scratch::Scratch;
use super::{WAIT_TIMEOUT, nbd};

pub(crate) const LISTEN: [&str; 2] = ["--nvme", "tcp:127.0.0.1:0"];

impl Host {
    pub(crate) fn of(relay: &Process) -> Self {
        Self::at(&relay.address("NVMe"))
    }
}

/// `tercet up` with the directory `up` of `scratch`, a host for it, and an NBD client.
pub(crate) fn up(scratch: &Scratch, flags: &[&str]) -> (Process, Host, nbd::Client) {
    let (process, client) = cluster::up(scratch, &[flags, &LISTEN].concat());
    let host = Host::of(&process);
    (process, host, client)
}

/// Starts the cluster's relay anew, with a listener. `key` is a line of its volume's config.
pub(crate) fn serve(cluster: &mut Cluster, key: &str) -> Host {
    cluster.relay.stop();
    let config = format!(
        "dir = 'relay'\nsecret_file = 'secret'\ncores = 'any'\nspin = '0us'\nnvme = ['{}']\n\
         [[volume]]\nname = 'vol0'\nreplicas = {:?}\n{key}",
        LISTEN[1], cluster.addresses
    );
    let config = cluster.scratch.write("relay.toml", config);
    cluster.relay = Process::start(&["serve", "--config", &config]);
    cluster.await_all_current();
    Host::of(&cluster.relay)
}
