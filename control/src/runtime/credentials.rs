//! What a process proves itself with, and what it accepts. `tercet reload` replaces all of it at once.

use std::sync::Arc;

use anyhow::Result;
use humantime::format_rfc3339_seconds;
use tercet_fabric::Secrets;
use tokio::sync::watch;

use super::Runtime;
use crate::config::{Certificates, Config, EtcdCredentials};

pub(crate) struct Credentials {
    pub secrets: Secrets,
    pub mirror_secrets: Secrets,
    pub certificates: Certificates,
}

impl Credentials {
    /// Reads every file, for a reload. It may wait for a disk.
    pub(crate) fn read(config: &Config) -> Result<Self> {
        Self::with(config, Certificates::read_current(config)?)
    }

    pub(crate) fn read_at_start(config: &Config) -> Result<Self> {
        Self::with(config, Certificates::read_at_start(config)?)
    }

    fn with(config: &Config, certificates: Certificates) -> Result<Self> {
        let secrets = config.read_secrets()?;
        let mirror_secrets = config.read_mirror_secrets()?.unwrap_or_else(|| secrets.clone());
        Ok(Self { secrets, mirror_secrets, certificates })
    }

    /// What a reload has read, for its answer.
    pub(crate) fn describe(&self, config: &Config) -> Vec<String> {
        let describe = |name, secrets: &Secrets| match secrets.iter().count() {
            1 => format!("one {name}"),
            _ => format!("a {name} and a retiring one"),
        };
        let own = config.secret_file.as_ref().map(|_| describe("secret", &self.secrets));
        let for_mirrors = (config.mirror_secret_file.as_ref())
            .map(|_| describe("secret for mirrors", &self.mirror_secrets));
        let certificates = self.certificates.files.iter().map(|file| {
            format!("a `{}` until {}", file.key, format_rfc3339_seconds(file.validity.until))
        });
        let password = self.certificates.etcd.login.iter().map(|_| "a password for etcd".into());
        own.into_iter().chain(for_mirrors).chain(certificates).chain(password).collect()
    }
}

impl Runtime {
    pub(crate) fn credentials(&self) -> Arc<Credentials> {
        self.credentials.borrow().clone()
    }

    /// For another thread, or for a task that must act on a reload.
    pub(crate) fn follow_credentials(&self) -> watch::Receiver<Arc<Credentials>> {
        self.credentials.subscribe()
    }

    pub(crate) fn etcd_credentials(&self) -> watch::Receiver<EtcdCredentials> {
        self.etcd_credentials.subscribe()
    }

    pub(crate) fn secrets(&self) -> Secrets {
        self.credentials.borrow().secrets.clone()
    }

    pub(crate) fn mirror_secrets(&self) -> Secrets {
        self.credentials.borrow().mirror_secrets.clone()
    }

    /// Connections that are open stay.
    pub(crate) fn replace_credentials(&self, next: Credentials) {
        self.etcd_credentials.send_replace(next.certificates.etcd.clone());
        self.credentials.send_replace(next.into());
    }
}
