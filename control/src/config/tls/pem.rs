//! Reads certificates and keys from PEM files. No message quotes a file, since it may hold a key.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};
use humantime::format_rfc3339_seconds;
use rustls::RootCertStore;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use tercet_fabric::tls::provider;
use tracing::warn;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::ext::pkix::name::DirectoryString;

use crate::config::read_at_most;
use crate::support::tls::explain;

/// It is several times a system's bundle of authorities.
const FILE_BYTES_MAX: u64 = 1 << 20;
/// DER starts with a SEQUENCE.
const DER_START: u8 = 0x30;

/// When the certificates of a file hold.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Validity {
    from: SystemTime,
    pub until: SystemTime,
}

impl Validity {
    fn of(certificate: &CertificateDer<'_>) -> Result<Self> {
        let parsed = Certificate::from_der(certificate)
            .map_err(|cause| anyhow!("a certificate in it is malformed: {cause}"))?;
        let validity = parsed.tbs_certificate().validity();
        let [from, until] = [validity.not_before, validity.not_after]
            .map(|time| SystemTime::UNIX_EPOCH + time.to_unix_duration());
        Ok(Self { from, until })
    }

    pub(crate) fn check(self) -> Result<()> {
        let now = SystemTime::now();
        ensure!(now <= self.until, "it expired at {}", format_rfc3339_seconds(self.until));
        ensure!(
            now >= self.from,
            "it is not valid before {}; is this host's clock right?",
            format_rfc3339_seconds(self.from)
        );
        Ok(())
    }
}

/// A certificate, the chain behind it, and its key.
#[derive(Clone)]
pub(crate) struct Identity {
    pub certified: Arc<CertifiedKey>,
    /// The chain's and the key's text, for a library that takes only PEM.
    pub pem: [Vec<u8>; 2],
    /// When the whole chain holds.
    pub validity: Validity,
}

impl PartialEq for Identity {
    fn eq(&self, other: &Self) -> bool {
        self.pem == other.pem
    }
}

impl Identity {
    pub(crate) fn read(chain_file: &Path, key_file: &Path) -> Result<Self> {
        let read_chain = || {
            let text = read_text(chain_file)?;
            let chain = certificates_in(&text)?;
            let all = chain.iter().map(Validity::of).collect::<Result<Vec<_>>>()?;
            let validity = all.iter().fold(all[0], |all, one| Validity {
                from: all.from.max(one.from),
                until: all.until.min(one.until),
            });
            anyhow::Ok((text, chain, validity))
        };
        let read_key = || {
            let text = read_text(key_file)?;
            let key = provider().key_provider.load_private_key(key_in(&text)?).map_err(|_| {
                anyhow!("it is not RSA of 2,048 to 4,096 bits, ECDSA on P-256 or P-384, or Ed25519")
            })?;
            if std::fs::metadata(key_file)?.mode() & 0o004 != 0 {
                warn!("{}: every user can read the key; `chmod 600` it", key_file.display());
            }
            anyhow::Ok((text, key))
        };
        let chain_name = format!("certificate {}", chain_file.display());
        let (chain_text, chain, validity) = read_chain().context(chain_name.clone())?;
        let (key_text, key) = read_key().with_context(|| format!("key {}", key_file.display()))?;
        let certified = CertifiedKey::new(chain, key);
        match certified.keys_match() {
            Ok(()) => {}
            Err(rustls::Error::InconsistentKeys(_)) => bail!(
                "the key {} does not belong to the {chain_name}; in a chain, its own comes first",
                key_file.display()
            ),
            Err(cause) => bail!("{chain_name}: {}", explain(&cause)),
        }
        Ok(Self { certified: certified.into(), pem: [chain_text, key_text], validity })
    }
}

/// The authorities that a peer's certificate may come from.
#[derive(Clone)]
pub(crate) struct Authorities {
    pub roots: Arc<RootCertStore>,
    /// That of the one that lasts longest, since a file holds the old and the new during a change.
    pub validity: Validity,
}

