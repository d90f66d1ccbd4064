//! What aya does not offer, by system call. It cannot detach a pinned link at once or tell its interface. When a driver
//! refuses a link, it attaches by other means that cannot be pinned. And it loads only programs that are in an object.

use std::{
    ffi::{CStr, CString},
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
    BPF_F_BEFORE, BPF_F_XDP_HAS_FRAGS, XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type, bpf_attr, bpf_cmd,
    bpf_insn, bpf_link_info, bpf_prog_type,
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

/// Fills that slot, or empties it.
pub fn put_program(array: BorrowedFd, program: Option<BorrowedFd>) -> io::Result<()> {
    #[repr(C)]
    struct Fields(i32, u32, u64, u64);
    let (index, program) = (0u32, program.map(|program| program.as_raw_fd()));
    let (command, value) = match &program {
        Some(program) => (bpf_cmd::BPF_MAP_UPDATE_ELEM, &raw const *program as u64),
        None => (bpf_cmd::BPF_MAP_DELETE_ELEM, 0),
    };
    // SAFETY: the kernel only reads the index and the descriptor, which both outlive the call.
    unsafe { bpf(command, Fields(array.as_raw_fd(), 0, &raw const index as u64, value)) }.map(drop)
}

pub fn instruction_word(instruction: &bpf_insn) -> u64 {
    // SAFETY: an instruction is eight bytes with no padding.
    unsafe { std::mem::transmute_copy(instruction) }
}

pub fn load_types(btf: &[u8]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel only reads that many bytes, and returns a new descriptor.
    unsafe { bpf(bpf_cmd::BPF_BTF_LOAD, [btf.as_ptr() as u64, 0, btf.len() as u64]).map(|fd| OwnedFd::from_raw_fd(fd)) }
}

/// Loads an XDP program, with the start and the type of each of its functions. An error comes with the verifier's log.
pub fn load_xdp(
    name: &CStr,
    code: &[u64],
    types: BorrowedFd,
    functions: &[[u32; 2]],
) -> Result<OwnedFd, (io::Error, String)> {
    let load = |log: &mut [u8]| {
        // SAFETY: the struct is integers.
        let mut fields = unsafe { std::mem::zeroed::<bpf_attr>().__bindgen_anon_3 };
        (fields.prog_type, fields.prog_flags) = (bpf_prog_type::BPF_PROG_TYPE_XDP as u32, BPF_F_XDP_HAS_FRAGS);
        (fields.expected_attach_type, fields.license) = (bpf_attach_type::BPF_XDP as u32, c"GPL".as_ptr() as u64);
        fields.prog_name.iter_mut().zip(name.to_bytes()).for_each(|(to, &byte)| *to = byte as _);
        (fields.insns, fields.insn_cnt) = (code.as_ptr() as u64, code.len() as u32);
        (fields.prog_btf_fd, fields.func_info_rec_size) = (types.as_raw_fd() as u32, size_of::<[u32; 2]>() as u32);
        (fields.func_info, fields.func_info_cnt) = (functions.as_ptr() as u64, functions.len() as u32);
        if !log.is_empty() {
            (fields.log_level, fields.log_buf, fields.log_size) = (1, log.as_mut_ptr() as u64, log.len() as u32);
        }
        // SAFETY: each address has that many elements, which outlive the call. It returns a new descriptor.
        unsafe { bpf(bpf_cmd::BPF_PROG_LOAD, fields).map(|fd| OwnedFd::from_raw_fd(fd)) }
    };
    // A log slows the verifier down, so only a second try has one. That also follows a signal.
    let mut log = Vec::new();
    let loaded = load(&mut log).or_else(|error| {
        if error.raw_os_error() == Some(libc::E2BIG) {
            return Err(error);
        }
        // Linux 6.1 keeps only the start of a log that is too long.
        log = vec![0; 1 << 27];
        load(&mut log)
    });
    loaded.map_err(|error| (error, CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy().into()))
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
