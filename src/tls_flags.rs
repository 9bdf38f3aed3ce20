//! The flags for certificates and for etcd's login. Each overrides the config key of its name.

use std::path::PathBuf;

use clap::Args;
use tercet_control::config::{Config, TlsListener};

#[derive(Args)]
pub(crate) struct ListenerFlags {
    /// With this PEM certificate, NBD over TCP, the API and the metrics speak only TLS
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// NBD clients over TCP must show a certificate from an authority in this file
    #[arg(long, value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,
    /// Use --tls-cert only for these [default: all]
    #[arg(long, value_name = "nbd,api,metrics", value_delimiter = ',')]
    tls_listeners: Option<Vec<TlsListener>>,
}

#[derive(Args)]
pub(crate) struct EtcdFlags {
    /// Speak TLS to etcd, and trust the authorities in this PEM file
    #[arg(long, value_name = "FILE")]
    etcd_ca: Option<PathBuf>,
    /// The certificate to show to etcd
    #[arg(long, value_name = "FILE")]
    etcd_cert: Option<PathBuf>,
    /// The key of --etcd-cert
    #[arg(long, value_name = "FILE")]
    etcd_key: Option<PathBuf>,
    /// Log in to etcd as this user
    #[arg(long, value_name = "NAME")]
    etcd_user: Option<String>,
    /// The password of --etcd-user
    #[arg(long, value_name = "FILE")]
    etcd_password_file: Option<PathBuf>,
}

impl ListenerFlags {
    pub(crate) fn apply(self, config: &mut Config) {
        config.tls_cert = self.tls_cert.or(config.tls_cert.take());
        config.tls_key = self.tls_key.or(config.tls_key.take());
        config.tls_client_ca = self.tls_client_ca.or(config.tls_client_ca.take());
        config.tls_listeners = self.tls_listeners.or(config.tls_listeners.take());
    }
}

impl EtcdFlags {
    pub(crate) fn apply(self, config: &mut Config) {
        config.etcd_ca = self.etcd_ca.or(config.etcd_ca.take());
        config.etcd_cert = self.etcd_cert.or(config.etcd_cert.take());
        config.etcd_key = self.etcd_key.or(config.etcd_key.take());
        config.etcd_user = self.etcd_user.or(config.etcd_user.take());
        config.etcd_password_file = self.etcd_password_file.or(config.etcd_password_file.take());
    }
}
