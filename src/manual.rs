//! `tercet manual`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use crate::arguments::Arguments;

const COMPLETIONS: [(Shell, &str); 3] = [
    (Shell::Bash, "bash-completion/completions"),
    (Shell::Fish, "fish/vendor_completions.d"),
    (Shell::Zsh, "zsh/vendor-completions"),
];

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// A directory such as /usr/local/share
    share: PathBuf,
}

pub(crate) fn run(Flags { share }: Flags) -> Result<ExitCode> {
    write(&share).with_context(|| format!("writing under {}", share.display()))?;
    Ok(ExitCode::SUCCESS)
}

fn write(share: &Path) -> Result<()> {
    let made = |name| fs::create_dir_all(share.join(name)).map(|()| share.join(name));
    clap_mangen::generate_to(Arguments::command(), made("man/man1")?)?;
    for (shell, dir) in COMPLETIONS {
        clap_complete::generate_to(shell, &mut Arguments::command(), "tercet", made(dir)?)?;
    }
    Ok(())
}
