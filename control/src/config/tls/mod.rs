//! The keys for TLS and for etcd's login, and what must hold between them.

mod certificates;
mod pem;

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use tercet_fabric::HostPort;

use super::Config;
pub(crate) use certificates::{Certificates, EtcdCredentials, client_config};
pub(crate) use pem::common_name;

/// A kind of listener that can use the process's certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TlsListener {
    Nbd,
    Api,
    Metrics,
}

impl FromStr for TlsListener {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "nbd" => Ok(Self::Nbd),
            "api" => Ok(Self::Api),
            "metrics" => Ok(Self::Metrics),
            _ => Err(format!("{text:?} is not nbd, api or metrics")),
        }
    }
}

/// Where etcd or a relay's API is: `HOST:PORT`, or that as an `http://` or `https://` URL.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerAddress {
    pub place: HostPort,
    /// `None` without a scheme. TLS is then used if there is an authority to trust.
    is_https: Option<bool>,
}

impl FromStr for ServerAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains('@') {
            return Err(
                "an address takes no login; etcd's goes in `etcd_user` and `etcd_password_file`"
                    .into(),
            );
        }
        let (is_https, place) = match text.split_once("://") {
            Some(("https", place)) => (Some(true), place),
            Some(("http", place)) => (Some(false), place),
            Some((scheme, _)) => return Err(format!("{scheme:?} is neither http nor https")),
            None => (None, text),
        };
        Ok(Self { place: place.trim_end_matches('/').parse()?, is_https })
    }
}

impl fmt::Display for ServerAddress {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.place.fmt(formatter)
    }
}

impl ServerAddress {
    /// `option` is how the user names the authority.
    pub(crate) fn check_scheme(&self, has_authority: bool, option: &str) -> Result<()> {
        match (self.is_https, has_authority) {
            (Some(true), false) => {
                bail!("https://{self} needs {option}, with the authority of its certificate")
            }
            (Some(false), true) => bail!("http://{self} has no TLS, and {option} asks for it"),
            _ => Ok(()),
        }
    }

    fn is_loopback(&self) -> bool {
        let host = &self.place.host;
        host == "localhost"
            || host.parse::<IpAddr>().is_ok_and(|ip| ip.to_canonical().is_loopback())
    }
}

impl Config {
    /// Whether listeners of this kind speak only TLS. A Unix socket never does.
    pub(crate) fn has_tls(&self, listener: TlsListener) -> bool {
        self.tls_cert.is_some() && self.tls_listeners.iter().all(|all| all.contains(&listener))
    }

    /// `is_loopback` describes an NBD listener over TCP.
    pub(crate) fn check_nbd_access(&self, is_loopback: bool) -> Result<()> {
        ensure!(
            is_loopback || !self.allow.is_empty() || self.tls_client_ca.is_some(),
            "NBD has no authentication without clients' certificates, so off loopback it needs \
             `allow` or `tls_client_ca`; as flags, --allow CIDR or --tls-client-ca"
        );
        Ok(())
    }

    fn check_listeners_keys(&self) -> Result<()> {
        ensure!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "`tls_cert` and `tls_key` go together; both may name the same file"
        );
        ensure!(
            self.tls_listeners.is_none() || self.tls_cert.is_some(),
            "`tls_listeners` needs `tls_cert` and `tls_key`"
        );
        ensure!(
            self.tls_client_ca.is_none() || self.has_tls(TlsListener::Nbd),
            "`tls_client_ca` is for NBD with TLS, so it needs `tls_cert`, and \"nbd\" in \
             `tls_listeners` if that is set"
        );
        Ok(())
    }

    fn check_etcd_keys(&self) -> Result<()> {
        let has_tls = self.etcd_ca.is_some();
        ensure!(
            self.etcd_cert.is_some() == self.etcd_key.is_some(),
            "`etcd_cert` and `etcd_key` go together; both may name the same file"
        );
        ensure!(has_tls || self.etcd_cert.is_none(), "`etcd_cert` needs `etcd_ca`");
        ensure!(
            self.etcd_user.is_some() == self.etcd_password_file.is_some(),
            "`etcd_user` and `etcd_password_file` go together"
        );
        ensure!(
            self.etcd_user.iter().all(|user| !user.is_empty() && !user.contains(':')),
            "`etcd_user` is a name alone; the password goes into `etcd_password_file`"
        );
        ensure!(
            !self.etcd.is_empty() || (!has_tls && self.etcd_user.is_none()),
            "`etcd_ca` and `etcd_user` need `etcd`"
        );
        for endpoint in &self.etcd {
            endpoint.check_scheme(has_tls, "--etcd-ca or `etcd_ca`")?;
            ensure!(
                has_tls || self.etcd_user.is_none() || endpoint.is_loopback(),
                "the password would cross the network to {endpoint} in the clear; add `etcd_ca`"
            );
        }
        Ok(())
    }
}
