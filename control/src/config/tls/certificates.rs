//! What the files for TLS and for etcd's login hold, read at one moment.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustls::server::WebPkiClientVerifier;
use rustls::sign::SingleCertAndKey;
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};
use tercet_fabric::Secret;
use tercet_fabric::tls::provider;
use tracing::warn;

use super::TlsListener;
use super::pem::{Authorities, Identity, Validity};
use crate::config::{Config, read_at_most};

const PASSWORD_BYTES_MAX: u64 = 4096;

pub(crate) struct Certificates {
    servers: Vec<(TlsListener, Arc<ServerConfig>)>,
    pub etcd: EtcdCredentials,
    pub files: Vec<CertificateFile>,
}

pub(crate) struct CertificateFile {
    /// The config key that names it.
    pub key: &'static str,
    pub path: PathBuf,
    pub validity: Validity,
}

/// How this process and etcd prove themselves to each other.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct EtcdCredentials {
    /// `None` without TLS.
    pub authorities: Option<Authorities>,
    pub identity: Option<Identity>,
    /// The user and the password.
    pub login: Option<(String, String)>,
}

impl Certificates {
    /// It may wait for a disk. It does not look at the certificates' dates.
    pub(crate) fn read(config: &Config) -> Result<Self> {
        config.check_listeners_keys()?;
        let own = read_identity(&config.tls_cert, &config.tls_key)?;
        let clients = config.tls_client_ca.as_deref().map(Authorities::read).transpose()?;
        let etcd = EtcdCredentials::read(config)?;
        let mut servers = Vec::new();
        for listener in [TlsListener::Nbd, TlsListener::Api, TlsListener::Metrics] {
            if let Some(own) = own.as_ref().filter(|_| config.has_tls(listener)) {
                servers.push((listener, server_config(listener, own, clients.as_ref())?));
            }
        }
        let files = [
            ("tls_cert", &config.tls_cert, own.map(|it| it.validity)),
            ("tls_client_ca", &config.tls_client_ca, clients.map(|it| it.validity)),
            ("etcd_cert", &config.etcd_cert, etcd.identity.as_ref().map(|it| it.validity)),
            ("etcd_ca", &config.etcd_ca, etcd.authorities.as_ref().map(|it| it.validity)),
        ];
        let files = files.into_iter().filter_map(|(key, path, validity)| {
            Some(CertificateFile { key, path: path.clone()?, validity: validity? })
        });
        Ok(Self { servers, files: files.collect(), etcd })
    }

    /// Reads them for a check or a reload, which take no certificate that is out of date.
    pub(crate) fn read_current(config: &Config) -> Result<Self> {
        let all = Self::read(config)?;
        all.files.iter().try_for_each(CertificateFile::check_dates)?;
        Ok(all)
    }

    /// Reads them for a start. A certificate that is out of date must not keep the volumes from the
    /// clients that do not need it, and peers refuse it themselves.
    pub(crate) fn read_at_start(config: &Config) -> Result<Self> {
        let all = Self::read(config)?;
        for error in all.files.iter().filter_map(|file| file.check_dates().err()) {
            warn!("{error:#}; replace it, and run `tercet reload`");
        }
        Ok(all)
    }

    /// `None` if listeners of this kind have no TLS.
    pub(crate) fn server(&self, listener: TlsListener) -> Option<Arc<ServerConfig>> {
        self.servers.iter().find(|(kind, _)| *kind == listener).map(|(_, config)| config.clone())
    }
}

impl CertificateFile {
    fn check_dates(&self) -> Result<()> {
        self.validity.check().with_context(|| format!("certificate {}", self.path.display()))
    }
}

impl EtcdCredentials {
    pub(crate) fn read(config: &Config) -> Result<Self> {
        config.check_etcd_keys()?;
        let password = config.etcd_password_file.as_deref().map(read_password).transpose()?;
        Ok(Self {
            authorities: config.etcd_ca.as_deref().map(Authorities::read).transpose()?,
            identity: read_identity(&config.etcd_cert, &config.etcd_key)?,
            login: config.etcd_user.clone().zip(password),
        })
    }

    /// etcd would only call a certificate that is out of date bad.
    #[cfg(feature = "etcd")]
    pub(crate) fn check_dates(&self) -> Result<()> {
        let checked = self.identity.iter().try_for_each(|identity| identity.validity.check());
        checked.context("the certificate in `etcd_cert`")
    }

    /// For a connection of tercet's own, with the certificates that etcd's client uses.
    #[cfg(feature = "etcd")]
    pub(crate) fn tls_config(&self) -> Option<Arc<ClientConfig>> {
        let config = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .ok()?
            .with_root_certificates(self.authorities.as_ref()?.roots.clone());
        Some(Arc::new(match &self.identity {
            Some(own) => config
                .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.certified.clone()))),
            None => config.with_no_client_auth(),
        }))
    }
}

fn read_identity(chain: &Option<PathBuf>, key: &Option<PathBuf>) -> Result<Option<Identity>> {
    chain.as_deref().zip(key.as_deref()).map(|(chain, key)| Identity::read(chain, key)).transpose()
}

fn read_password(path: &Path) -> Result<String> {
    let read = || {
        let password = Secret::from_text(&read_at_most(path, PASSWORD_BYTES_MAX)?);
        ensure!(!password.is_empty(), "it is empty");
        Ok(str::from_utf8(password.as_ref()).ok().context("it is not UTF-8 text")?.to_owned())
    };
    read().with_context(|| format!("password file {}", path.display()))
}

fn server_config(
    listener: TlsListener,
    own: &Identity,
    clients: Option<&Authorities>,
) -> Result<Arc<ServerConfig>> {
    let is_nbd = listener == TlsListener::Nbd;
    let verifier = match clients.filter(|_| is_nbd) {
        Some(clients) => {
            WebPkiClientVerifier::builder_with_provider(clients.roots.clone(), provider())
                .build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(own.certified.clone())));
    // A resumed session would skip the check of a client's certificate, which may have expired since.
    config.send_tls13_tickets = 0;
    Ok(config.into())
}

/// For a client that trusts the authorities in this file, and has no certificate.
pub(crate) fn client_config(authorities: &Path) -> Result<Arc<ClientConfig>> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(Authorities::read(authorities)?.roots);
    Ok(config.with_no_client_auth().into())
}
