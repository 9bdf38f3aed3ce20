//! tercet on threads of the test's own process, for tests that look inside it.

use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use tercet_client::{Client, Request};
use tercet_control::Ready;
use tercet_control::config::{Config, Cores, ReplicaConfig, Size, Span, VolumeConfig};
use tercet_control::status::{ReplicaState, Status};
use tokio::sync::oneshot;

pub(crate) const SECRET: &str = "a secret for this test alone";
pub(crate) const VOLUME_BYTES: u64 = 8 << 20;

pub(crate) struct Node {
    pub ready: Ready,
    config: Config,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Node {
    pub(crate) fn start(dir: &Path, base: &Config, complete: impl FnOnce(&mut Config)) -> Self {
        let secret = dir.with_file_name("secret");
        std::fs::write(&secret, SECRET).unwrap();
        let (cores, spin) = (Some(Cores::Any), Span(Default::default()));
        let mut config =
            Config { dir: dir.into(), secret_file: Some(secret), cores, spin, ..base.clone() };
        complete(&mut config);
        let ((announce, ready), (stop, end), own) =
            (mpsc::channel(), oneshot::channel(), config.clone());
        let thread = thread::Builder::new().name("control".into()).spawn(move || {
            let on_ready = |ready| announce.send(ready).unwrap();
            tercet_control::run_until(own, on_ready, || Ok(async { _ = end.await })).unwrap();
        });
        Self { ready: ready.recv().unwrap(), config, running: Some((stop, thread.unwrap())) }
    }

    pub(crate) fn replica(dir: &Path, base: &Config, listen: &str) -> Self {
        Self::start(dir, base, |config| {
            config.replicas.push(ReplicaConfig {
                devices: Default::default(),
                dir: None,
                listen: listen.parse().unwrap(),
            })
        })
    }

    pub(crate) fn relay(dir: &Path, base: &Config, replicas: &[String], native: &str) -> Self {
        Self::relay_of_size(VOLUME_BYTES, dir, base, replicas, native)
    }

    pub(crate) fn relay_of_size(
        bytes: u64,
        dir: &Path,
        base: &Config,
        replicas: &[String],
        native: &str,
    ) -> Self {
        let replicas = replicas.iter().map(|address| address.parse().unwrap()).collect();
        let volume = VolumeConfig::new("vol0".parse().unwrap(), Some(Size(bytes)), replicas);
        Self::start(dir, base, |config| {
            (config.volumes, config.native) = (vec![volume], Some(vec![native.parse().unwrap()]));
        })
    }

    pub(crate) fn status(&self) -> Status {
        tercet_control::query_status(&self.config.dir).unwrap()
    }

    pub(crate) fn are_all_current(&self) -> bool {
        self.status().volumes[0]
            .replicas
            .iter()
            .all(|replica| replica.state == ReplicaState::Current)
    }

    pub(crate) fn client(&self) -> Client {
        tercet_client::Options::new([self.ready.native[0].to_string()])
            .secret(SECRET)
            .connect()
            .unwrap()
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        let (stop, thread) = self.running.take().unwrap();
        drop(stop);
        thread.join().unwrap();
    }
}

/// Sends each request as soon as one of the 32 before it has completed.
pub(crate) fn at_depth_32(
    client: &mut Client,
    count: u64,
    mut request: impl FnMut(&Client, u64) -> Request,
) {
    for number in 0..count {
        if client.in_flight() == 32 {
            client.wait().unwrap().result.unwrap();
        }
        client.submit(request(client, number));
    }
    while let Some(completion) = client.wait() {
        completion.result.unwrap();
    }
}
