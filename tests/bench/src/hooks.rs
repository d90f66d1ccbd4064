//! What services and the hooks on this host's calls cost per packet.

use anyhow::{Context, Result, ensure};
use aya::programs::{SchedClassifier, TcAttachType, TestRun, TestRunOptions, TestRunResult};
use limiter_tests::{
    bpf,
    figures::Summary,
    instance::Instance,
    interrupt,
    namespace::Namespace,
    network::{CLIENT_V4, DEVICE, Network},
    packet::{ACK, Packet, SERVER_V4, SYN},
    tcp,
};

use crate::{
    Options,
    programs::{Judge, cpu_time_of},
    workloads::{PORT, config},
};

const CAPS: &str = "max_connections = 100\nmax_connections_per_source = 20";

pub fn report(options: &Options) -> Result<()> {
    println!("\nNanoseconds per packet, the test run's own included. Each row repeats one packet, which passes.\n");
    println!("| Program | Packet | Cost |\n|---|---|--:|");
    service(options, "a service", "")?;
    service(options, "a service with caps", CAPS)?;
    dependency(options)
}

fn service(options: &Options, name: &str, keys: &str) -> Result<()> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let table = format!("[[service]]\nname = 'api'\nmatch = ['tcp/{PORT}', 'udp/{PORT}']\n{keys}");
    let _daemon = instance.start_specialised(&config(&table))?;
    let _listener = tcp::listen(&network.server, PORT, 8)?;
    let stream = tcp::connect(&network.client, (SERVER_V4, PORT))?.context("the connection was refused")?;
    let (judge, device) = (Judge::new(&network.server)?, network.server.index_of(DEVICE)?);
    for (kind, packet) in [
        ("to another port", Packet::udp(CLIENT_V4, PORT + 1)),
        ("UDP", Packet::udp(CLIENT_V4, PORT)),
        ("SYN", Packet::syn(CLIENT_V4, PORT).source_port(2000)),
        ("established segment", Packet::tcp(CLIENT_V4, PORT).source_port(stream.local_addr()?.port())),
    ] {
        // An `xdp_md` that has the frame arrive on the veth, so that its sockets are the ones looked up.
        let context = [0, packet.bytes().len() as u32, 0, device, 0, 0];
        let cost = time(options, &network.server, &judge.0, &packet, Some(bytemuck::cast_slice(&context)))?;
        println!("| XDP, {name} | {kind} | {cost} |");
    }
    ensure!(instance.status()?.dropped.packets == 0, "the service refused some packets");
    Ok(())
}

fn dependency(options: &Options) -> Result<()> {
    let network = Network::new()?;
    let instance = Instance::new(&network.server)?;
    let _daemon = instance
        .start_specialised(&config(&format!("[[dependency]]\nname = 'db'\naddresses = '{CLIENT_V4}:{PORT}'")))?;
    // Nothing answers these SYNs.
    instance.cli("breaker db close")?;
    let call = |port| Packet::syn(SERVER_V4, port).to(CLIENT_V4);
    let answer = Packet::tcp(CLIENT_V4, 2000).source_port(PORT);
    for (side, kind, packet) in [
        ("egress", "established segment", call(PORT).flags(ACK)),
        ("egress", "SYN to another port", call(PORT + 1)),
        ("egress", "SYN to a dependency, already noted", call(PORT)),
        ("ingress", "established segment", answer.clone()),
        ("ingress", "SYN-ACK from a dependency, already counted", answer.flags(SYN | ACK)),
    ] {
        let cost = time(options, &network.server, &hook(&network.server, side)?, &packet, None)?;
        println!("| {side} hook | {kind} | {cost} |");
    }
    ensure!(instance.status()?.breaker("db").refused == 0, "the hook refused some calls");
    Ok(())
}

/// The program that the daemon attached to one side of the veth.
fn hook(server: &Namespace, side: &str) -> Result<SchedClassifier> {
    let side = if side == "egress" { TcAttachType::Egress } else { TcAttachType::Ingress };
    let program = bpf::tc_programs(server, DEVICE, side)?.pop();
    Ok(SchedClassifier::from_program_info(program.context("the daemon attached no hook")?, "limiter".into())?)
}

fn time(
    options: &Options,
    server: &Namespace,
    program: &(impl for<'a> TestRun<Opts<'a> = TestRunOptions<'a>, Result = TestRunResult> + Sync),
    packet: &Packet,
    ctx_in: Option<&[u8]>,
) -> Result<Summary> {
    // The dearest of these packets take microseconds.
    let (frame, repeat) = (packet.bytes(), options.packets.div_ceil(5));
    let round = |_| {
        interrupt::check()?;
        let run = TestRunOptions { data_in: Some(&frame), ctx_in, repeat, ..TestRunOptions::new() };
        let (_, spent) = cpu_time_of(|| Ok(program.test_run(run)?))?;
        Ok(spent.as_nanos() as f64 / f64::from(repeat))
    };
    server.enter(|| Ok(Summary::of((0..options.rounds.get()).map(round).collect::<Result<Vec<_>>>()?)))
}
