//! Other versions of the kernel, and of limiter.

use std::{collections::HashSet, env, fs, io, path::Path};

use anyhow::Result;
use aya::programs::{
    Xdp,
    links::{FdLink, PinnedLink},
};
use aya_obj::programs::XdpAttachType;
use limiter_tests::{
    daemon::Daemon,
    instance::{CONFIG, binary},
    network::{CLIENT_V4, DEVICE},
    packet::Packet,
    process::{Process, Signal, run, wait_for},
    traffic::Sink,
};
use object::{Object, ObjectSection, ObjectSymbol};

use crate::{
    bans::{banning, offend},
    lab::{Lab, PORT, TEN_A_DAY, config, ip, ten_a_day},
    trials::footprint::files,
};

#[test]
fn an_old_kernel_is_named_beside_the_oldest_that_works() -> Result<()> {
    let lab = Lab::new()?;
    let mut command = lab.limiter.script("exec setarch --uname-2.6 \"$@\"", &format!("run {DEVICE} {TEN_A_DAY}"));
    run(&mut command)?.assert_fails(1, &["Linux 2.6", "6.1", "upgrade"]);
    assert!(!lab.is_attached()? && !lab.limiter.pins().exists());
    Ok(())
}

const OBJECT: &[u8] = include_bytes!("../../../limiter-user/bpf/xdp.o");
/// Turns the command of a script into the binary that `release` wrote.
const NEXT: &str = "shift; set -- ./next \"$@\"";

/// Writes a copy of the binary whose BPF object has been edited.
fn release(lab: &Lab, edit: impl FnOnce(&mut [u8])) -> Result<()> {
    let mut bytes = fs::read(binary()?)?;
    let start = (0..bytes.len()).step_by(8).find(|&at| bytes[at..].starts_with(OBJECT)).expect("it has the object");
    edit(&mut bytes[start..][..OBJECT.len()]);
    // A child that another test forks could hold this file open for writing, so it is a copy of it that runs.
    fs::write(lab.limiter.folder().join("built"), bytes)?;
    run(&mut lab.limiter.script("install built next", ""))?.success().map(drop)
}

/// Has the pipeline begin with `code`.
fn overwrite(object: &mut [u8], code: [u8; 8]) {
    let file = object::File::parse(OBJECT).expect("it is ELF");
    let (start, _) = file.section_by_name("xdp.frags").and_then(|code| code.file_range()).expect("it has programs");
    let pipeline = file.symbol_by_name("limiter_full").expect("it has the pipeline");
    object[(start + pipeline.address()) as usize..][..8].copy_from_slice(&code);
}

/// Gives the ids of the program that the driver has, and of the one that it jumps to.
fn programs(lab: &Lab) -> Result<(Option<u32>, Option<u32>)> {
    Ok((lab.network.server.xdp_program(DEVICE)?, lab.limiter.pipeline()?.map(|program| program.id())))
}

/// A daemon with a block, a ban and a bucket that has four packets left.
fn seasoned() -> Result<(Lab, Daemon)> {
    let (lab, daemon) = Lab::running(&banning("1h"))?;
    lab.limiter.cli("block 198.51.100.1")?;
    offend(&lab, "198.51.100.2", 30)?;
    lab.await_listed(&["ban 198.51.100.2", "block 198.51.100.1"])?;
    assert_eq!(lab.send(CLIENT_V4, 6)?, 6);
    Ok((lab, daemon))
}

/// While `work` runs, the block and the ban let nothing through to a port with no rule, and a third source loses
/// nothing.
fn assert_no_gap<T>(lab: &Lab, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (shut, open) = (Sink::new(&lab.network.server, PORT + 1)?, Sink::new(&lab.network.server, PORT + 2)?);
    let packets = [("198.51.100.1", 1), ("198.51.100.2", 1), ("198.51.100.3", 2)];
    let mut outcome = None;
    let sent = lab.under_traffic(&packets.map(|(source, port)| Packet::udp(ip(source), PORT + port)), || {
        work().map(|done| outcome = Some(done))
    })?;
    assert!(sent > 0);
    assert_eq!((shut.count()?, open.count()?), (0, sent));
    Ok(outcome.expect("it succeeded"))
}

#[test]
fn the_driver_keeps_one_program_through_every_change_and_restart() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    let mut seen = vec![programs(&lab)?];
    for command in ["block 198.51.100.1", "set web --match tcp/443 --rate 5/s --per total", "unblock 198.51.100.1"] {
        lab.limiter.cli(command)?;
        seen.push(programs(&lab)?);
    }
    let _capture = Process::spawn(&mut lab.limiter.command("capture -w drops.pcapng"))?;
    seen.push(wait_for("sampling to start", || Ok(Some(programs(&lab)?).filter(|now| !seen.contains(now))))?);
    daemon.kill()?;
    assert_eq!(lab.send(CLIENT_V4, 14)?, 10, "the slot outlives the daemon");
    let _daemon = lab.limiter.restart()?;
    seen.push(programs(&lab)?);

    let (entries, pipelines): (HashSet<_>, HashSet<_>) = seen.iter().copied().unzip();
    assert_eq!((entries.len(), pipelines.len()), (1, seen.len()), "{seen:?}");
    Ok(())
}

