//! RDMA devices and their ports, as sysfs shows them.

use std::net::{IpAddr, Ipv6Addr};

use tercet_fabric::Address;

use super::{Check, Finding, Level, Machine, Needs};

pub(super) const DEVICES: &str = "/sys/class/infiniband";
/// What the kernel allows for RoCE's headers when it derives the RDMA MTU from a link's.
const ROCE_HEADER_BYTES: u64 = 96;
const RDMA_MTUS: [u64; 5] = [4096, 2048, 1024, 512, 256];

const RDMA: Check = Check("rdma");
const PORT: Check = Check("port");
const GID: Check = Check("gid");
const MTU: Check = Check("mtu");

struct Port {
    name: String,
    state: String,
    physical_state: String,
    rate: String,
    is_roce: bool,
    gids: Vec<Gid>,
}

struct Gid {
    index: String,
    address: IpAddr,
    is_v2: bool,
    link: Option<String>,
}

impl Gid {
    fn is_routable(&self) -> bool {
        !matches!(self.address, IpAddr::V6(address) if address.is_unicast_link_local())
    }
}

impl Port {
    fn read(machine: &Machine, device: &str, number: &str) -> Self {
        let dir = format!("{DEVICES}/{device}/ports/{number}");
        let read = |name: &str| machine.read(&format!("{dir}/{name}"));
        // Such as "4: ACTIVE".
        let word = |name| read(name).and_then(|text| Some(text.split_once(": ")?.1.to_owned()));
        let gid = |index: String| {
            let address = read(&format!("gids/{index}"))?.parse::<Ipv6Addr>().ok()?;
            // An unused entry is all zeros, or only the subnet's prefix.
            (address.segments()[4..] != [0; 4]).then(|| Gid {
                address: address.to_canonical(),
                is_v2: read(&format!("gid_attrs/types/{index}")).as_deref() == Some("RoCE v2"),
                link: read(&format!("gid_attrs/ndevs/{index}")),
                index,
            })
        };
        Self {
            name: format!("{device} port {number}"),
            state: word("state").unwrap_or_else(|| "in an unknown state".into()),
            physical_state: word("phys_state").unwrap_or_else(|| "unknown".into()),
            rate: read("rate").unwrap_or_else(|| "an unknown rate".into()),
            is_roce: read("link_layer").as_deref() == Some("Ethernet"),
            gids: machine.list(&format!("{dir}/gids")).into_iter().filter_map(gid).collect(),
        }
    }

    fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    fn is_usable(&self) -> bool {
        self.is_active() && (!self.is_roce || self.gids.iter().any(Gid::is_routable))
    }

    fn examine(&self, machine: &Machine, is_needed: bool) -> Vec<Finding> {
        let Self { name, state, physical_state, rate, .. } = self;
        if !self.is_active() {
            let fix = match (self.is_roce, state.as_str()) {
                (true, _) => "check its cable and switch, and `ip link set LINK up`",
                (false, "INIT" | "ARMED") => {
                    "start a subnet manager, such as opensm, on this fabric"
                }
                (false, _) => "check its cable and switch",
            };
            let found = format!("{name} is {state}, and its physical state is {physical_state}");
            return vec![PORT.fault(is_needed, found, fix)];
        }
        let kind = if self.is_roce { "RoCE" } else { "InfiniBand" };
        let mut findings = vec![PORT.ok(format!("{name} is ACTIVE: {kind} at {rate}"))];
        if self.is_roce {
            findings.extend(self.examine_roce(machine, is_needed));
        } else {
            let gid = |gid: &Gid| GID.ok(format!("{name} has {}", gid.address));
            findings.extend(self.gids.first().map(gid));
            findings.push(MTU.ok(format!("{name}: the subnet manager sets it for each path")));
        }
        findings
    }

