//! A real etcd, hosts `h0`, `h1` and so on that register in it, and relays that have no config.

use std::collections::BTreeSet;
use std::fs;

use serde_json::Value;

use crate::support::etcd::start_etcd_in;
use crate::support::nbd::Client;
use crate::support::process::{Process, SHARED_HOST, command_in, error_code, status};
use crate::support::scratch::{Scratch, remove_notes};
use crate::support::unused_host;
use crate::support::{MIB, assert_same_bytes, noise, until};

const DATA_BYTES: usize = MIB / 4;

pub(crate) struct Farm {
    pub relay: Process,
    pub hosts: Vec<Process>,
    pub etcd: Process,
    pub scratch: Scratch,
    pub ip: String,
    /// Each host's flags, apart from its name and addresses.
    flags: Vec<String>,
    rebuild_after: &'static str,
}

/// `words` has no quotes.
pub(crate) fn spawn(words: &str) -> Process {
    Process::spawn(&words.split_whitespace().chain(SHARED_HOST).collect::<Vec<_>>())
}

/// The hosts in the `status` of the relay in `dir`.
pub(crate) fn hosts_in(dir: &str) -> Vec<Value> {
    status(dir)["hosts"].as_array().unwrap().clone()
}

/// The volumes that have an image in a host's directory.
pub(crate) fn images_in(dir: &str) -> BTreeSet<String> {
    let names = fs::read_dir(dir).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    names.filter_map(|name| Some(name.strip_suffix(".img")?.into())).collect()
}

/// Whether the volume has just so many replicas, and each is a current member.
pub(crate) fn is_whole(volume: &Value, copies: usize) -> bool {
    let replicas = volume["replicas"].as_array().unwrap();
    let is_good = |it: &Value| it["state"] == "current" && it["member"] == true;
    volume["members"] == copies && replicas.len() == copies && replicas.iter().all(is_good)
}

fn content_of(volume: &str) -> Vec<u8> {
    noise(volume.bytes().fold(0, |sum, byte| sum * 31 + u64::from(byte)), DATA_BYTES)
}

impl Farm {
    /// There is a host for each letter of `zones`.
    pub(crate) fn start(zones: &str, rebuild_after: &'static str) -> Self {
        let flags = zones.chars().map(|zone| format!("--zone {zone}")).collect();
        Self::with_flags(Scratch::in_memory(), flags, rebuild_after)
    }

    pub(crate) fn with_flags(
        scratch: Scratch,
        flags: Vec<String>,
        rebuild_after: &'static str,
    ) -> Self {
        let ip = unused_host();
        let (etcd, relay) = (start_etcd_in(&scratch, &ip), Process::spawn(&["--version"]));
        let mut farm =
            Self { relay, hosts: Vec::new(), etcd, scratch, ip, flags: Vec::new(), rebuild_after };
        farm.relay = farm.spawn_relay("relay");
        flags.iter().for_each(|flags| _ = farm.add_host(flags));
        farm.relay.ready_line();
        farm.await_all_up();
        farm
    }

    pub(crate) fn spawn_relay(&self, name: &str) -> Process {
        let (dir, Self { ip, rebuild_after, .. }) = (self.scratch.path(name), self);
        // The tests say which relay serves what, so a busy machine must not cause a takeover.
        let times = format!("--rebuild-after {rebuild_after} --failover-after 10s");
        spawn(&format!("relay --dir {dir} --etcd {ip}:23790 --name {name} {times}"))
    }

    pub(crate) fn address(&self, host: usize) -> String {
        format!("tcp:{}:{}", self.ip, 7400 + host)
    }

    pub(crate) fn dir(&self, host: usize) -> String {
        self.scratch.path(&format!("h{host}"))
    }

    pub(crate) fn spawn_host_at(&self, host: usize, address: &str) -> Process {
        let (dir, ip, flags) = (self.dir(host), &self.ip, &self.flags[host]);
        spawn(&format!(
            "replica --dir {dir} --listen {address} --etcd {ip}:23790 --name h{host} {flags}"
        ))
    }

