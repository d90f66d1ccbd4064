//! Where the hooks for dependencies sit, beside other people's programs.

use std::{collections::BTreeSet, fs, net::SocketAddr, os::unix::fs::DirEntryExt};

use anyhow::Result;
use aya::programs::TcAttachType::{Egress, Ingress};
use aya_obj::generated::{
    BPF_F_BEFORE,
    bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS},
};
use limiter_tests::{
    bpf::{attach_constant, has_tcx, tc_programs},
    instance::{CONFIG, Instance},
    network::{CLIENT_V4, DEVICE},
    process::{Signal, run, wait_for},
    tcp,
};

use crate::{
    calls::{dependency, outcomes},
    lab::{Lab, PORT, config},
};

const DB: [SocketAddr; 1] = [SocketAddr::new(std::net::IpAddr::V4(CLIENT_V4), PORT)];
/// It ends the hook, as Cilium's programs do.
const TCX_PASS: u8 = 0;

/// For each side of the veth, an `L` for each of limiter's programs and an `x` for each other, in order.
pub fn hooks(lab: &Lab) -> Result<[String; 2]> {
    let side = |side| {
        let programs = tc_programs(&lab.network.server, DEVICE, side)?;
        anyhow::Ok(programs.iter().map(|it| if it.name().starts_with(b"limiter_") { 'L' } else { 'x' }).collect())
    };
    Ok([side(Ingress)?, side(Egress)?])
}

/// Gives the inodes of the hooks' pins, each of which is new when its link is.
fn pins(lab: &Lab) -> Result<BTreeSet<u64>> {
    let pins = fs::read_dir(lab.limiter.pins())?.flatten();
    Ok(pins.filter(|pin| pin.file_name().to_string_lossy().starts_with("hook")).map(|pin| pin.ino()).collect())
}

#[test]
fn the_hooks_go_with_the_daemon_the_dependency_or_a_detach() -> Result<()> {
    let (lab, daemon) = Lab::running(&dependency("db", &DB))?;
    assert_eq!(hooks(&lab)?, ["L"; 2]);
    daemon.stop(Signal::TERM)?.success()?;
    assert_eq!(hooks(&lab)?, [""; 2]);

    lab.limiter.restart()?.kill()?;
    lab.limiter.restart()?.kill()?;
    assert_eq!(hooks(&lab)?, ["L"; 2]);
    lab.limiter.cli("detach")?;
    assert_eq!(hooks(&lab)?, [""; 2]);

    let daemon = lab.limiter.restart()?;
    lab.limiter.cli("detach")?;
    assert_eq!(hooks(&lab)?, [""; 2]);
    daemon.wait()?;

    let _daemon = lab.limiter.restart()?;
    lab.limiter.write(CONFIG, &config(""))?;
    lab.limiter.cli("reload")?;
    assert_eq!(hooks(&lab)?, [""; 2]);
    Ok(())
}

#[test]
fn the_hooks_stay_through_a_restart_and_the_next_daemon_takes_them_over() -> Result<()> {
    let (lab, daemon) = Lab::running(&dependency("db", &DB))?;
    let _db = tcp::listen(&lab.network.client, PORT, 16)?;
    let ids = || -> Result<Vec<_>> {
        let sides =
            [tc_programs(&lab.network.server, DEVICE, Ingress)?, tc_programs(&lab.network.server, DEVICE, Egress)?];
        Ok(sides.iter().flatten().map(|program| program.id()).collect())
    };
    let (before, inodes) = (ids()?, pins(&lab)?);
    daemon.stop(Signal::USR2)?.success()?;
    assert_eq!((ids()?, before.len()), (before.clone(), 2));

    let daemon = lab.limiter.restart()?;
    assert!(hooks(&lab)? == ["L"; 2] && ids()?.iter().all(|id| !before.contains(id)));
    assert_eq!(pins(&lab)?, inodes, "the links are the same ones");
    lab.limiter.cli("breaker db open")?;
    assert_eq!(outcomes(&lab.network.server, &DB)?, "D");

    daemon.stop(Signal::USR2)?.success()?;
    let _daemon = lab.limiter.start_with(&config(""))?;
    assert_eq!(hooks(&lab)?, [""; 2]);
    Ok(())
}

#[test]
fn hooks_that_someone_removes_come_back() -> Result<()> {
    let (lab, daemon) = Lab::running(&dependency("db", &DB))?;
    let _db = tcp::listen(&lab.network.client, PORT, 16)?;
    lab.limiter.cli("breaker db open")?;
    if has_tcx() {
        let pins = fs::read_dir(lab.limiter.pins())?.flatten();
        let mut links = pins.filter(|pin| pin.file_name().to_string_lossy().starts_with("hook-"));
        links.try_for_each(|pin| fs::remove_file(pin.path()))?;
    } else {
        run(lab.network.server.command("tc").args(["qdisc", "delete", "dev", DEVICE, "clsact"]))?.success()?;
    }
    daemon.await_logged("had been removed or overtaken")?;
    wait_for("both hooks", || Ok((hooks(&lab).ok() == Some(["L"; 2].map(Into::into))).then_some(())))?;
    assert_eq!(outcomes(&lab.network.server, &DB)?, "D");
    Ok(())
}

#[test]
fn beside_tcx_programs_that_end_the_hook_a_breaker_sees_and_refuses_its_calls() -> Result<()> {
    let lab = Lab::new()?;
    let (server, _db) = (&lab.network.server, tcp::listen(&lab.network.client, PORT, 16)?);
    let attach =
        || [BPF_TCX_INGRESS, BPF_TCX_EGRESS].map(|it| attach_constant(server, DEVICE, it, BPF_F_BEFORE, TCX_PASS));
    let earlier = attach();
    assert_eq!(earlier.iter().all(Result::is_ok), has_tcx());
    let terms = "breaker = { min_calls = 2, probes = 2, open = '100ms' }";
    let daemon = lab.limiter.start_with(&config(&(dependency("db", &DB) + terms)))?;
    let _later = attach();
    let expected = if has_tcx() { "Lxx" } else { "L" };
    wait_for("the hooks to be first", || Ok((hooks(&lab)? == [expected; 2]).then_some(())))?;

    // Handshakes that the ingress hook missed would open it, and never close it.
    lab.limiter.cli("breaker db open")?;
    assert_eq!(outcomes(server, &DB)?, "D");
    lab.limiter.cli("breaker db auto")?;
    assert_eq!(outcomes(server, &DB.repeat(4))?, "PPPP");
    lab.limiter.cli("report db --failed 2")?;
    wait_for("it to be half open", || Ok(daemon.log()?.contains("is half-open").then_some(())))?;
    assert_eq!(outcomes(server, &DB.repeat(2))?, "PP");
    std::thread::sleep(std::time::Duration::from_millis(1500));
    assert!(!daemon.log()?.contains("handshakes failed"), "{}", daemon.log()?);
    Ok(())
}

#[test]
fn two_instances_share_a_device_without_overtaking_each_other() -> Result<()> {
    let (lab, first) = Lab::running(&dependency("db", &DB))?;
    lab.network.add_veth("veth1")?;
    let other = Instance::new(&lab.network.server)?;
    let second = other.start_with(&format!("interfaces = ['veth1']\n{}", dependency("db", &DB)))?;
    // Each looks once a second.
    std::thread::sleep(std::time::Duration::from_millis(2200));
    assert_eq!(hooks(&lab)?, ["LL"; 2]);
    assert!(!(first.log()? + &second.log()?).contains("overtaken"));
    Ok(())
}
