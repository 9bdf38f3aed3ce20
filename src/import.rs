//! `tercet volume import`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tercet_control::admin::Request;
use tercet_control::config::{ImageFile, VolumeName};

use crate::admin::Relay;
use crate::volume::Keeping;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// Also its NBD export
    name: VolumeName,
    /// A raw image or a block device. A file on the file system of one of the volume's replicas is
    /// moved there, and becomes that replica's image; any other is copied
    #[arg(long, value_name = "FILE")]
    image: PathBuf,
    /// Copy the file wherever it lies, and leave it as it is
    #[arg(long)]
    copy: bool,
    #[command(flatten)]
    keeping: Keeping,
    #[command(flatten)]
    relay: Relay,
}

pub(crate) fn run(Flags { name, image, copy, keeping, relay }: Flags) -> Result<ExitCode> {
    match ImageFile::examine(&image) {
        Ok(file) => {
            relay.order(&Request::Import { file, must_copy: copy, wanted: keeping.of(name) })
        }
        Err(error) => relay.report(|| Err(error)),
    }
}
