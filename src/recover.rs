//! `tercet recover`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::ArgGroup;
use tercet_control::config::{Size, VolumeName};
use tercet_control::offline::Survivor;

use crate::inspect::print_lines;

#[derive(clap::Args)]
#[command(group(ArgGroup::new("consent").required(true).args(["dry_run", "yes"])))]
pub(crate) struct Flags {
    /// The directory of the replica that survives, which is stopped
    #[arg(long)]
    dir: PathBuf,
    /// Needed if the directory holds several
    #[arg(long, value_name = "NAME")]
    volume: Option<VolumeName>,
    /// Say what may be lost, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Accept that loss; it cannot be undone
    #[arg(long)]
    yes: bool,
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    let survivor = Survivor::find(&flags.dir, flags.volume.as_ref())?;
    let (name, dir) = (&survivor.name, flags.dir.display());
    if survivor.state.is_only_member() {
        let id = survivor.state.volume_id;
        print_lines(&[format!(
            "{dir} is the only member of {name} ({id}) already; nothing to do."
        )]);
    } else {
        print_lines(&risks(&survivor, &flags.dir));
        if flags.dry_run {
            print_lines(&[
                "Nothing was changed. With --yes, this copy becomes the only member of a".into(),
                "volume with a new id, which the old members and relays can never join.".into(),
            ]);
            return Ok(ExitCode::SUCCESS);
        }
        let id = survivor.recover()?;
        print_lines(&[format!("Recovered: {dir} is the only member of a new {name} ({id}).")]);
    }
    print_lines(&next_steps(name, &flags.dir));
    Ok(ExitCode::SUCCESS)
}

fn risks(Survivor { name, state, .. }: &Survivor, dir: &Path) -> Vec<String> {
    let (size, rank) = (Size(state.size_bytes), state.rank);
    let mut lines = vec![
        format!("{} holds {name} ({}, {size}) up to {rank}.", dir.display(), state.volume_id),
        "Every later write may be lost, even one that was flushed.".into(),
    ];
    let others: Vec<_> = state.members.iter().filter(|&&id| id != state.replica_id).collect();
    if !others.is_empty() {
        lines.push("These members may have them, so `tercet inspect` any that is left:".into());
        lines.extend(others.iter().map(|id| format!("  {id}")));
    }
    if state.promise.epoch > rank.epoch {
        let epoch = state.promise.epoch;
        lines.push(format!(
            "It heard of epoch {epoch} but never joined it, so it may be far behind."
        ));
    }
    lines.push(if state.intact {
        "It has not lost power: it holds every write that it confirmed.".into()
    } else {
        "It lost power or its disk failed: of later writes, it may hold some sectors.".into()
    });
    if state.mixed {
        lines.push(
            "WARNING: it is mixed. A repair was cut short, so it holds older and newer data side \
             by side, and a file system on it may be beyond repair. Prefer any other copy."
                .into(),
        );
    }
    if state.changed {
        lines.push(
            "WARNING: something else may have written to its image. Blocks that no longer match \
             their checksums will fail to read, since no other copy can mend them."
                .into(),
        );
    }
    if state.members.is_empty() {
        lines.push(
            "WARNING: it was never a member. What had not been copied to it yet reads as zeros."
                .into(),
        );
    } else if !state.is_member() {
        lines.push("WARNING: it is no member, so the volume may have gone on without it.".into());
    }
    lines.push(String::new());
    lines
}

fn next_steps(name: &VolumeName, dir: &Path) -> Vec<String> {
    let quote = |text: &str| shlex::try_quote(text).unwrap_or_default().into_owned();
    let (name, dir) = (quote(name.as_str()), quote(&dir.to_string_lossy()));
    vec![
        String::new(),
        "Next, start this replica as before, and a relay in a new directory:".into(),
        format!("  tercet replica --dir={dir} --listen ADDR"),
        format!("  tercet relay --dir NEW_DIR --volume={name} --replica ADDR --takeover"),
        "Check the data. Then start each further replica in an empty directory, and add it:".into(),
        format!("  tercet member add --dir NEW_DIR --volume={name} OTHER_ADDR"),
        "With etcd, first delete the old volume, and give that relay --etcd and --name in place of --takeover:".into(),
        format!("  tercet volume delete --dir RELAY_DIR --force --yes -- {name}"),
        "This copy stays. The old members' copies are deleted when they return.".into(),
    ]
}
