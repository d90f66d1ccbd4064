//! Other versions of the kernel, and of limiter.

use std::fs;

use anyhow::Result;
use limiter_tests::{
    network::{CLIENT_V4, DEVICE},
    packet::Packet,
    process::run,
};

use crate::lab::{Lab, PORT, TEN_A_DAY, ip, ten_a_day};

#[test]
fn an_old_kernel_is_named_beside_the_oldest_that_works() -> Result<()> {
    let lab = Lab::new()?;
    let mut command = lab.limiter.script("exec setarch --uname-2.6 \"$@\"", &format!("run {DEVICE} {TEN_A_DAY}"));
    run(&mut command)?.assert_fails(1, &["Linux 2.6", "6.1", "upgrade"]);
    assert!(!lab.is_attached()? && !lab.limiter.pins().exists());
    Ok(())
}

#[test]
fn the_pins_of_another_version_are_replaced_without_a_gap() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    lab.limiter.cli("block 198.51.100.1")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    daemon.kill()?;
    let folders = || -> Result<Vec<_>> {
        Ok(fs::read_dir(lab.limiter.pins())?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()).collect())
    };
    let [state] = &folders()?[..] else { panic!("{:?}", folders()?) };
    let program = lab.network.server.xdp_program(DEVICE)?.expect("it is attached");
    let foreign = state.with_file_name(format!("v0-{program}"));
    fs::rename(state, &foreign)?;

    let mut daemon = None;
    lab.under_traffic(&[Packet::udp(ip("198.51.100.1"), PORT)], || {
        lab.limiter.restart().map(|started| daemon = Some(started))
    })?;
    assert_eq!(lab.sink.count()?, 0);
    assert!(daemon.as_ref().expect("it started").log()?.contains("fresh state"));
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    assert!(!foreign.exists() && folders()?.len() == 1);
    Ok(())
}
