//! `tercet access`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{ArgGroup, Args, Subcommand};
use tercet_control::admin::{
    AccessAction, ErrorCode, Granted, Holder, NewGrant, Request, VolumeChange,
};
use tercet_control::config::{CommonName, GrantName, HostNqn};
use tercet_control::status::{AccessStatus, GrantStatus};

use crate::admin::Target;
use crate::print;
use crate::status::words::{age, printable};

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Make a key for one volume, which is then shut to all whom it does not name
    Grant(Grant),
    /// Show who may use a volume
    List(Target),
    /// Withdraw a grant, and close its connections
    Revoke {
        name: GrantName,
        #[command(flatten)]
        target: Target,
    },
    /// Go on with this relay's access list, when the replicas know of a later one that is lost
    Confirm(Target),
}

#[derive(Args)]
#[command(group = ArgGroup::new("credential").required(true))]
pub(crate) struct Grant {
    /// What `access revoke`, the events and `client list` call it
    name: GrantName,
    /// Let it only read the volume and its snapshots
    #[arg(long)]
    read_only: bool,
    /// A new file for the key, which a native client takes in place of the secret
    #[arg(long, value_name = "FILE", group = "credential")]
    key_out: Option<PathBuf>,
    /// Make the key for this NVMe host, in the form of `nvme connect --dhchap-secret`
    #[arg(long, value_name = "NQN", requires = "key_out", conflicts_with = "common_name")]
    nvme_host: Option<HostNqn>,
    /// A new file for --dhchap-ctrl-secret, with which that host checks the relay
    #[arg(long, value_name = "FILE", requires = "nvme_host")]
    controller_key_out: Option<PathBuf>,
    /// Make no key, and admit the NBD client whose certificate has this name
    #[arg(long, value_name = "CN", group = "credential")]
    common_name: Option<CommonName>,
    #[command(flatten)]
    target: Target,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let change = |target: Target, action| target.change(VolumeChange::Access(action));
    match command {
        Command::Grant(flags) => flags.target.relay.announce(|| grant(&flags)),
        Command::List(Target { relay, volume }) => relay.report(|| {
            let change = VolumeChange::Access(AccessAction::List);
            let access: AccessStatus = relay.ask(&Request::Change { volume, change })?;
            print(&if relay.json {
                serde_json::to_string(&access)? + "\n"
            } else {
                table(&access)
            });
            Ok(ExitCode::SUCCESS)
        }),
        Command::Revoke { name, target } => change(target, AccessAction::Revoke { name, id: None }),
        Command::Confirm(target) => change(target, AccessAction::Confirm),
    }
}

/// A file that is made before the grant, so that no grant is left without its key. It goes again
/// unless it gets one.
struct KeyFile<'a>(Option<(File, &'a Path)>);

impl<'a> KeyFile<'a> {
    fn create(path: Option<&'a Path>) -> Result<Self> {
        let create = |path: &'a Path| {
            let file = File::options().write(true).create_new(true).mode(0o600).open(path);
            let own = Self(Some((file?, path)));
            // The key's block is taken now, in case the disk is full.
            own.0.iter().try_for_each(|(file, _)| file.write_all_at(b"\n", 0)).map(|()| own)
        };
        let Some(path) = path else { return Ok(Self(None)) };
        let own = create(path).with_context(|| format!("creating the key file {}", path.display()));
        own.map_err(ErrorCode::InvalidArgument.wrap())
    }

    fn write(mut self, key: Option<String>) -> Result<()> {
        if let Some(((file, path), key)) = self.0.as_mut().zip(key) {
            writeln!(file, "{key}").and_then(|()| file.sync_all()).with_context(|| {
                format!("the grant is made, so revoke it; writing its key to {}", path.display())
            })?;
            self.0 = None;
        }
        Ok(())
    }
}

impl Drop for KeyFile<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|(_, path)| _ = fs::remove_file(path));
    }
}

fn grant(flags: &Grant) -> Result<String> {
    let key_file = KeyFile::create(flags.key_out.as_deref())?;
    let controller_key_file = KeyFile::create(flags.controller_key_out.as_deref())?;
    let holder = (flags.nvme_host.clone().map(Holder::NvmeHost))
        .or(flags.common_name.clone().map(Holder::Certificate))
        .unwrap_or(Holder::Native);
    let (name, is_read_only) = (flags.name.clone(), flags.read_only);
    let wanted = NewGrant { name, holder, is_read_only, is_repeatable: false };
    let request = Request::Grant { volume: flags.target.volume.clone(), wanted };
    let Granted { message, key, controller_key, .. } = flags.target.relay.ask(&request)?;
    key_file.write(key)?;
    controller_key_file.write(controller_key)?;
    let place = flags.key_out.as_ref().map(|path| format!("; its key is in {}", path.display()));
    Ok(message + &place.unwrap_or_default())
}

/// The names come last, since they may hold spaces.
fn table(
    AccessStatus { restricted, read_only, grants, nvme_hosts, allow }: &AccessStatus,
) -> String {
    if !restricted {
        return "it names nobody, so it is open to each client that a listener lets in\n".into();
    }
    let line = |[protocol, rights, since, who]: [&str; 4]| {
        printable(&format!("{protocol:<8} {rights:<10} {since:>7}  {who}")) + "\n"
    };
    let rights =
        |may_only_read| if *read_only || may_only_read { "read-only" } else { "read-write" };
    let granted = grants.iter().map(|grant @ GrantStatus { name, protocol, problem, .. }| {
        let problem = problem.as_ref().map(|text| format!("; {text}")).unwrap_or_default();
        let who = format!("{name}: {}{problem}", grant.holder());
        line([protocol, rights(grant.read_only), &age(grant.granted_unix_ms), &who])
    });
    let hosts = nvme_hosts.iter().map(|nqn| ("nvme", format!("the host that says it is {nqn}")));
    let networks = allow.iter().map(|network| ("any", format!("the clients in {network}")));
    let listed = hosts.chain(networks).map(|(kind, who)| line([kind, rights(false), "-", &who]));
    line(["PROTOCOL", "RIGHTS", "FOR", "WHO"]) + &granted.chain(listed).collect::<String>()
}
