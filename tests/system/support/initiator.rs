//! The kernel's NVMe host, and what it logs. Only in the lab.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;

use super::process::Process;
use super::tools::run;
use super::until;

/// Seconds. With the default of 5, a machine that stalls would lose its controllers.
pub(crate) const KEEP_ALIVE: u32 = 20;

const PAGE: usize = 4096;
const KERN_ERR: u32 = 3;

pub(crate) fn load_drivers() {
    run("modprobe", &["-a", "crc32c_generic", "nvme-rdma", "nvme-tcp"]);
}

/// One of a relay's listeners.
pub(crate) struct Port {
    pub transport: String,
    pub host: String,
    pub service: String,
}

impl Port {
    pub(crate) fn of(relay: &Process, transport: &str) -> Self {
        let (line, label) = (relay.ready_line(), format!("NVMe at {transport}:"));
        let address = line.split_once(&label).unwrap().1.split(", ").next().unwrap();
        let (host, service) = address.rsplit_once(':').unwrap();
        Self { transport: transport.into(), host: host.into(), service: service.into() }
    }

    /// As nvme-cli takes it.
    pub(crate) fn flags(&self) -> String {
        format!("-t {} -a {} -s {}", self.transport, self.host, self.service)
    }

    /// Does what `nvme connect` does, without the cost of a process. Each option starts with a comma.
    pub(crate) fn connect(&self, nqn: &str, options: &str) -> io::Result<Controller> {
        let Self { transport, host, service } = self;
        let mut fabrics = File::options().read(true).write(true).open("/dev/nvme-fabrics")?;
        let request = format!(
            "nqn={nqn},transport={transport},traddr={host},trsvcid={service},\
             keep_alive_tmo={KEEP_ALIVE},reconnect_delay=1,ctrl_loss_tmo=-1{options}"
        );
        fabrics.write_all(request.as_bytes())?;
        let answer = io::read_to_string(fabrics)?;
        let instance = answer.split(['=', ',']).nth(1).unwrap();
        Ok(Controller { name: format!("nvme{instance}") })
    }
}

/// Disconnects when dropped.
pub(crate) struct Controller {
    pub name: String,
}

fn names_in(dir: &str) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().into_string().unwrap())
}

fn attribute(path: &str) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The one entry of `dir` that is a namespace, or a path to one.
fn namespace_in(dir: &str) -> Option<String> {
    names_in(dir).find(|name| name.starts_with("nvme") && name.ends_with("n1"))
}

impl Controller {
    pub(crate) fn all() -> Vec<Self> {
        names_in("/sys/class/nvme").map(|name| Self { name }).collect()
    }

    pub(crate) fn count() -> usize {
        names_in("/sys/class/nvme").count()
    }

    /// The one that is connected to this port.
    pub(crate) fn at(port: &Port) -> Self {
        let is_it = |name: &String| {
            let address = attribute(&format!("/sys/class/nvme/{name}/address")).unwrap();
            address.split(',').any(|part| part.strip_prefix("trsvcid=") == Some(&port.service))
        };
        Self { name: names_in("/sys/class/nvme").find(is_it).unwrap() }
    }

    /// In thousandths of a degree Celsius: the temperature and each of its limits, as hwmon has them.
    pub(crate) fn temperatures(&self) -> [i32; 4] {
        let monitor = names_in(&self.dir()).find(|name| name.starts_with("hwmon")).unwrap();
        let read = |name| attribute(&format!("{}/{monitor}/temp1_{name}", self.dir())).unwrap();
        ["min", "input", "max", "crit"].map(|name| read(name).parse().unwrap())
    }

    fn dir(&self) -> String {
        format!("/sys/class/nvme/{}", self.name)
    }

    pub(crate) fn is_gone(&self) -> bool {
        !Path::new(&self.dir()).exists()
    }

    /// Linux does that on every queue whenever it is given a secret, even the same one.
    pub(crate) fn authenticate_again(&self, secret: &str) {
        fs::write(format!("{}/dhchap_secret", self.dir()), secret).unwrap();
    }

    /// The ANA state of its path, while it is connected.
    pub(crate) fn path_state(&self) -> Option<String> {
        let dir = self.dir();
        attribute(&format!("{dir}/state")).filter(|state| state == "live")?;
        attribute(&format!("{dir}/{}/ana_state", namespace_in(&dir)?))
    }

    #[track_caller]
    pub(crate) fn await_path(&self, state: &str) {
        until(&format!("the path to be {state}"), || {
            self.path_state().filter(|found| found == state)
        });
    }

