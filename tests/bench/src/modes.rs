//! What a dropped packet costs at each hook.

use anyhow::Result;
use aya_obj::generated::{
    XDP_FLAGS_DRV_MODE, XDP_FLAGS_SKB_MODE,
    bpf_attach_type::{self, BPF_TCX_INGRESS, BPF_XDP},
};
use limiter_tests::{
    bpf::attach_constant,
    figures::Summary,
    instance::Instance,
    network::{DEVICE, Network},
};

use crate::{Options, flood::Frames, paired::Turns, workloads::PORT};

/// Each mode with its hook, the flags for that, and the verdict that drops there.
const MODES: [(&str, bpf_attach_type, u32, u8); 3] = [
    ("native", BPF_XDP, XDP_FLAGS_DRV_MODE, 1),
    ("generic", BPF_XDP, XDP_FLAGS_SKB_MODE, 1),
    ("tc", BPF_TCX_INGRESS, 0, 2),
];

pub fn report(options: &Options) -> Result<()> {
    println!(
        "\nNanoseconds that one token bucket adds to a dropped packet across a veth, above a bare drop at its hook.\n"
    );
    println!("| Mode | Added | Whole send |\n|---|--:|--:|");
    let results: [_; MODES.len()] = options.alternate(|turn| {
        let ((mode, hook, flags, verdict), [limited, bare]) = (MODES[turn], [Network::new()?, Network::new()?]);
        let instance = Instance::new(&limited.server)?;
        let _daemon =
            instance.start(&format!("{DEVICE} --match udp/{PORT} --rate 1000/s --burst 100 --mode {mode}"))?;
        let _link = attach_constant(&bare.server, DEVICE, hook, flags, verdict)?;
        let turns = Turns::of_networks(&[&limited, &bare], &mut Frames::new(1, false), options.packets.div_ceil(40))?;
        Ok([turns.excess(0, 1), turns.whole(0)])
    })?;
    for ((mode, ..), rounds) in MODES.iter().zip(results) {
        let [added, whole] = [0, 1].map(|column| Summary::of(rounds.iter().map(|round| round[column])));
        println!("| {mode} | {added:.0} | {whole:.0} |");
    }
    Ok(())
}
