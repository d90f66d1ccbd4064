//! The main job in one test, which also runs on old kernels in QEMU.

use anyhow::Result;
use limiter_tests::{
    network::{CLIENT_V4, CLIENT_V6, DEVICE},
    process::Signal,
};

use crate::lab::{Lab, ten_a_day};

#[test]
fn it_attaches_limits_changes_survives_a_crash_and_detaches() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    let interface = &lab.limiter.status()?.interfaces[0];
    assert_eq!((&*interface.name, &*interface.mode), (DEVICE, "native"));
    assert_eq!((lab.send(CLIENT_V4, 30)?, lab.send(CLIENT_V6, 30)?), (10, 10));

    lab.limiter.cli("set main --rate 20/day")?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 20);

    daemon.kill()?;
    let daemon = lab.limiter.restart()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 0);
    assert_eq!(lab.limiter.status()?.rule("main").packets(), (40, 80));

    daemon.stop(Signal::TERM)?.success()?;
    assert_eq!(lab.send(CLIENT_V4, 30)?, 30);
    Ok(())
}
