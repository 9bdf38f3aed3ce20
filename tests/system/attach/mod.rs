//! `tercet attach`, with each kind of device.

mod front_end;
mod linux;
mod nbd;
mod vhost_user;

use crate::support::cluster::Cluster;
use crate::support::process::Process;

/// It is given the cluster's own relay, and one in the directory `next`. It may not be ready yet.
fn spawn_attach(cluster: &Cluster, flags: &[&str]) -> Process {
    let [first, next] =
        ["relay", "next"].map(|dir| format!("shm:{}/native.sock", cluster.scratch.path(dir)));
    let secret = cluster.scratch.path("secret");
    let common = ["attach", "--connect", &first, &next, "--secret-file", &secret];
    Process::spawn(&[&common, flags].concat())
}

#[track_caller]
pub(crate) fn attach(cluster: &Cluster, flags: &[&str]) -> Process {
    let process = spawn_attach(cluster, flags);
    process.ready_line();
    process
}

/// Kills the relay, and has the one in `next` take over.
fn fail_over(cluster: &mut Cluster) {
    cluster.relay.kill();
    cluster.relay = cluster.spawn_relay("next", &["--takeover"]);
    cluster.relay.ready_line();
}
