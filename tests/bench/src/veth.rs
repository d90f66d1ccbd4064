//! What limiter, nftables and hashlimit each add to a real packet.

use anyhow::{Context, Result, ensure};
use aya::{
    Ebpf,
    programs::{Xdp, XdpMode},
};
use limiter_tests::{
    figures::{Summary, grouped, ratio},
    network::{DEVICE, Network},
    traffic::Wire,
};

use crate::{
    Options,
    flood::Frames,
    guards::{Guard, Guarded, Limits},
    paired::Turns,
    rivals,
    workloads::RANDOM,
};
use std::ffi::CString;

const SOURCES: [u32; 4] = [1, 1024, 65_536, RANDOM];
/// Enough spoofed packets for the rivals to have swept their tables, which then stop growing.
const SPOOFED_FIRST: u32 = 250_000;

/// One round's nanoseconds per packet.
struct Cost {
    /// Above the bare hook.
    added: f64,
    /// Of a second bare hook above the first, which would be nothing if the method were perfect.
    control: f64,
    /// With the sender and the veth.
    whole: f64,
}

pub fn report(options: &Options) -> Result<()> {
    println!("\nNanoseconds that each limiter adds to a packet across a veth, above a bare verdict at its own hook.");
    println!("The control is one bare drop above another. The whole send includes the sender and the veth.\n");
    println!("| Sources | Limiter | Added | Times limiter's | Control | Whole send |\n|---|---|--:|--:|--:|--:|");
    let bare = [Bare::new(options, false)?, Bare::new(options, true)?];
    for sources in SOURCES {
        let results: [_; 3] = options.alternate(|turn| measure(options, Guard::ALL[turn], sources, &bare))?;
        let name = if sources == RANDOM { "Spoofed".into() } else { grouped(sources.into()) };
        let ours = Summary::of(results[0].iter().map(|cost| cost.added));
        for (guard, rounds) in Guard::ALL.into_iter().zip(&results) {
            let of = |figure: fn(&Cost) -> f64| Summary::of(rounds.iter().map(figure));
            let (added, control, whole) = (of(|cost| cost.added), of(|cost| cost.control), of(|cost| cost.whole));
            let ratio = if guard == Guard::Limiter { String::new() } else { ratio(added, ours) };
            println!("| {name} | {} | {added} | {ratio} | {control} | {whole:.0} |", guard.name());
        }
    }
    Ok(())
}

/// Where a table or a network happens to lie in memory changes its speed. So each round makes its own, and the spread
/// shows that.
fn measure(options: &Options, guard: Guard, sources: u32, [drops, passes]: &[Bare; 2]) -> Result<Cost> {
    let guarded = Guarded::new(guard, Limits { sources, total: None })?;
    let (network, packets) = (&guarded.network, options.packets.div_ceil(40));
    guard.discard(&network.server, true)?;
    let (mut frames, wire) = (Frames::new(sources, false), Wire::out_of(&network.client, DEVICE)?);
    (0..sources.min(SPOOFED_FIRST)).try_for_each(|number| wire.send(frames.of(number), 1))?;

    // The subjects are the guard, a bare drop twice, and for limiter a bare pass. What XDP passes travels further than
    // what it drops, so limiter is held against both, in its own proportions.
    let (turns, passed) = match guarded.instance() {
        Some(instance) => {
            let homes = [network, &drops.network, &drops.network, &passes.network].map(|network| &network.server);
            let before = instance.status()?;
            let turns = Turns::of_programs(&homes, &mut frames, packets)?;
            let after = instance.status()?;
            let passed = after.passed.packets - before.passed.packets;
            let counted = passed + after.dropped.packets - before.dropped.packets;
            ensure!(counted >= packets.into(), "limiter counted {counted} of the {packets} packets that were sent");
            (turns, Some(passed as f64 / counted as f64))
        }
        None => {
            let bare = [Network::new()?, Network::new()?];
            bare.iter().try_for_each(|network| guard.discard(&network.server, true))?;
            (Turns::of_networks(&[network, &bare[0], &bare[1]], &mut frames, packets)?, None)
        }
    };
    guarded.verify()?;
    let above_drop = turns.excess(0, 1).midpoint(turns.excess(0, 2));
    Ok(Cost {
        added: passed.map_or(above_drop, |share| (1.0 - share) * above_drop + share * turns.excess(0, 3)),
        control: turns.excess(2, 1),
        whole: turns.whole(0),
    })
}

/// An XDP program that only gives a verdict, on a veth of its own.
struct Bare {
    _ebpf: Ebpf,
    network: Network,
}

impl Bare {
    fn new(options: &Options, passes: bool) -> Result<Self> {
        let (mut ebpf, name) = match passes {
            true => (Ebpf::load_file(rivals::object("xdp-dispatcher")?)?, "xdp_pass"),
            false => (Ebpf::load(&options.programs()?)?, "drop_everything"),
        };
        let program: &mut Xdp = ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?;
        program.load()?;
        let network = Network::new()?;
        network.server.enter(|| Ok(program.attach(&CString::new(DEVICE)?, XdpMode::Driver)?))?;
        Ok(Self { _ebpf: ebpf, network })
    }
}
