//! Sockets, for the fabric and for the front ends.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixSocket, UnixStream};

use crate::error::During;
use crate::{EndpointContext, Error};

const BACKLOG: u32 = 1024;

pub fn bind_tcp(address: SocketAddr) -> Result<TcpListener, Error> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // A restart must not wait for the old connections to time out.
        socket.set_reuseaddr(true)?;
        // `[::]` stands for both families, whatever net.ipv6.bindv6only says.
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    bind().during("listening")
}

/// A Unix socket of mode 0600, removed on drop.
#[derive(Debug)]
pub struct PrivateUnixListener {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl PrivateUnixListener {
    /// Replaces a socket that a dead process left, and nothing else.
    pub fn bind(path: &Path) -> Result<Self, Error> {
        Self::bind_for(path, None)
    }

    /// As [`bind`](Self::bind), for the user with this id. A client that waits for the socket never
    /// finds it open to another.
    pub fn bind_for(path: &Path, owner: Option<u32>) -> Result<Self, Error> {
        let length = path.as_os_str().len();
        if length > 107 {
            let reason = format!("a socket's path can have 107 bytes, and this one has {length}");
            return Err(Error::Refused(reason));
        }
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(Error::Refused("the path exists, and is not a socket".into()));
            }
            if !is_abandoned(path) {
                return Err(Error::Refused("another process is listening there".into()));
            }
            fs::remove_file(path).during("removing a dead process's socket")?;
        }
        let bind = || {
            let socket = UnixSocket::new_stream()?;
            socket.bind(path)?;
            // Nobody can connect before `listen`, so the wider mode is never of use.
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            if owner.is_some() {
                lchown(path, owner, None)?;
            }
            let inode = fs::symlink_metadata(path)?.ino();
            io::Result::Ok(Self { listener: socket.listen(BACKLOG)?, path: path.into(), inode })
        };
        bind().during("listening")
    }

    pub async fn accept(&self) -> io::Result<UnixStream> {
        Ok(self.listener.accept().await?.0)
    }
}

fn is_abandoned(path: &Path) -> bool {
    let connect = || {
        // Nonblocking, because a frozen listener's backlog may be full.
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let probe = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        rustix::net::connect(probe, &SocketAddrUnix::new(path)?)
    };
    connect().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

impl Drop for PrivateUnixListener {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Readies a TCP stream for a core. It fails once what was sent has waited for `timeout`.
pub fn into_data_socket(
    stream: TcpStream,
    endpoint_context: &EndpointContext,
    timeout: Option<Duration>,
) -> Result<OwnedFd, Error> {
    let tune = || {
        stream.set_nodelay(true)?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(5))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(1))?;
        sockopt::set_tcp_keepcnt(&stream, 5)?;
        sockopt::set_tcp_user_timeout(&stream, timeout.unwrap_or_default().as_millis() as u32)?;
        if let Some(class) = endpoint_context.settings.traffic_class {
            // An IPv6 socket may carry IPv4 too, and then uses the older option.
            sockopt::set_ip_tos(&stream, class)?;
            if stream.local_addr()?.is_ipv6() {
                sockopt::set_ipv6_tclass(&stream, class.into())?;
            }
        }
        stream.into_std()
    };
    Ok(tune().during("tuning a socket")?.into())
}
