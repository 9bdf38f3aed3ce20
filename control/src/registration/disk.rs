//! `host.json`, by which the cluster tells a host's disk from an empty mount point or a new disk.
//! Everything here blocks.

use std::io::ErrorKind;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tercet_protocol::{ClusterId, RunId, Space};
use tercet_store::{Directory, volumes_in};

use crate::config::check_name;
use crate::support::random_id;

const FILE_NAME: &str = "host.json";
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Label {
    tercet_host: u32,
    pub name: String,
    pub disk: RunId,
}

impl Label {
    fn read(directory: &Directory) -> Result<Option<Self>> {
        let path = directory.path().join(FILE_NAME);
        let read = || {
            let bytes = match std::fs::read(&path) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
                bytes => bytes?,
            };
            let label: Self = serde_json::from_slice(&bytes).context(
                "it is damaged or tercet did not create it, and it will not be overwritten",
            )?;
            let version = label.tercet_host;
            ensure!(
                version == FORMAT_VERSION,
                "it has format version {version}, and this tercet knows only {FORMAT_VERSION}"
            );
            check_name("name", &label.name).map(|()| Some(label))
        };
        read().with_context(|| path.display().to_string())
    }

    /// A directory keeps its name when the machine's changes, since volumes know the host by that.
    pub(super) fn open(directory: &Directory, name: String, is_given: bool) -> Result<Self> {
        match Self::read(directory)? {
            Some(label) if label.name == name || !is_given => return Ok(label),
            Some(Self { name: old, .. }) => ensure!(
                volumes_in(directory.path())?.is_empty(),
                "{} has the copies of the host {old}, so it cannot become {name}; start it with \
                 --name {old}, and drain it first if it must be renamed",
                directory.path().display()
            ),
            None => check_name("name", &name)?,
        }
        let label = Self { tercet_host: FORMAT_VERSION, name, disk: RunId(random_id()?) };
        let text = serde_json::to_string_pretty(&label)? + "\n";
        directory.install(&directory.path().join(FILE_NAME), text.as_bytes(), true)?;
        Ok(label)
    }

    /// Fails unless the directory is still the one with this label.
    pub(super) fn measure(&self, directory: &Directory) -> Result<Space> {
        let is_same = Self::read(directory)?.as_ref() == Some(self);
        ensure!(is_same, "{FILE_NAME} has been removed or replaced; restart this host");
        Ok(directory.space()?)
    }
}

/// The cluster that the directory's copies name. It is `wanted` if any of them says so.
pub(super) fn cluster_of(directory: &Directory, wanted: Option<ClusterId>) -> Option<ClusterId> {
    let names = volumes_in(directory.path()).unwrap_or_default();
    let mut named = names.iter().filter_map(|name| directory.cluster_of(name)).peekable();
    let first = named.peek().copied();
    wanted.filter(|&wanted| named.any(|cluster| cluster == wanted)).or(first)
}