impl PartialEq for Authorities {
    fn eq(&self, other: &Self) -> bool {
        self.roots.roots == other.roots.roots
    }
}

impl Authorities {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let read = || {
            let (all, mut roots) = (certificates_in(&read_text(path)?)?, RootCertStore::empty());
            // A system's bundle has old certificates that only this stricter parser refuses.
            let readable = all.iter().filter_map(|one| Validity::of(one).ok());
            let longest = readable.max_by_key(|validity| validity.until);
            let validity = longest.map_or_else(|| Validity::of(&all[0]), Ok)?;
            for certificate in all {
                roots.add(certificate).map_err(|cause| anyhow!(explain(&cause)))?;
            }
            anyhow::Ok(Self { roots: roots.into(), validity })
        };
        read().with_context(|| format!("authority {}", path.display()))
    }
}

/// `None` unless the subject has exactly one, and that is a line of text.
pub(crate) fn common_name(certificate: &CertificateDer<'_>) -> Option<String> {
    let parsed = Certificate::from_der(certificate).ok()?;
    let mut names = parsed.tbs_certificate().subject().iter().filter(|it| it.oid == COMMON_NAME);
    let only = names.next().filter(|_| names.next().is_none())?;
    let name = String::from(DirectoryString::try_from(&only.value).ok()?);
    (!name.is_empty() && !name.contains(char::is_control)).then_some(name)
}

/// Drops byte order marks and indentation, which hide a block from the parser. Files that were
/// joined can have a mark in the middle, or lack the line break between two blocks.
fn read_text(path: &Path) -> Result<Vec<u8>> {
    let bytes = read_at_most(path, FILE_BYTES_MAX)?;
    ensure!(!bytes.is_empty(), "it is empty");
    ensure!(
        !matches!(bytes[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]),
        "it is UTF-16 text; save it as UTF-8"
    );
    let text = String::from_utf8_lossy(&bytes).replace('\u{feff}', "");
    ensure!(
        text.contains("-----BEGIN ") || bytes[0] != DER_START,
        "it is DER or PKCS#12, and not PEM; convert it with `openssl x509`, `pkey` or `pkcs12`"
    );
    let text = text.replace("-----BEGIN ", "\n-----BEGIN ");
    Ok(text.lines().flat_map(|line| [line.trim(), "\n"]).collect::<String>().into())
}

fn damage(error: pem::Error) -> anyhow::Error {
    match error {
        pem::Error::MissingSectionEnd { .. } => anyhow!("it is cut short: a block has no END line"),
        _ => anyhow!("a PEM block in it is damaged"),
    }
}

/// There is at least one.
fn certificates_in(text: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    check_not_encrypted(text, "Proc-Type: 4,ENCRYPTED")?;
    let all: Vec<_> =
        CertificateDer::pem_slice_iter(text).collect::<Result<_, _>>().map_err(damage)?;
    ensure!(!all.is_empty(), "it has no PEM block that starts with BEGIN CERTIFICATE");
    Ok(all)
}

fn key_in(text: &[u8]) -> Result<PrivateKeyDer<'static>> {
    // The headers of PKCS#1 and SEC1, and the label of PKCS#8.
    check_not_encrypted(text, "Proc-Type: 4,ENCRYPTED")?;
    check_not_encrypted(text, "BEGIN ENCRYPTED PRIVATE KEY")?;
    PrivateKeyDer::from_pem_slice(text).map_err(|error| match error {
        pem::Error::NoItemsFound => anyhow!("it has no PEM block with a private key for TLS"),
        error => damage(error),
    })
}

fn check_not_encrypted(text: &[u8], sign: &str) -> Result<()> {
    ensure!(
        !text.windows(sign.len()).any(|part| part == sign.as_bytes()),
        "the key in it is encrypted; write it without its passphrase, with `openssl pkey`"
    );
    Ok(())
}
