//! Network namespaces with no name, so that the kernel removes each with its last user.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr, UdpSocket},
    os::{
        fd::{AsFd, AsRawFd},
        unix::process::CommandExt,
    },
    panic,
    process::{self, Command},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use rustix::{
    net::netdevice::name_to_index,
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use crate::process::run;

#[derive(Clone)]
pub struct Namespace(Arc<File>);

impl Namespace {
    /// A namespace with only a loopback device, which is up.
    pub fn new() -> Result<Self> {
        let file = on_a_thread(|| {
            // SAFETY: only unsharing the descriptor table is unsafe, and that stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }
                .context("cannot make a network namespace; this needs root, as `cargo xtask` arranges")?;
            // These are inherited from the host, and tests send from addresses that have no route.
            for device in ["all", "default"] {
                fs::write(format!("/proc/sys/net/ipv4/conf/{device}/rp_filter"), "0")?;
            }
            anyhow::Ok(File::open("/proc/thread-self/ns/net")?)
        })?;
        let namespace = Self(Arc::new(file));
        namespace.ip("link set lo up")?;
        Ok(namespace)
    }

    /// Runs `work` inside. A socket that it makes stays in the namespace, wherever it is used.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_a_thread(|| {
            self.join()?;
            work()
        })
    }

    /// A command that runs inside. It keeps the host's mounts, and so sees the BPF file system.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let namespace = self.clone();
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || namespace.join()) };
        let path = env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
        command
    }

    /// Runs `ip` with these words, and returns what it prints.
    pub fn ip(&self, words: &str) -> Result<String> {
        run(self.command("ip").args(words.split_whitespace()))?.success()
    }

    /// Changes one of the namespace's own settings, named by its path under `/proc/sys/net`.
    pub fn set(&self, setting: &str, value: &str) -> Result<()> {
        self.enter(|| Ok(fs::write(format!("/proc/sys/net/{setting}"), value)?))
    }

    /// What `ip` takes after `netns`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }

    pub fn udp(&self, address: impl Into<IpAddr>, port: u16) -> Result<UdpSocket> {
        let address = (address.into(), port);
        self.enter(|| UdpSocket::bind(address).with_context(|| format!("cannot bind {address:?}")))
    }

    pub fn index_of(&self, device: &str) -> Result<u32> {
        Ok(name_to_index(self.udp(Ipv4Addr::LOCALHOST, 0)?, device)?)
    }

    /// The id of the XDP program on a device, if it has one.
    pub fn xdp_program(&self, device: &str) -> Result<Option<u32>> {
        let links: serde_json::Value = serde_json::from_str(&self.ip(&format!("-json link show {device}"))?)?;
        Ok(serde_json::from_value(links[0]["xdp"]["prog"]["id"].clone())?)
    }

    fn join(&self) -> io::Result<()> {
        Ok(move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network))?)
    }
}

fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|why| panic::resume_unwind(why))
}
