//! A device that already has someone else's XDP program.

use anyhow::Result;
use aya_obj::generated::{XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE, bpf_attach_type::BPF_XDP};
use limiter_tests::{
    bpf::{BYSTANDER, attach_constant},
    network::DEVICE,
};

use crate::lab::{Lab, TEN_A_DAY};

const XDP_PASS: u8 = 2;

#[test]
fn another_xdp_program_is_named_and_left_alone() -> Result<()> {
    for mode in [XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE] {
        let lab = Lab::new()?;
        let server = &lab.network.server;
        lab.network.add_veth("veth1")?;
        let _link = attach_constant(server, DEVICE, BPF_XDP, mode, XDP_PASS)?;
        let bystander = server.xdp_program(DEVICE)?;
        assert!(bystander.is_some());

        let outcome = lab.limiter.attempt(&format!("run veth1 {DEVICE} {TEN_A_DAY}"))?;
        outcome.assert_fails(1, &[DEVICE, BYSTANDER, "fix"]);
        assert_eq!(server.xdp_program("veth1")?, None);
        lab.limiter.cli("detach")?;
        assert_eq!(server.xdp_program(DEVICE)?, bystander);
    }
    Ok(())
}
