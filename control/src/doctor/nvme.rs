//! NVMe listeners, and who can reach them.

use super::{Check, Finding, Machine, Needs};
use crate::config::NvmeAddress;

const NVME: Check = Check("nvme");

pub(super) fn examine(_: &Machine, needs: &Needs<'_>) -> Vec<Finding> {
    let allow = &needs.config.allow;
    let networks: Vec<_> = allow.iter().map(|network| network.0.to_string()).collect();
    let hosts = if allow.is_empty() { "this host alone".into() } else { networks.join(", ") };
    let examine = |address: &NvmeAddress| {
        if allow.iter().any(|network| network.0.prefix_len() == 0) {
            let found = format!("{address} is open to any address, and NVMe is not encrypted");
            NVME.warning(found, "give `allow` only the networks of the hosts")
        } else {
            NVME.ok(format!("{address} is open to {hosts}"))
        }
    };
    needs.config.nvme.iter().map(examine).collect()
}
