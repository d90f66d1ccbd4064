//! Programs of other people, and the programs at an interface's traffic-control hooks.

use std::{
    io, mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use anyhow::Result;
use aya::{
    programs::{ProgramInfo, SchedClassifier, TcAttachType, loaded_programs},
    util::KernelVersion,
};
use aya_obj::generated::{bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use serde_json::Value;

use crate::{namespace::Namespace, process::run};

/// What [`attach_constant`] calls its program.
pub const BYSTANDER: &str = "bystander";

pub fn has_tcx() -> bool {
    KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 6, 0))
}

/// The programs at one side of a device, in the order in which they run.
pub fn tc_programs(namespace: &Namespace, device: &str, side: TcAttachType) -> Result<Vec<ProgramInfo>> {
    let mut programs = Vec::new();
    if has_tcx() {
        (_, programs) = namespace.enter(|| Ok(SchedClassifier::query_tcx(&std::ffi::CString::new(device)?, side)?))?;
    }
    let side = format!("{side:?}").to_lowercase();
    let filters = run(namespace.command("tc").args(["-json", "filter", "show", "dev", device, &side]))?.success()?;
    for filter in serde_json::from_str::<Vec<Value>>(&filters)? {
        programs.extend(loaded_programs().flatten().find(|program| filter["options"]["prog"]["id"] == program.id()));
    }
    Ok(programs)
}

/// Attaches a program that returns `verdict` for every packet, for as long as the returned link is held.
pub fn attach_constant(
    namespace: &Namespace,
    device: &str,
    hook: bpf_attach_type,
    flags: u32,
    verdict: u8,
) -> Result<OwnedFd> {
    // r0 = verdict; exit
    let instructions: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, verdict, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    let kind = match hook {
        bpf_attach_type::BPF_XDP => bpf_prog_type::BPF_PROG_TYPE_XDP,
        _ => bpf_prog_type::BPF_PROG_TYPE_SCHED_CLS,
    };
    let program = bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
        // SAFETY: every member of the union is plain integers.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        load.prog_type = kind as u32;
        (load.insns, load.insn_cnt) = (instructions.as_ptr() as u64, 2);
        load.license = c"Dual MIT/GPL".as_ptr() as u64;
        load.prog_name.iter_mut().zip(BYSTANDER.bytes()).for_each(|(to, from)| *to = from as _);
    })?;
    let index = namespace.index_of(device)?;
    namespace.enter(|| {
        Ok(bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd().cast_unsigned();
            attributes.link_create.__bindgen_anon_2.target_ifindex = index;
            attributes.link_create.attach_type = hook as u32;
            attributes.link_create.flags = flags;
        })?)
    })
}

/// Gives the ids of all maps without opening any. To open and close a program array while it is being freed makes the
/// kernel keep it for ever.
pub fn map_ids() -> impl Iterator<Item = u32> {
    let next = |&id: &u32| {
        let mut fields = [id, 0];
        // SAFETY: the pointer and the size describe `fields`, which are the id to start after and the next one.
        let result = unsafe { libc::syscall(libc::SYS_bpf, bpf_cmd::BPF_MAP_GET_NEXT_ID, &raw mut fields, 8) };
        (result == 0).then_some(fields[1])
    };
    std::iter::successors(next(&0), next)
}

/// A command of bpf(2) that returns a descriptor.
fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> io::Result<OwnedFd> {
    // SAFETY: every member of the union is plain integers.
    let mut attributes: bpf_attr = unsafe { mem::zeroed() };
    fill(&mut attributes);
    // SAFETY: the pointer and the size describe `attributes`, and these commands only read.
    let fd = unsafe { libc::syscall(libc::SYS_bpf, command, &raw const attributes, size_of::<bpf_attr>()) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
