//! Reads the files of secrets.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tercet_fabric::{Secret, Secrets, VolumeKey};
use tracing::warn;

use super::{Config, read_at_most};

const SECRET_BYTES_MAX: u64 = 4096;
const SECRET_BYTES_ADVISED: usize = 16;

impl Config {
    /// For a client, whose file may hold a volume's key.
    pub fn read_secret(&self) -> Result<Secret> {
        self.secret_file.as_deref().map_or(Ok(Secret::default()), read_secret)
    }

    /// The cluster's secret, and during a rotation the one that is retiring.
    pub fn read_secrets(&self) -> Result<Secrets> {
        self.secret_file.as_deref().map_or(Ok(Secrets::default()), read_secrets)
    }

    /// `None` if mirrors use the cluster's secret.
    pub(crate) fn read_mirror_secrets(&self) -> Result<Option<Secrets>> {
        self.mirror_secret_file.as_deref().map(read_secrets).transpose()
    }
}

fn read_secret(path: &Path) -> Result<Secret> {
    let read = || {
        let secret = Secret::from_text(&read_at_most(path, SECRET_BYTES_MAX)?);
        ensure!(!secret.is_empty(), "it is empty");
        if secret.len() < SECRET_BYTES_ADVISED {
            warn!("{}: a secret under {SECRET_BYTES_ADVISED} bytes can be guessed", path.display());
        }
        if std::fs::metadata(path)?.mode() & 0o004 != 0 {
            warn!("{}: every user can read the secret; `chmod 600` it", path.display());
        }
        Ok(secret)
    };
    read().with_context(|| format!("secret file {}", path.display()))
}

fn read_secrets(path: &Path) -> Result<Secrets> {
    let read = |path: &Path| {
        let secret = read_secret(path)?;
        ensure!(
            VolumeKey::in_secret(&secret).is_none(),
            "{} holds a volume's key, which is only for a native client; this needs the cluster's secret",
            path.display()
        );
        Ok(secret)
    };
    let mut retiring = path.as_os_str().to_owned();
    retiring.push(".retiring");
    let (current, retiring) = (read(path)?, Path::new(&retiring));
    let retiring =
        retiring.is_symlink().then_some(retiring).or(retiring.exists().then_some(retiring));
    let mut retiring = retiring.map(read).transpose()?;
    if retiring.take_if(|retiring| *retiring == current).is_some() {
        warn!("{}.retiring holds the same secret; it is meant for the one before", path.display());
    }
    Ok(Secrets::new(current, retiring))
}
