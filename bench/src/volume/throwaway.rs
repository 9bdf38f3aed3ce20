//! A relay on threads of this process, so that it cannot outlive the benchmark.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::TempDir;
use tercet_control::config::{Config, Cores, ReplicaAddress, Size, VolumeConfig};
use tercet_fabric::Address;
use tokio::sync::oneshot;

use super::Flags;

/// After a signal, the client gets this long to leave first. Otherwise it would try to reconnect.
const CLIENT_GRACE: Duration = Duration::from_secs(2);

pub(super) struct Throwaway {
    pub address: Address,
    stop: Option<oneshot::Sender<()>>,
    thread: Option<JoinHandle<Result<()>>>,
    is_interrupted: Arc<AtomicBool>,
    _directory: TempDir,
}

impl Throwaway {
    pub(super) fn start(flags: &Flags, cpu: Option<usize>) -> Result<Self> {
        let (own, parent) = (&flags.throwaway, flags.throwaway.dir.display());
        let directory = tempfile::Builder::new().prefix("tercet-bench-").tempdir_in(&own.dir);
        let directory = directory.with_context(|| format!("making a directory in {parent}"))?;
        let space = rustix::fs::statvfs(directory.path())?;
        let (free, needed) = (
            Size(space.f_bavail * space.f_frsize),
            Size(own.size.0.saturating_mul(own.replicas.into())),
        );
        ensure!(
            needed.0 < free.0,
            "the throwaway relay needs {needed} in {parent}, which has {free}; give a smaller --size or another --dir"
        );
        let replicas = (0..own.replicas)
            .map(|index| ReplicaAddress::Local(directory.path().join(index.to_string())));
        let name = "throwaway".parse().expect("a valid name");
        let config = Config {
            dir: directory.path().into(),
            cores: Some(cpu.map_or(Cores::Any, |cpu| Cores::Cpus(vec![cpu]))),
            poll: flags.common.poll,
            spin: flags.common.spin,
            store: own.store,
            nbd: Some(Vec::new()),
            volumes: vec![VolumeConfig::new(name, Some(own.size), replicas.collect())],
            ..Config::default()
        };
        let ((report, ready), (stop, end)) = (mpsc::channel(), oneshot::channel());
        let is_interrupted = Arc::<AtomicBool>::default();
        let flag = is_interrupted.clone();
        let thread = thread::spawn(move || {
            let on_ready =
                move |mut ready: tercet_control::Ready| _ = report.send(ready.native.remove(0));
            tercet_control::run_until(config, on_ready, || {
                let signal = tercet_control::stop_signal()?;
                Ok(async move {
                    let interruption = async {
                        signal.await;
                        flag.store(true, Ordering::Release);
                        tokio::time::sleep(CLIENT_GRACE).await;
                    };
                    tokio::select! {
                        () = interruption => {}
                        _ = end => {}
                    }
                })
            })
        });
        match ready.recv() {
            Ok(address) => Ok(Self {
                address,
                stop: Some(stop),
                thread: Some(thread),
                is_interrupted,
                _directory: directory,
            }),
            Err(_) => Err(thread
                .join()
                .expect("a panic aborts")
                .err()
                .unwrap_or_else(|| anyhow!("interrupted"))),
        }
    }

    /// Whether the throwaway cluster, which takes the process's signals, has stopped on one.
    pub(super) fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Acquire)
    }
}

impl Drop for Throwaway {
    fn drop(&mut self) {
        self.stop = None;
        if let Some(Ok(Err(error))) = self.thread.take().map(JoinHandle::join) {
            tracing::warn!("the throwaway relay: {error:#}");
        }
    }
}
