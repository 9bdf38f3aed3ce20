//! `tercet doctor`.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use serde_json::json;
use tercet_control::config::{
    Config, Cores, ReplicaAddress, ServerAddress, VolumeConfig, VolumeName,
};
use tercet_control::doctor::{Finding, Level, examine, examine_config};

use crate::print;
use crate::tls_flags::EtcdFlags;

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// Judge the host by what this config needs, and reach its peers
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Without a config, reach this replica; may be repeated
    #[arg(long, value_name = "ADDR", num_args = 1.., conflicts_with = "config")]
    replica: Vec<ReplicaAddress>,
    /// The volume to ask those replicas about
    #[arg(long, value_name = "NAME", default_value = "vol0", conflicts_with = "config")]
    volume: VolumeName,
    /// Without a config, reach this endpoint of etcd; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',', conflicts_with = "config")]
    etcd: Vec<ServerAddress>,
    #[command(flatten)]
    etcd_access: EtcdFlags,
    /// The secret that the replicas have
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    /// The CPUs that tercet will poll on [default: the last]
    #[arg(long, value_name = "LIST|any")]
    cores: Option<Cores>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(flags: Flags) -> Result<ExitCode> {
    let Flags { config: file, replica, volume, etcd, etcd_access, secret_file, cores, json } =
        flags;
    let mut config = match &file {
        Some(file) => Config::load(file, None)?,
        None if replica.is_empty() => Config { etcd, ..Config::default() },
        None => {
            let volumes = vec![VolumeConfig::new(volume, None, replica)];
            Config { etcd, volumes, ..Config::default() }
        }
    };
    etcd_access.apply(&mut config);
    config.secret_file = secret_file.or(config.secret_file);
    config.cores = cores.or(config.cores);
    let mut findings = file.map_or_else(Vec::new, |_| examine_config(&config));
    findings.extend(examine(&config)?);

    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (errors, warnings) = (count(Level::Error), count(Level::Warning));
    if json {
        print(&format!(
            "{:#}\n",
            json!({"errors": errors, "warnings": warnings, "findings": findings})
        ));
    } else {
        print(&format!("{}\nerrors: {errors}, warnings: {warnings}\n", text(&findings)));
    }
    Ok(if errors == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(findings: &[Finding]) -> String {
    // Some of it comes from peers.
    let plain = |text: &str| text.replace(char::is_control, " ");
    let mut text = String::new();
    for Finding { level, check, found, fix } in findings {
        let level = match level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Error => "ERROR",
        };
        writeln!(text, "{level:8}{check:11}{}", plain(found)).expect("a String");
        if let Some(fix) = fix {
            writeln!(text, "{:19}fix: {}", "", plain(fix)).expect("a String");
        }
    }
    text
}