    /// The block device, which all controllers of its subsystem share.
    #[track_caller]
    pub(crate) fn disk(&self) -> Disk {
        until("the block device", || {
            let subsystem = names_in("/sys/class/nvme-subsystem")
                .map(|name| format!("/sys/class/nvme-subsystem/{name}"))
                .find(|dir| Path::new(dir).join(&self.name).exists())?;
            let name = namespace_in(&subsystem)?;
            // Its node comes earlier, and opening that too soon makes the kernel run modprobe.
            fs::symlink_metadata(format!("/sys/block/{name}/bdi")).ok()?;
            let path = format!("/dev/{name}");
            File::open(&path).is_ok().then_some(Disk { path })
        })
    }
}

impl Drop for Controller {
    fn drop(&mut self) {
        _ = fs::write(format!("{}/delete_controller", self.dir()), "1");
    }
}

/// Read and written past the page cache.
pub(crate) struct Disk {
    pub path: String,
}

fn with_aligned<T>(length: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut memory = vec![0; length + PAGE];
    let start = memory.as_ptr().align_offset(PAGE);
    work(&mut memory[start..][..length])
}

impl Disk {
    fn open(&self) -> File {
        let direct = OFlags::DIRECT.bits().cast_signed();
        File::options().read(true).write(true).custom_flags(direct).open(&self.path).unwrap()
    }

    /// One of its request queue's limits.
    pub(crate) fn limit(&self, name: &str) -> usize {
        let dir = self.path.replace("/dev", "/sys/block");
        attribute(&format!("{dir}/queue/{name}")).unwrap().parse().unwrap()
    }

    pub(crate) fn size(&self) -> usize {
        self.open().seek(SeekFrom::End(0)).unwrap() as usize
    }

    pub(crate) fn read(&self, offset: usize, length: usize) -> Vec<u8> {
        with_aligned(length, |buffer| {
            self.open().read_exact_at(buffer, offset as u64).unwrap();
            buffer.to_vec()
        })
    }

    pub(crate) fn write(&self, offset: usize, content: &[u8]) {
        self.try_write(offset, content).unwrap();
    }

    pub(crate) fn try_write(&self, offset: usize, content: &[u8]) -> io::Result<()> {
        with_aligned(content.len(), |buffer| {
            buffer.copy_from_slice(content);
            self.open().write_all_at(buffer, offset as u64)
        })
    }
}

/// What the kernel logs from now on.
pub(crate) struct KernelLog {
    device: File,
    errors: Vec<String>,
    /// Those that no wait has passed yet.
    lines: VecDeque<String>,
}

impl KernelLog {
    pub(crate) fn follow() -> Self {
        let nonblocking = OFlags::NONBLOCK.bits().cast_signed();
        let mut device =
            File::options().read(true).custom_flags(nonblocking).open("/dev/kmsg").unwrap();
        device.seek(SeekFrom::End(0)).unwrap();
        Self { device, errors: Vec::new(), lines: VecDeque::new() }
    }

    /// Each read gives one record, which starts with its facility and level.
    fn catch_up(&mut self) {
        let mut buffer = [0; 2 * PAGE];
        loop {
            let record = match self.device.read(&mut buffer) {
                Ok(length) => String::from_utf8_lossy(&buffer[..length]),
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return,
                Err(cause) => return self.errors.push(format!("reading the log: {cause}")),
            };
            let line = record.lines().next().unwrap();
            // The harness shows this only for a test that failed.
            println!("kernel: {line}");
            self.lines.push_back(line.into());
            // Linux reports a Keep Alive that its own removal of the controller has cancelled.
            let is_cancelled =
                line.split_once("failed nvme_keep_alive_end_io").is_some_and(|(head, _)| {
                    let removal = format!("{}Removing ctrl", head.rsplit(';').next().unwrap());
                    self.lines.iter().rev().take(4).any(|earlier| earlier.contains(&removal))
                });
            if line.split(',').next().unwrap().parse::<u32>().unwrap() % 8 <= KERN_ERR
                && !is_cancelled
            {
                self.errors.push(line.into());
            }
        }
    }

    /// Waits for a line with this part, after the one that the last call found. Returns those between.
    #[track_caller]
    pub(crate) fn await_line(&mut self, part: &str) -> String {
        let index = until(&format!("the kernel to log {part:?}"), || {
            self.catch_up();
            self.lines.iter().position(|line| line.contains(part))
        });
        self.lines.drain(..=index).take(index).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub(crate) fn assert_no_error(&mut self) {
        self.catch_up();
        assert!(self.errors.is_empty(), "the kernel logged {:#?}", self.errors);
    }
}

impl Drop for KernelLog {
    fn drop(&mut self) {
        self.catch_up();
    }
}
