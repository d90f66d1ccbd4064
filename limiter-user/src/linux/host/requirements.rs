//! What the host must have before anything is loaded. Each error names its fix.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use rustix::{
    mount::{MountFlags, mount},
    thread::{CapabilitySet, capabilities},
};

use super::advice::Finding;
use crate::{
    files::private_folder,
    linux::instance::{BPF_FILE_SYSTEM, RUNTIME},
    types::error::Hinted,
};

const OLDEST_KERNEL: [u32; 2] = [6, 1];

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn kernel_version() -> [u32; 2] {
    let release = kernel_release();
    let mut parts = release.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
    std::array::from_fn(|_| parts.next().unwrap_or(0))
}

pub fn kernel() -> Result<()> {
    let (release, [major, minor]) = (kernel_release(), OLDEST_KERNEL);
    ensure!(
        kernel_version() >= OLDEST_KERNEL,
        Hinted::new(format!("this kernel is Linux {release}, and limiter needs {major}.{minor} or later"))
            .fix("upgrade the kernel (Debian 12 and Ubuntu 24.04 have one that is new enough)")
    );
    Ok(())
}

/// The verifier needs the kernel's own type information to check a function that takes a packet's context.
pub fn btf() -> Finding {
    if Path::new("/sys/kernel/btf/vmlinux").exists() {
        return Finding::ok("btf", "the kernel describes its own types");
    }
    let fix =
        "install a kernel built with CONFIG_DEBUG_INFO_BTF=y; Debian's and Ubuntu's are, Raspberry Pi OS's is not";
    Finding::failure("btf", "this kernel has no BTF (/sys/kernel/btf/vmlinux), which limiter needs", fix.to_owned())
}

/// The interpreter cannot run the callbacks of `bpf_loop`.
pub fn jit() -> Finding {
    // Only the first network namespace has this file.
    match fs::read_to_string("/proc/sys/net/core/bpf_jit_enable").as_deref().map(str::trim) {
        Ok("0") => Finding::warning(
            "jit",
            "the BPF JIT is off, so limits are several times slower and caps on connections cannot be loaded",
            "sudo sysctl net.core.bpf_jit_enable=1".to_owned(),
        ),
        Ok(_) => Finding::ok("jit", "BPF is compiled to machine code"),
        Err(_) => Finding::ok("jit", "the setting cannot be seen from here"),
    }
}

pub fn privileges() -> Result<()> {
    let held = capabilities(None).context("cannot read this process's capabilities")?.effective;
    let loads = held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON) || held.contains(CapabilitySet::SYS_ADMIN);
    ensure!(
        loads && held.contains(CapabilitySet::NET_ADMIN),
        Hinted::new("permission denied: loading an XDP program needs root, or CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN")
            .fix("run it with sudo")
    );
    Ok(())
}

pub fn has_bpf_file_system() -> bool {
    rustix::fs::statfs(BPF_FILE_SYSTEM).is_ok_and(|stats| stats.f_type as u32 == libc::BPF_FS_MAGIC as u32)
}

/// Mounts the BPF file system, if nothing has.
pub fn bpf_file_system() -> Result<()> {
    // A second mount would hide the first one's pins, so instances that start together take turns. The lock is on a
    // folder that no other user can open, and so hold up a start.
    private_folder(RUNTIME.as_ref())?;
    let turn = fs::File::open(RUNTIME).and_then(|folder| folder.lock().map(|()| folder));
    let _turn = turn.with_context(|| format!("cannot lock {RUNTIME}"))?;
    if has_bpf_file_system() {
        return Ok(());
    }
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("bpf", BPF_FILE_SYSTEM, "bpf", flags, c"mode=0700").map_err(|error| {
        anyhow::anyhow!(
            Hinted::new(format!("cannot mount the BPF file system: {error}"))
                .fix(format!("sudo mount -t bpf bpf {BPF_FILE_SYSTEM}"))
        )
    })?;
    let mounts = |process: &str| fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    let parent = rustix::process::getppid().and_then(|parent| mounts(&parent.as_raw_nonzero().to_string()));
    if parent.is_some() && parent != mounts("self") {
        log::warn!(
            "the BPF file system is private to this process, so the limits would not outlive a crash; \
             in place of `ip netns exec NAME`, use `nsenter --net=/run/netns/NAME`"
        );
    }
    Ok(())
}

/// Gives the bytes of memory that this machine has, or this container if it has less.
pub fn memory() -> u64 {
    let info = rustix::system::sysinfo();
    let limit = fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    limit.unwrap_or(u64::MAX).min(info.totalram * u64::from(info.mem_unit))
}
