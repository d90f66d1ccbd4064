//! Whether anything grows faster than its input: each command at a usual size, and at ten times it.

use std::net::Ipv4Addr;

use anyhow::{Result, ensure};
use limiter_tests::{
    figures::{Summary, grouped, ratio},
    instance::CONFIG,
    interrupt,
    network::DEVICE,
    packet::SERVER_V4,
    process::wait_for,
    traffic::Wire,
};

use crate::{
    Options,
    flood::{self, Frames},
    prefixes,
    programs::Judge,
    usage::{Session, Usage},
    view::{CAPTURE, write_capture},
    workloads::{PORT, config, rule, rules},
};

/// What grows, its usual size, and what is done with it.
type Input = (&'static str, u32, fn(&mut Session, u32) -> Result<()>);
const INPUTS: [Input; 9] = [
    ("rules, each with its port", 400, |session, count| with_rules(session, &rules(count as u16))),
    ("rules, each with its port, source and destination", 150, distinct_rules),
    ("prefixes in a file", 100_000, listed),
    ("blocks by command", 10_000, blocked),
    ("bans", 10_000, banned),
    ("sources among a million packets", 50_000, |session, count| replayed(session, 1_000_000, count)),
    ("packets in a file", 400_000, |session, count| replayed(session, count, 1024)),
    ("listening ports", 100, listening),
    ("packets to capture", 5000, captured),
];

pub fn report(options: &Options) -> Result<()> {
    let rounds = options.few_rounds();
    println!(
        "\nAt a usual size and at ten times it, in {rounds} rounds. The peak is the command's plus the daemon's.\n"
    );
    println!("| Input | Command | Time (ms) | At 10 times | Ratio | Peak (MB) | At 10 times | Ratio |");
    println!("|---|---|--:|--:|--:|--:|--:|--:|");
    for (input, usual, work) in INPUTS {
        let measure = |size| {
            interrupt::check()?;
            let mut session = Session::new()?;
            work(&mut session, size).map(|()| session.measured)
        };
        let rounds = (0..rounds).map(|_| Ok([measure(usual)?, measure(usual * 10)?])).collect::<Result<Vec<_>>>()?;
        for (row, (command, _)) in rounds[0][0].iter().enumerate() {
            let cells = |figure: fn(Usage) -> f64| {
                let [small, large] =
                    [0, 1].map(|size| Summary::of(rounds.iter().map(|round| figure(round[size][row].1))));
                format!("{small} | {large} | {}", ratio(large, small))
            };
            let input = if row == 0 { format!("{} {input}", grouped(usual.into())) } else { String::new() };
            println!(
                "| {input} | {command} | {} | {} |",
                cells(|usage| usage.milliseconds),
                cells(|usage| usage.megabytes)
            );
        }
    }
    Ok(())
}

fn with_rules(session: &mut Session, rules: &str) -> Result<()> {
    session.instance.write(CONFIG, &config(rules))?;
    session.measure_command("`check`", &format!("check {CONFIG}"), None)?;
    session.measure_start("`run`")?;
    session.measure_command("`set`", "set main --rate 2000/s", None)?;
    session.measure_command("`status`", "status", None)
}

fn distinct_rules(session: &mut Session, count: u32) -> Result<()> {
    let other = |n: u32| {
        let [from, to] = [0x0a00_0000_u32, 0xac10_0000].map(|first| Ipv4Addr::from_bits(first + (n << 8)));
        rule(
            &format!("other-{n}"),
            &format!("match = 'udp/{}'\nfrom = '{from}/24'\nto = '{to}'\nrate = '1000/s'", 20_000 + n),
        )
    };
    with_rules(session, &(rules(1) + &(1..count).map(other).collect::<String>()))
}

fn listed(session: &mut Session, count: u32) -> Result<()> {
    prefixes::write(&session.instance, count, false)?;
    session.instance.write(CONFIG, &config(&format!("block_files = '{}'\n{}", prefixes::FILE, rules(1))))?;
    session.measure_start("`run`")?;
    session.measure_command("`reload`", "reload", None)?;
    session.measure_command("`why`", "why 198.51.100.1", None)?;
    session.measure_command("`list --all`", "list --all", None)
}

fn blocked(session: &mut Session, count: u32) -> Result<()> {
    prefixes::write(&session.instance, count, false)?;
    session.instance.write(CONFIG, &config(&rules(1)))?;
    session.start()?;
    session.measure_command("`block -`", "block - --force", Some(prefixes::FILE))?;
    session.measure_start("`run` again")?;
    session.measure_command("`unblock -`", "unblock -", Some(prefixes::FILE))
}

fn banned(session: &mut Session, count: u32) -> Result<()> {
    let keys = format!("match = 'udp/{PORT}'\nper = 'total'\nrate = '1/day'\nban = {{ after = 2, for = '1h' }}");
    session.instance.write(CONFIG, &config(&rule("main", &keys)))?;
    session.start()?;
    let (judge, mut frames) = (Judge::new(&session.network.server)?, Frames::new(count, false));
    session.measure_daemon("banning them, in CPU time", |instance| {
        // As real offenders do, they keep sending.
        wait_for("every source to be banned", || {
            (0..count).try_for_each(|number| judge.passes(frames.of(number)).map(drop))?;
            Ok((instance.status()?.lists.bans >= count.into()).then_some(()))
        })
    })?;
    session.measure_command("`list`", "list", None)?;
    session.measure_start("`run` again")?;
    ensure!(session.instance.status()?.lists.bans == u64::from(count), "some bans did not outlast the daemon");
    let sources: String = (0..count).map(|number| format!("{}\n", flood::source(number))).collect();
    session.instance.write(prefixes::FILE, &sources)?;
    session.measure_command("`unblock -`", "unblock -", Some(prefixes::FILE))
}

fn replayed(session: &mut Session, packets: u32, sources: u32) -> Result<()> {
    session.instance.write(CONFIG, &config(&rules(1)))?;
    write_capture(&session.instance, packets, sources)?;
    session.measure_command("`replay`", &format!("replay {CAPTURE} --config {CONFIG}"), None)?;
    session.measure_command("`replay --protect`", &format!("replay {CAPTURE} --protect"), None)
}

fn listening(session: &mut Session, count: u32) -> Result<()> {
    let server = &session.network.server;
    let _sockets = (0..count as u16).map(|n| server.udp(SERVER_V4, PORT + 2 * n)).collect::<Result<Vec<_>>>()?;
    session.measure_command("`init`", &format!("init {DEVICE}"), None)?;
    session.instance.write(CONFIG, &config("[protect]"))?;
    session.measure_start("`run` with `[protect]`")?;
    session.measure_command("`suggest --for 1s`", "suggest --for 1s", None)?;
    session.measure_command("`attacks`", "attacks", None)
}

fn captured(session: &mut Session, count: u32) -> Result<()> {
    session.instance.write(CONFIG, &config(&rules(1)))?;
    session.start()?;
    let (wire, mut frames) = (Wire::out_of(&session.network.client, DEVICE)?, Frames::new(1, false));
    let words = format!("capture --write {CAPTURE} --count {count} --for 60s");
    flood::beside(|| wire.send(frames.any(), 1), || session.measure_command("`capture`", &words, None))
}