    pub(crate) fn add_host(&mut self, flags: &str) -> usize {
        let host = self.hosts.len();
        self.flags.push(flags.into());
        self.hosts.push(self.spawn_host_at(host, &self.address(host)));
        host
    }

    pub(crate) fn restart_host(&mut self, host: usize) {
        self.hosts[host] = self.spawn_host_at(host, &self.address(host));
        self.hosts[host].ready_line();
    }

    /// Stops the host, and starts it again on an empty directory.
    pub(crate) fn replace_disk(&mut self, host: usize) {
        self.hosts[host].stop();
        remove_notes(self.dir(host).as_ref());
        fs::remove_dir_all(self.dir(host)).unwrap();
        self.restart_host(host);
    }

    pub(crate) fn relay_dir(&self) -> String {
        self.scratch.path("relay")
    }

    pub(crate) fn command(&self, words: &str) -> Process {
        command_in(&self.relay_dir(), words)
    }

    #[track_caller]
    pub(crate) fn error_code(&self, words: &str) -> String {
        error_code(&self.relay_dir(), words)
    }

    pub(crate) fn host(&self, host: usize) -> Value {
        let mut all = hosts_in(&self.relay_dir()).into_iter();
        all.find(|it| it["name"] == format!("h{host}")).unwrap_or_default()
    }

    #[track_caller]
    pub(crate) fn await_host(&self, host: usize, state: &str) -> Value {
        until(&format!("h{host} to be {state}"), || {
            Some(self.host(host)).filter(|it| it["state"] == state)
        })
    }

    #[track_caller]
    pub(crate) fn await_reason(&self, host: usize, part: &str) -> Value {
        let says = |it: &Value| it["reason"].as_str().is_some_and(|reason| reason.contains(part));
        until(&format!("h{host} to say {part:?}"), || Some(self.host(host)).filter(says))
    }

    #[track_caller]
    pub(crate) fn await_all_up(&self) {
        (0..self.hosts.len()).for_each(|host| _ = self.await_host(host, "up"));
    }

    pub(crate) fn volume(&self, name: &str) -> Value {
        let status = status(&self.relay_dir());
        let mut all = status["volumes"].as_array().unwrap().iter();
        all.find(|volume| volume["name"] == name).unwrap().clone()
    }

    /// The hosts of the volume's replicas, once it has so many and all are current.
    #[track_caller]
    pub(crate) fn await_whole(&self, name: &str, copies: usize) -> BTreeSet<usize> {
        let what = format!("{name} to have {copies} current members");
        let volume = until(&what, || Some(self.volume(name)).filter(|it| is_whole(it, copies)));
        let replicas = volume["replicas"].as_array().unwrap();
        let has_one = |&host: &usize| replicas.iter().any(|it| it["address"] == self.address(host));
        (0..self.hosts.len()).filter(has_one).collect()
    }

    pub(crate) fn images(&self, host: usize) -> BTreeSet<String> {
        images_in(&self.dir(host))
    }

    pub(crate) fn client(&self, volume: &str) -> Client {
        until(volume, || Client::open(&self.scratch.path("relay/nbd.sock"), volume).ok())
    }

    /// Makes a volume of 1 MiB, and gives it data that depends on its name.
    #[track_caller]
    pub(crate) fn create(&self, name: &str, flags: &str) {
        self.command(format!("volume create {name} --size 1MiB {flags}").trim_end()).succeeds();
        let mut client = self.client(name);
        client.write(0, &content_of(name));
        client.flush();
    }

    /// Each of these hosts has, or comes to have, the data that [`create`](Self::create) wrote.
    #[track_caller]
    pub(crate) fn assert_data(&self, name: &str, hosts: &BTreeSet<usize>) {
        assert_same_bytes(&self.client(name).read(0, DATA_BYTES), &content_of(name), name);
        for host in hosts {
            until(&format!("the data of {name} on h{host}"), || {
                let image = self.scratch.read(&format!("h{host}/{name}.img"));
                (image[..DATA_BYTES] == content_of(name)).then_some(())
            });
        }
    }
}