#[test]
fn a_new_binary_with_the_same_layout_takes_over_with_no_gap_and_all_state() -> Result<()> {
    let (lab, daemon) = seasoned()?;
    release(&lab, |object| {
        let licence = object.windows(12).position(|text| text == b"Dual MIT/GPL").expect("it has one");
        object[licence..][..12].copy_from_slice(b"Dual BSD/GPL");
    })?;
    let (entry, pipeline) = programs(&lab)?;
    let _daemon = assert_no_gap(&lab, || {
        daemon.stop(Signal::USR2)?.success()?;
        lab.limiter.restart_after(NEXT)
    })?;
    assert!(programs(&lab)?.0 == entry && programs(&lab)?.1 != pipeline);
    assert_eq!(lab.send(CLIENT_V4, 14)?, 4);
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (20, 30));
    Ok(())
}

/// Leaves the link on the pipeline itself, as the last release does, which has no entry program.
fn remove_entry_program(lab: &Lab) -> Result<()> {
    let (pins, pipeline) = (lab.limiter.pins(), lab.limiter.pipeline()?.expect("one is in force"));
    let link = PinnedLink::from_pin(pins.join(format!("link-{}", lab.network.server.index_of(DEVICE)?)))?;
    let mut pipeline = Xdp::from_program_info(pipeline, "pipeline".into(), XdpAttachType::Interface)?;
    pipeline.attach_to_link(FdLink::from(link).try_into()?)?;
    Ok(["entry", "pipeline"].iter().try_for_each(|pin| fs::remove_file(pins.join(pin)))?)
}

/// `cargo xtask upgrade` runs this with the release's own binary. Otherwise this one stands in for it.
#[test]
fn the_last_release_is_taken_over_with_no_gap_and_with_its_blocks_and_bans() -> Result<()> {
    let (lab, released) = (Lab::new()?, env::var_os("LIMITER_RELEASED"));
    let old = format!("shift; set -- '{}' \"$@\"", released.clone().map_or(binary()?, Into::into).display());
    lab.limiter.write(CONFIG, &config(&banning("1h")))?;
    let daemon = lab.limiter.restart_after(&old)?;
    run(&mut lab.limiter.script(&format!("{old}; exec \"$@\""), "block 198.51.100.1"))?.success()?;
    offend(&lab, "198.51.100.2", 30)?;
    daemon.await_logged("banned 198.51.100.2")?;
    daemon.stop(Signal::USR2)?.success()?;
    if released.is_none() {
        remove_entry_program(&lab)?;
    }
    let (attached, pipeline) = programs(&lab)?;
    assert_eq!(attached, pipeline);

    let daemon = assert_no_gap(&lab, || lab.limiter.restart())?;
    let (attached, pipeline) = programs(&lab)?;
    // The release's pinned state is of version 1, whose counters start afresh.
    assert!(attached != pipeline && daemon.log()?.contains("fresh state") == released.is_some(), "{}", daemon.log()?);
    lab.await_listed(&["ban 198.51.100.2", "block 198.51.100.1"])?;
    assert_eq!(lab.limiter.status()?.rule("main").packets().0, if released.is_some() { 0 } else { 10 });
    assert_eq!(lab.send(CLIENT_V4, 14)?, 10);
    Ok(())
}

#[test]
fn pins_of_another_layout_are_replaced_with_no_gap_in_blocks_or_bans() -> Result<()> {
    let changes: [fn(&Path) -> io::Result<()>; 3] = [
        |state| fs::rename(state, state.to_string_lossy().replace("/v2-", "/v1-")),
        |state| fs::rename(state.join("SHARED"), state.join("STATE")),
        |state| fs::remove_file(state.join("COUNTERS")),
    ];
    for change in changes {
        let (lab, daemon) = seasoned()?;
        daemon.stop(Signal::USR2)?.success()?;
        let folders = || -> Result<Vec<_>> {
            Ok(fs::read_dir(lab.limiter.pins())?
                .flatten()
                .map(|entry| entry.path())
                .filter(|path| path.is_dir())
                .collect())
        };
        change(&folders()?[0])?;
        let foreign = folders()?;
        let daemon = assert_no_gap(&lab, || lab.limiter.restart())?;
        daemon.assert_logged(&["fresh state"]);
        assert_eq!(lab.send(CLIENT_V4, 20)?, 10);
        assert!(folders()?.len() == 1 && folders()? != foreign);
    }
    Ok(())
}

#[test]
fn a_binary_whose_program_is_refused_leaves_the_old_one_in_force() -> Result<()> {
    let (lab, daemon) = seasoned()?;
    // r0 = r9, which holds nothing yet.
    release(&lab, |object| overwrite(object, [0xbf, 0x90, 0, 0, 0, 0, 0, 0]))?;
    let before = programs(&lab)?;
    assert_no_gap(&lab, || {
        daemon.stop(Signal::USR2)?.success()?;
        let mut next = lab.limiter.script(&format!("{NEXT}; exec \"$@\""), &format!("run --config {CONFIG}"));
        run(&mut next)?.assert_fails(1, &["verifier refused", "still in force"]);
        Ok(())
    })?;
    assert_eq!((programs(&lab)?, lab.send(CLIENT_V4, 2)?), (before, 2));
    let _daemon = assert_no_gap(&lab, || lab.limiter.restart())?;
    assert_eq!(lab.send(CLIENT_V4, 12)?, 2);
    Ok(())
}

#[test]
fn takeovers_that_keep_failing_pile_nothing_up() -> Result<()> {
    let (lab, daemon) = seasoned()?;
    daemon.kill()?;
    let pins = files(&lab.limiter.pins())?;
    for _ in 0..3 {
        lab.limiter.attempt(&format!("run --config {CONFIG} --mode generic"))?.assert_fails(1, &["change of mode"]);
    }
    assert_eq!((files(&lab.limiter.pins())?, lab.send(CLIENT_V4, 14)?), (pins, 4));
    Ok(())
}
