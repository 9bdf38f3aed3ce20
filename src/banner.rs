//! The `ready` line, and the commands that `up` offers to paste.

use std::fmt::Write;
use std::net::IpAddr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use tercet_control::Ready;
use tercet_control::config::{Address, NbdAddress, Size};
use tercet_control::status::VolumeState;

use crate::status::words::counted;

const ESCAPED_IN_URI: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'/');
const SOCKET_PATH_BYTES_MAX: usize = 107;
const VOLUMES_NAMED_MAX: usize = 16;

pub(crate) fn text(ready: &Ready, with_examples: bool) -> String {
    let volumes = ready.status.volumes.iter().take(VOLUMES_NAMED_MAX).map(|volume| {
        let (size, count) = (Size(volume.size_bytes.unwrap_or(0)), volume.replicas.len());
        let place = match volume.state {
            VolumeState::Standby => "standby".into(),
            _ => counted(count as u64, "replica"),
        };
        format!("volume {} of {size} on {place}", volume.name)
    });
    let unnamed = ready.status.volumes.len().saturating_sub(VOLUMES_NAMED_MAX) as u64;
    let volumes = volumes.chain((unnamed > 0).then(|| counted(unnamed, "more volume")));
    let nbd = ready.nbd.iter().map(|address| format!("NBD at {address}"));
    let native = ready.native.iter().map(|address| format!("native at {address}"));
    let nvme = ready.nvme.iter().map(|address| format!("NVMe at {address}"));
    let listeners = ready.listeners.iter().map(|address| format!("replica at {address}"));
    let mirror = ready.mirror.iter().map(|address| format!("mirrors at {address}"));
    let metrics = ready.metrics.iter().map(|address| format!("metrics at {address}"));
    let api = ready.api.iter().map(|address| format!("API at {address}"));
    let mut text = format!(
        "ready: {}\n",
        volumes
            .chain(nbd)
            .chain(native)
            .chain(nvme)
            .chain(listeners)
            .chain(mirror)
            .chain(metrics)
            .chain(api)
            .collect::<Vec<_>>()
            .join(", ")
    );
    if let Some(volume) = ready.status.volumes.first().filter(|_| with_examples) {
        let nbd = ready.nbd.first().into_iter().flat_map(|address| examples(address, &volume.name));
        let nvme = ready.nvme.iter().zip(volume.nqn.iter().cycle()).filter_map(nvme_example);
        text.push_str("\nIn another terminal (fio overwrites the volume):\n");
        for command in nbd.chain(nvme) {
            writeln!(text, "  {command}").expect("a String");
        }
    }
    text
}

fn nvme_example((address, nqn): (&Address, &String)) -> Option<String> {
    let (Address::Rdma(place) | Address::Tcp(place)) = address else { return None };
    let is_any = place.host.parse::<IpAddr>().is_ok_and(|host| host.is_unspecified());
    let host = if is_any { "IP_OF_THIS_HOST".into() } else { quote(&place.host) };
    let (transport, port, nqn) = (address.provider(), place.port, quote(nqn));
    Some(format!(
        "sudo modprobe nvme-{transport} && sudo nvme connect -t {transport} -a {host} -s {port} -n {nqn} \
         --reconnect-delay=1 --ctrl-loss-tmo=-1"
    ))
}

fn examples(address: &NbdAddress, volume: &str) -> [String; 3] {
    let export = percent_encode(volume.as_bytes(), ESCAPED_IN_URI);
    let (uri, image, attach) = match address {
        NbdAddress::Unix(path) => {
            let path = from_anywhere(path);
            let socket = percent_encode(path.as_os_str().as_bytes(), ESCAPED_IN_URI);
            let (uri, path) =
                (format!("nbd+unix:///{export}?socket={socket}"), path.to_string_lossy());
            // QEMU decodes a URI's query twice, so a path with escapes gets its older syntax.
            let image = if uri.contains('%') {
                format!("nbd:unix:{path}:exportname={volume}")
            } else {
                uri.clone()
            };
            (uri, image, format!("-unix {}", quote(&path)))
        }
        NbdAddress::Tcp(place) => {
            let uri = format!("nbd://{place}/{export}");
            (uri.clone(), uri, format!("{} {}", quote(&place.host), place.port))
        }
    };
    let uri = quote(&uri);
    [
        format!("qemu-img info {}", quote(&image)),
        format!(
            "fio --name=tercet --ioengine=nbd --uri={uri} --rw=randwrite --bs=4k --iodepth=32 --runtime=5"
        ),
        format!("sudo modprobe nbd && sudo nbd-client {attach} /dev/nbd0 -name {}", quote(volume)),
    ]
}

/// The absolute path, unless that is too long for a socket.
fn from_anywhere(path: &Path) -> PathBuf {
    let absolute = std::path::absolute(path).ok();
    absolute
        .filter(|path| path.as_os_str().len() <= SOCKET_PATH_BYTES_MAX)
        .unwrap_or_else(|| path.into())
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).expect("no path or name holds a NUL").into()
}
