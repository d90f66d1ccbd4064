//! A device that already has someone else's XDP program.

use std::{
    io, mem,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use anyhow::Result;
use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type, bpf_attr, bpf_cmd, bpf_prog_type};
use limiter_tests::{namespace::Namespace, network::DEVICE};

use crate::lab::{Lab, TEN_A_DAY};

const NAME: &str = "bystander";

#[test]
fn another_xdp_program_is_named_and_left_alone() -> Result<()> {
    for mode in [XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE] {
        let lab = Lab::new()?;
        let server = &lab.network.server;
        lab.network.add_veth("veth1")?;
        let _link = attach_bystander(server, mode)?;
        let bystander = server.xdp_program(DEVICE)?;
        assert!(bystander.is_some());

        let outcome = lab.limiter.attempt(&format!("run veth1 {DEVICE} {TEN_A_DAY}"))?;
        outcome.assert_fails(1, &[DEVICE, NAME, "fix"]);
        assert_eq!(server.xdp_program("veth1")?, None);
        lab.limiter.cli("detach")?;
        assert_eq!(server.xdp_program(DEVICE)?, bystander);
    }
    Ok(())
}

/// Attaches a program that passes everything, for as long as the returned link is held.
fn attach_bystander(server: &Namespace, mode: u32) -> Result<OwnedFd> {
    // r0 = XDP_PASS; exit
    let instructions: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 2, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    let program = bpf(bpf_cmd::BPF_PROG_LOAD, |attributes| {
        // SAFETY: every member of the union is plain integers.
        let load = unsafe { &mut attributes.__bindgen_anon_3 };
        load.prog_type = bpf_prog_type::BPF_PROG_TYPE_XDP as u32;
        (load.insns, load.insn_cnt) = (instructions.as_ptr() as u64, 2);
        load.license = c"Dual MIT/GPL".as_ptr() as u64;
        load.prog_name.iter_mut().zip(NAME.bytes()).for_each(|(to, from)| *to = from as _);
    })?;
    let index = server.index_of(DEVICE)?;
    server.enter(|| {
        Ok(bpf(bpf_cmd::BPF_LINK_CREATE, |attributes| {
            attributes.link_create.__bindgen_anon_1.prog_fd = program.as_raw_fd().cast_unsigned();
            attributes.link_create.__bindgen_anon_2.target_ifindex = index;
            attributes.link_create.attach_type = bpf_attach_type::BPF_XDP as u32;
            attributes.link_create.flags = mode;
        })?)
    })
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
