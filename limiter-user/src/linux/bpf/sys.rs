//! XDP and tcx links by system call. aya cannot detach a pinned link at once or tell its interface, and when a driver
//! refuses a link, aya attaches by other means that cannot be pinned.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    thread,
    time::Duration,
};

use aya::programs::TcAttachType;
use aya_obj::generated::{
    BPF_F_BEFORE, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type, bpf_cmd, bpf_link_info,
};
use rustix::thread::{MembarrierCommand, membarrier};

use crate::linux::host::Mode;

#[derive(Debug)]
pub struct BpfLink(OwnedFd);

/// Runs a command whose attributes start with `fields`. The kernel takes the rest to be zero.
///
/// # Safety
///
/// Any address in `fields` is valid for what the command does with it.
unsafe fn bpf<T>(command: bpf_cmd, mut fields: T) -> io::Result<i32> {
    // SAFETY: the pointer and size describe `fields`, and the caller vouches for what they hold.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command as u32, &raw mut fields, size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

impl BpfLink {
    pub fn create(program: BorrowedFd, interface: u32, mode: Mode) -> io::Result<Self> {
        let flags = if mode == Mode::Native { XDP_FLAGS_DRV_MODE } else { XDP_FLAGS_SKB_MODE };
        Self::attach(program, interface, bpf_attach_type::BPF_XDP, flags)
    }

    /// Puts a program before all others at a traffic-control hook. Linux has had these links since 6.6.
    pub fn create_tcx(program: BorrowedFd, interface: u32, side: TcAttachType) -> io::Result<Self> {
        Self::attach(program, interface, tcx(side), BPF_F_BEFORE)
    }

    fn attach(program: BorrowedFd, interface: u32, hook: bpf_attach_type, flags: u32) -> io::Result<Self> {
        let fields = [program.as_raw_fd() as u32, interface, hook as u32, flags];
        // SAFETY: there is no address, and the command returns a new descriptor.
        unsafe { bpf(bpf_cmd::BPF_LINK_CREATE, fields).map(|fd| Self(OwnedFd::from_raw_fd(fd))) }
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        open_pinned(path).map(Self)
    }

    pub fn pin(&self, path: &Path) -> io::Result<()> {
        at_path(bpf_cmd::BPF_OBJ_PIN, path, self.0.as_raw_fd()).map(drop)
    }

    /// Swaps the program. Every packet meets either the old one or the new.
    pub fn update(&self, program: BorrowedFd) -> io::Result<()> {
        // SAFETY: there is no address.
        unsafe { bpf(bpf_cmd::BPF_LINK_UPDATE, [self.0.as_raw_fd(), program.as_raw_fd()]) }.map(drop)
    }

    /// Takes the program off now. To remove the pin does that only some time later.
    pub fn detach(&self) -> io::Result<()> {
        // SAFETY: there is no address.
        unsafe { bpf(bpf_cmd::BPF_LINK_DETACH, [self.0.as_raw_fd()]) }.map(drop)
    }

    /// Gives the index of its interface and the id of its program, or `None` once the interface is gone.
    pub fn attachment(&self) -> io::Result<Option<(u32, u32)>> {
        #[repr(C)]
        struct Fields(i32, u32, u64);
        // SAFETY: the struct is integers, and the kernel writes no more of it than its size. Both kinds of link start
        // their own member with the interface.
        let (interface, program) = unsafe {
            let mut info: bpf_link_info = std::mem::zeroed();
            let fields = Fields(self.0.as_raw_fd(), size_of_val(&info) as u32, &raw mut info as u64);
            bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, fields)?;
            (info.__bindgen_anon_1.xdp.ifindex, info.prog_id)
        };
        Ok((interface != 0).then_some((interface, program)))
    }
}

/// Opens a pinned object. aya opens a program by its id, which takes `CAP_SYS_ADMIN`.
pub fn open_pinned(path: &Path) -> io::Result<OwnedFd> {
    // SAFETY: the command returns a new descriptor.
    at_path(bpf_cmd::BPF_OBJ_GET, path, 0).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn tcx(side: TcAttachType) -> bpf_attach_type {
    if side == TcAttachType::Ingress { bpf_attach_type::BPF_TCX_INGRESS } else { bpf_attach_type::BPF_TCX_EGRESS }
}

/// Gives the ids of the tcx programs at a hook, in the order in which they run. A kernel without tcx gives `EINVAL`.
pub fn tcx_programs(interface: u32, side: TcAttachType) -> io::Result<Vec<u32>> {
    /// The kernel's `BPF_MPROG_MAX`.
    const MOST: usize = 64;
    /// The kernel writes to the count and, in `rest`, to the revision.
    #[repr(C)]
    struct Fields {
        target: [u32; 4],
        ids: u64,
        count: u32,
        rest: [u32; 9],
    }
    let mut ids = vec![0u32; MOST];
    let target = [interface, tcx(side) as u32, 0, 0];
    let fields = Fields { target, ids: ids.as_mut_ptr() as u64, count: MOST as u32, rest: [0; 9] };
    // SAFETY: the kernel writes no more ids than there is room for.
    unsafe { bpf(bpf_cmd::BPF_PROG_QUERY, fields) }?;
    ids.retain(|&id| id != 0);
    Ok(ids)
}

/// Gives the id of the program in the first slot of a program array.
pub fn program_in(array: BorrowedFd) -> io::Result<u32> {
    #[repr(C)]
    struct Fields(i32, u32, u64, u64);
    let (index, mut id) = (0u32, 0u32);
    let fields = Fields(array.as_raw_fd(), 0, &raw const index as u64, &raw mut id as u64);
    // SAFETY: the kernel reads the index and writes the id, which both outlive the call.
    unsafe { bpf(bpf_cmd::BPF_MAP_LOOKUP_ELEM, fields) }.map(|_| id)
}

/// Waits until every packet that is being judged has been.
pub fn await_packets() {
    // XDP runs under RCU, and this waits for a grace period. A kernel with tickless CPUs refuses it.
    membarrier(MembarrierCommand::Global).unwrap_or_else(|_| thread::sleep(Duration::from_millis(20)));
}

fn at_path(command: bpf_cmd, path: &Path, object: i32) -> io::Result<i32> {
    #[repr(C)]
    struct Fields(u64, i32, u32);
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the kernel only reads the path, which outlives the call.
    unsafe { bpf(command, Fields(path.as_ptr() as u64, object, 0)) }
}
