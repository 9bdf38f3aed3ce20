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
use super::process::{Process, command_in};
use super::scratch::Scratch;
use super::{WAIT_TIMEOUT, nbd};

pub(crate) const LISTEN: [&str; 2] = ["--nvme", "tcp:127.0.0.1:0"];

impl Host {
    pub(crate) fn of(relay: &Process) -> Self {
        Self::at(&relay.address("NVMe"))
    }

    /// With both secrets of a new grant. `words` is its name, and any flags.
    pub(crate) fn granted(&self, dir: &str, words: &str) -> Self {
        let [own, controllers] = grant(dir, &self.nqn, words);
        self.with_secrets(&own, Some(&controllers))
    }
}

/// Grants that host a key, and returns its secret and the controller's.
pub(crate) fn grant(dir: &str, nqn: &str, words: &str) -> [String; 2] {
    let files = Scratch::in_memory();
    let [own, controllers] = ["host", "controller"].map(|name| files.path(name));
    let flags = format!("--nvme-host {nqn} --key-out {own} --controller-key-out {controllers}");
    command_in(dir, &format!("access grant {words} {flags}")).succeeds();
    [own, controllers].map(|path| std::fs::read_to_string(path).unwrap().trim().into())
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
