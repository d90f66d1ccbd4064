//! The wall clock jumps. libfaketime sets it for the daemon alone.

use std::{
    fs,
    time::{Instant, SystemTime},
};

use anyhow::Result;
use limiter_tests::{
    daemon::Daemon,
    instance::CONFIG,
    process::{Signal, wait_for},
};

use crate::{
    bans::{banning, offend},
    lab::{Lab, config},
};

const DAY: i64 = 86_400;
const HOUR: f64 = 3600.0;

/// The `faketime` command would fork, and take the signals, so it is only asked where its library is.
const FAKED: &str = r#"export LD_PRELOAD="$(faketime -m -f +0 printenv LD_PRELOAD)"
export FAKETIME_TIMESTAMP_FILE="$PWD/clock" FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1"#;

/// A ban and a block, each for an hour.
struct Deadlines {
    lab: Lab,
    made: Instant,
}

impl Deadlines {
    fn new() -> Result<(Self, Daemon)> {
        let this = Self { lab: Lab::new()?, made: Instant::now() };
        this.lab.limiter.write(CONFIG, &config(&banning("1h")))?;
        this.set_clock(0)?;
        let daemon = this.lab.limiter.restart_after(FAKED)?;
        offend(&this.lab, "198.51.100.1", 30)?;
        this.lab.limiter.cli("block 198.51.100.2 --for 1h")?;
        this.lab.await_listed(&["ban 198.51.100.1", "block 198.51.100.2"])?;
        Ok((this, daemon))
    }

    fn set_clock(&self, offset: i64) -> Result<()> {
        self.lab.limiter.write("next", &format!("{offset:+}\n"))?;
        Ok(fs::rename(self.lab.limiter.folder().join("next"), self.lab.limiter.folder().join("clock"))?)
    }

    fn reboot(&self, daemon: Daemon, offset: i64) -> Result<Daemon> {
        daemon.stop(Signal::TERM)?.success()?;
        self.set_clock(offset)?;
        self.lab.limiter.write("boot", &format!("boot {offset}"))?;
        self.lab.limiter.restart_after(&format!("mount --bind boot /proc/sys/kernel/random/boot_id\n{FAKED}"))
    }

    /// Both are in force with what is left of their hour, and end by a clock that is off by `offset`.
    #[track_caller]
    fn assert_kept(&self, offset: i64) -> Result<()> {
        assert_eq!(self.lab.probe("198.51.100.1 198.51.100.2 198.51.100.3")?, "DDP");
        for row in self.lab.limiter.list()? {
            let (left, passed) = (row.expires_in.expect("it ends"), self.made.elapsed().as_secs_f64());
            assert!((HOUR - passed - 1.0..HOUR + 1.0).contains(&left), "{row:?}");
            let end = humantime::parse_rfc3339(row.expires_at.as_ref().expect("it ends"))?;
            let seconds =
                |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).map(|since| since.as_secs_f64());
            let off = seconds(end)? - seconds(SystemTime::now())? - left - offset as f64;
            assert!(off.abs() < passed + 2.0, "{row:?}");
        }
        Ok(())
    }

    fn store(&self) -> Result<String> {
        Ok(fs::read_to_string(self.lab.limiter.store().join("store.jsonl"))?)
    }

    /// Sets the clock, and waits for the daemon to write its times again.
    fn jump(&self, offset: i64) -> Result<()> {
        let before = self.store()?;
        self.set_clock(offset)?;
        wait_for("the store to follow the clock", || Ok((self.store()? != before).then_some(())))
    }
}

#[test]
fn a_jump_under_a_running_daemon_moves_no_deadline() -> Result<()> {
    let (deadlines, daemon) = Deadlines::new()?;
    let limiter = &deadlines.lab.limiter;
    limiter.cli("set brief --match udp/53 --rate 1/s --for 1h")?;
    assert_eq!(offend(&deadlines.lab, "198.51.100.4", 11)?, 10);
    for offset in [-400 * DAY, 400 * DAY] {
        deadlines.jump(offset)?;
        deadlines.assert_kept(offset)?;
        assert_eq!(deadlines.lab.probe("198.51.100.4")?, "D");
        assert!(limiter.status()?.rule_names().contains(&"brief"));
    }
    let _daemon = deadlines.reboot(daemon, 400 * DAY)?;
    deadlines.assert_kept(400 * DAY)
}

#[test]
fn a_jump_while_no_daemon_runs_moves_no_deadline() -> Result<()> {
    let (deadlines, mut daemon) = Deadlines::new()?;
    for offset in [400 * DAY, -400 * DAY] {
        daemon.kill()?;
        deadlines.set_clock(offset)?;
        daemon = deadlines.lab.limiter.restart_after(FAKED)?;
        deadlines.assert_kept(offset)?;
    }
    Ok(())
}

#[test]
fn a_boot_with_the_clock_far_behind_lengthens_nothing() -> Result<()> {
    let (deadlines, daemon) = Deadlines::new()?;
    let _daemon = deadlines.reboot(daemon, -4000 * DAY)?;
    deadlines.assert_kept(-4000 * DAY)?;
    deadlines.jump(0)?;
    deadlines.assert_kept(0)
}

#[test]
fn the_time_that_the_host_was_off_counts() -> Result<()> {
    let (deadlines, daemon) = Deadlines::new()?;
    let daemon = deadlines.reboot(daemon, 1800)?;
    assert!(deadlines.lab.limiter.list()?.iter().all(|row| row.expires_in < Some(1801.0)));
    assert_eq!(deadlines.lab.probe("198.51.100.1 198.51.100.2")?, "DD");
    let _daemon = deadlines.reboot(daemon, 3700)?;
    assert_eq!(deadlines.lab.probe("198.51.100.1 198.51.100.2")?, "PP");
    Ok(())
}
