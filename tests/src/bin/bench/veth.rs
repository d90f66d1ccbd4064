//! What limiter, nftables and hashlimit each add to a real packet.

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    programs::{Xdp, XdpMode},
};
use limiter_tests::{
    figures::{Summary, grouped, ratio},
    instance::Instance,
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

const SOURCES: [u32; 4] = [1, 1024, 65_536, RANDOM];
/// Enough forged packets for the rivals to have swept their tables, which then stop growing.
const FORGED_FIRST: u32 = 250_000;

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
    println!("The control is one bare hook above another. The whole send includes the sender and the veth.\n");
    println!(
        "| Sources | limiter | nftables | hashlimit | Ratio to nftables | Ratio to hashlimit | Control \
         | Whole send: limiter, nftables, hashlimit |\n|---|--:|--:|--:|--:|--:|--:|--:|"
    );
    for sources in SOURCES {
        let rounds = options.alternate(|turn| measure(options, Guard::ALL[turn], sources))?;
        let of = |figure: fn(&Cost) -> f64| rounds.each_ref().map(|costs| Summary::of(costs.iter().map(figure)));
        let [limiter, nftables, hashlimit] = of(|cost| cost.added);
        println!(
            "| {} | {limiter} | {nftables} | {hashlimit} | {} | {} | {} | {} |",
            if sources == RANDOM { "Forged".into() } else { grouped(sources.into()) },
            ratio(nftables, limiter),
            ratio(hashlimit, limiter),
            Summary::of(rounds.iter().flatten().map(|cost| cost.control)),
            of(|cost| cost.whole).map(|whole| format!("{whole:.0}")).join(", "),
        );
    }
    Ok(())
}

/// Where a network's memory happens to lie changes its speed. So each round makes its own, and the spread shows that.
fn measure(options: &Options, guard: Guard, sources: u32) -> Result<Cost> {
    let guarded = Guarded::new(guard, Limits { sources, total: None })?;
    // What XDP passes travels further than what it drops, so limiter is held against both, in its own proportions.
    // The first two bare hooks give its usual verdict, and a third the other.
    let usually_passes = sources > 1;
    let count = if guard == Guard::Limiter { 3 } else { 2 };
    let bare = (0..count).map(|_| Network::new()).collect::<Result<Vec<_>>>()?;
    let attach = |(network, passes)| attach_bare(options, network, passes);
    let verdicts = [usually_passes, usually_passes, !usually_passes].into_iter().filter(|_| guard == Guard::Limiter);
    let _programs = bare.iter().zip(verdicts).map(attach).collect::<Result<Vec<_>>>()?;
    let networks: Vec<_> = [&guarded.network].into_iter().chain(&bare).collect();
    networks.iter().try_for_each(|network| guard.discard(&network.server, true))?;

    let (mut frames, wire) = (Frames::new(sources, false), Wire::out_of(&guarded.network.client, DEVICE)?);
    (0..sources.min(FORGED_FIRST)).try_for_each(|number| wire.send(frames.of(number), 1))?;
    let turns = Turns::take(&networks, &mut frames, options.packets.div_ceil(40))?;
    let unusual = guarded.instance().map(Instance::status).transpose()?.map_or(0.0, |status| {
        let unusual = if usually_passes { status.dropped } else { status.passed };
        unusual.packets as f64 / (status.passed.packets + status.dropped.packets) as f64
    });
    guarded.verify()?;
    let baseline = |times: &[f64]| (1.0 - unusual) * times[1].midpoint(times[2]) + unusual * times[count];
    Ok(Cost {
        added: turns.median(|times| times[0] - baseline(times)),
        control: turns.median(|times| times[2] - times[1]),
        whole: turns.median(|times| times[0]),
    })
}

/// Attaches a program that only gives a verdict, until the result is dropped.
fn attach_bare(options: &Options, network: &Network, passes: bool) -> Result<Ebpf> {
    let (mut ebpf, name) = match passes {
        true => (Ebpf::load_file(rivals::object("xdp-dispatcher")?)?, "xdp_pass"),
        false => (Ebpf::load(&options.programs()?)?, "drop_everything"),
    };
    let program: &mut Xdp = ebpf.program_mut(name).with_context(|| format!("no program {name}"))?.try_into()?;
    program.load()?;
    network.server.enter(|| Ok(program.attach(DEVICE, XdpMode::Driver)?))?;
    Ok(ebpf)
}
