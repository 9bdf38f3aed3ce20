//! Host names, IP families and dead paths, each on a network of the test's own.

use std::process::Command;

use crate::support::cluster::{SECRET, await_all_current};
use crate::support::process::{Process, SHARED_HOST, TERCET, command_in, status};
use crate::support::scratch::Scratch;
use crate::support::tools::have;
use crate::support::{assert_contains, skip, until};

/// Namespaces with only loopback, in which the scratch file `hosts` is /etc/hosts.
struct Network {
    holder: Process,
    scratch: Scratch,
}

impl Network {
    fn start(hosts: &str) -> Option<Self> {
        have(&["unshare", "nsenter", "ip", "tc", "qemu-io"]).then_some(())?;
        let unshare = || {
            let mut command = Command::new("unshare");
            command.args(["--map-root-user", "--net", "--mount"]);
            command
        };
        if !unshare().arg("true").status().unwrap().success() {
            skip("this user cannot make namespaces");
            return None;
        }
        let scratch = Scratch::in_memory();
        scratch.write("secret", SECRET);
        let script = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up && \
                      mount --bind \"$0\" /etc/hosts && echo ready && exec sleep infinity";
        let holder =
            Process::of(unshare().args(["sh", "-c", script, &scratch.write("hosts", hosts)]));
        holder.ready_line();
        Some(Self { holder, scratch })
    }

    /// Runs a program in the scratch directory.
    fn spawn<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Process {
        let mut command = Command::new("nsenter");
        for (flag, name) in [("user", "user"), ("net", "net"), ("mount", "mnt")] {
            command.arg(format!("--{flag}={}", self.holder.proc_path(&format!("ns/{name}"))));
        }
        let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap());
        command.args(["--preserve-credentials", "env", "-C", &self.scratch.path("."), &path]);
        Process::of(command.args(arguments))
    }

    /// `words` has no quotes.
    fn tercet(&self, words: &str) -> Process {
        let process = self.spawn([TERCET].into_iter().chain(words.split(' ')).chain(SHARED_HOST));
        process.ready_line();
        process
    }

    fn qemu_io(&self, host: &str, action: &str) -> Process {
        self.spawn(["qemu-io", "-f", "raw", "-c", action, &format!("nbd://{host}/vol0")])
    }
}

#[test]
fn a_listener_covers_all_that_its_address_stands_for() {
    let Some(network) = Network::start("127.0.0.1 both.test\n::1 both.test\n") else { return };
    for listeners in ["both.test:10809", "[::]:10809", "0.0.0.0:10809 --nbd tcp:[::]:10809"] {
        let mut tercet = network.tercet(&format!(
            "up --dir up --size 1MiB --allow 127.0.0.1 --allow ::1 --nbd tcp:{listeners}"
        ));
        for host in ["127.0.0.1", "[::1]"] {
            network.qemu_io(host, "write 0 4k").succeeds();
        }
        tercet.stop();
    }
}

#[test]
fn a_name_outlasts_an_outage_of_its_server_and_follows_a_move() {
    let Some(network) = Network::start("127.0.0.2 store.test\n") else { return };
    let replica = |ip: &str| {
        network
            .tercet(&format!("replica --dir replica --secret-file secret --listen tcp:{ip}:7400"))
    };
    let (mut running, dir) = (replica("127.0.0.2"), network.scratch.path("relay"));
    let _relay = network
        .tercet("relay --dir relay --secret-file secret --size 1MiB --replica tcp:store.test:7400");
    for (hosts, ip) in [("", "127.0.0.2"), ("127.0.0.3 store.test\n", "127.0.0.3")] {
        network.scratch.write("hosts", hosts);
        running.stop();
        until("the replica to be missed", || {
            (status(&dir)["volumes"][0]["replicas"][0]["state"] != "current").then_some(())
        });
        running = replica(ip);
        await_all_current(&dir);
    }
}

#[test]
fn a_client_whose_host_has_gone_silent_is_dropped() {
    let Some(network) = Network::start("") else { return };
    let _tercet = network.tercet("up --dir up --size 1MiB --nbd tcp:127.0.0.1:10809");
    let (dir, _idle) = (network.scratch.path("up"), network.qemu_io("127.0.0.1", "sleep 600000"));
    let address = || status(&dir)["volumes"][0]["clients"][0]["address"].clone();
    until("the client", || (address() == "127.0.0.1").then_some(()));
    command_in(&dir, "volume delete vol0 --yes").fails_with("clients connected");
    network.spawn("ip link set lo down".split(' ')).succeeds();
    until("the client to be dropped", || address().is_null().then_some(()));
    command_in(&dir, "volume delete vol0 --yes").succeeds();
}

#[test]
fn doctor_notices_a_name_that_means_only_loopback() {
    let Some(network) = Network::start("127.0.1.1 node1.test\n") else { return };
    let config = "dir = 'a'\nsecret_file = 'secret'\n[[replica]]\nlisten = 'tcp:node1.test:7400'";
    network.scratch.write("tercet.toml", config);
    let (_, report) = network.spawn([TERCET, "doctor", "--config", "tercet.toml"]).outcome();
    assert_contains(&report, "node1.test stands only for loopback");
}

#[test]
fn doctor_notices_a_path_that_drops_large_packets() {
    let Some(network) = Network::start("") else { return };
    let _replica =
        network.tercet("replica --dir a --secret-file secret --listen tcp:127.0.0.1:7400");
    let config = "dir = 'relay'\nsecret_file = 'secret'\n\
                  [[volume]]\nname = 'vol0'\nreplicas = ['tcp:127.0.0.1:7400']";
    network.scratch.write("tercet.toml", config);
    let examine = || network.spawn([TERCET, "doctor", "--config", "tercet.toml"]).outcome().1;
    assert_contains(&examine(), "the handshake and an answer took");
    // A token bucket drops each packet that is larger than its burst, and tells nobody.
    let filter = "tc qdisc add dev lo root tbf rate 1gbit burst 1500 limit 1m";
    network.spawn(filter.split(' ')).succeeds();
    assert_contains(&examine(), "the path drops large packets");
}

#[test]
fn an_api_without_tls_gives_a_key_only_on_loopback() {
    let Some(network) = Network::start("") else { return };
    network.spawn("ip address add 192.0.2.1/32 dev lo".split(' ')).succeeds();
    let _tercet = network.tercet("up --dir up --size 1MiB --secret-file secret --api 0.0.0.0:7600");
    let grant = |host: &str| {
        let words =
            format!("access grant web --key-out key --secret-file secret --api {host}:7600");
        network.spawn([TERCET].into_iter().chain(words.split(' ')))
    };
    grant("192.0.2.1").fails_with("the key would cross the network in the clear");
    assert_eq!(status(&network.scratch.path("up"))["volumes"][0]["restricted"], false);
    grant("127.0.0.1").succeeds();
}