    fn examine_roce(&self, machine: &Machine, is_needed: bool) -> Vec<Finding> {
        let name = &self.name;
        let routable: Vec<_> = self.gids.iter().filter(|gid| gid.is_routable()).collect();
        let v2: Vec<_> = (routable.iter().filter(|gid| gid.is_v2))
            .map(|gid| format!("{} at index {}", gid.address, gid.index))
            .collect();
        let mut findings = vec![if routable.is_empty() {
            let link = self.gids.iter().find_map(|gid| gid.link.as_deref()).unwrap_or("its link");
            let found = format!("{name} has no GID for an IP address, which rdma_cm connects by");
            GID.fault(is_needed, found, format!("give {link} an IP address"))
        } else if v2.is_empty() {
            let found = format!("{name} has only RoCE v1, which neither routes nor talks to v2");
            GID.warning(found, "enable RoCE v2 in its driver, or use v1 on every host")
        } else {
            GID.ok(format!("{name} has RoCE v2 for {}", v2.join(", ")))
        }];
        let mut links: Vec<_> = routable.iter().filter_map(|gid| gid.link.as_deref()).collect();
        links.sort_unstable();
        links.dedup();
        findings.extend(links.into_iter().filter_map(|link| {
            let mtu = machine.number(&format!("/sys/class/net/{link}/mtu"))?;
            let rdma = RDMA_MTUS.into_iter().find(|rdma| rdma + ROCE_HEADER_BYTES <= mtu);
            let found = format!("{link} has MTU {mtu}, so RDMA's is at most {}", rdma.unwrap_or(0));
            Some(if rdma == Some(RDMA_MTUS[0]) {
                MTU.ok(found)
            } else {
                let fix = "raise it to 4200 or more, on the switches first and then on every host";
                MTU.warning(found + ", and a 4 KiB write takes many packets", fix)
            })
        }));
        findings
    }
}

pub(super) fn examine(machine: &Machine, needs: &Needs<'_>) -> Vec<Finding> {
    let (devices, is_needed) = (machine.list(DEVICES), needs.uses_rdma());
    if devices.is_empty() {
        let fix = "install rdma-core and load the card's driver, until `rdma link` lists it; or \
                   use tcp: addresses";
        return vec![if is_needed {
            RDMA.error("there is no device", fix)
        } else {
            RDMA.ok("there is no device, and no rdma: address asks for one")
        }];
    }
    let (iwarp, devices): (Vec<_>, Vec<_>) = devices.into_iter().partition(|device| {
        let kind = machine.read(&format!("{DEVICES}/{device}/node_type"));
        kind.is_some_and(|kind| kind.ends_with("RNIC"))
    });
    let mut ports = Vec::new();
    for device in &devices {
        let numbers = machine.list(&format!("{DEVICES}/{device}/ports"));
        ports.extend(numbers.iter().map(|number| Port::read(machine, device, number)));
    }
    // A spare port that is down stops nothing.
    let lacks_a_port = is_needed && !ports.iter().any(Port::is_usable);
    let mut findings = examine_access(machine, is_needed);
    if !devices.is_empty() && findings.iter().all(|finding| finding.level == Level::Ok) {
        findings.push(RDMA.ok(format!("this user may open {}", devices.join(", "))));
    }
    findings.extend(iwarp.iter().map(|device| {
        let found = format!("{device} speaks iWARP, which tercet does not");
        RDMA.fault(lacks_a_port, found, "switch the card to RoCE, or use tcp: addresses")
    }));
    findings.extend(ports.iter().flat_map(|port| port.examine(machine, lacks_a_port)));
    findings.extend(examine_listeners(&ports, needs));
    findings
}

fn examine_access(machine: &Machine, is_needed: bool) -> Vec<Finding> {
    let mut files = machine.list("/sys/class/infiniband_verbs");
    files.retain(|name| name.starts_with("uverbs"));
    if files.is_empty() {
        files.push("uverbs0".into());
    }
    files.push("rdma_cm".into());
    let fix = "`modprobe -a ib_uverbs rdma_ucm`, and install rdma-core, whose udev rules open it \
               to all; a container needs /dev/infiniband passed in";
    let unusable = |name: &String| {
        let path = format!("/dev/infiniband/{name}");
        machine
            .may_use(&path)
            .err()
            .map(|cause| RDMA.fault(is_needed, format!("{path}: {cause}"), fix))
    };
    let mut findings: Vec<_> = files.iter().filter_map(unusable).collect();
    if machine.list("/etc/libibverbs.d").is_empty() {
        // A libibverbs of another origin may look elsewhere.
        findings
            .push(RDMA.warning("/etc/libibverbs.d names no driver", "install ibverbs-providers"));
    }
    findings
}

/// InfiniBand's addresses are IPoIB's, and no GID shows them.
fn examine_listeners(ports: &[Port], needs: &Needs<'_>) -> Vec<Finding> {
    let has = |ip| {
        ports.iter().any(|port| !port.is_roce || port.gids.iter().any(|gid| gid.address == ip))
    };
    let stray = |address: &Address| {
        let Address::Rdma(place) = address else { return None };
        let ip = place.host.parse::<IpAddr>().ok()?;
        let fix = "listen on one of the addresses above, or on 0.0.0.0";
        (!ip.is_unspecified() && !ip.is_loopback() && !has(ip))
            .then(|| GID.error(format!("no port has the address of the listener {address}"), fix))
    };
    needs.listeners().iter().filter_map(stray).collect()
}
