//! What an ordinary user can and cannot do.

use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    process::Command,
};

use anyhow::Result;
use limiter_tests::{
    instance::{CONFIG, binary},
    network::{CLIENT_V4, DEVICE},
    process::{Outcome, run},
};

use crate::lab::{Lab, TEN_A_DAY, config, ten_a_day};

const NOBODY: u32 = 65534;

fn as_nobody(lab: &Lab, words: &str) -> Result<Outcome> {
    // The build folder may be closed to other users, so they run a copy.
    let (folder, copy) = (lab.limiter.folder(), lab.limiter.folder().join("limiter"));
    if !copy.exists() {
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        // Were this process to write the copy, a child forked meanwhile would keep it busy.
        run(Command::new("install").arg(binary()?).arg(&copy))?.success()?;
    }
    let mut command = Command::new(copy);
    command.args(lab.limiter.command(words).get_args()).current_dir(folder).uid(NOBODY).gid(NOBODY);
    lab.network.server.enter(|| run(&mut command))
}

#[test]
fn run_tells_an_ordinary_user_to_use_sudo() -> Result<()> {
    let lab = Lab::new()?;
    as_nobody(&lab, &format!("run {DEVICE} {TEN_A_DAY}"))?.assert_fails(1, &["sudo"]);
    assert!(!lab.is_attached()?);
    Ok(())
}

#[test]
fn check_needs_no_root() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&ten_a_day()))?;
    fs::set_permissions(lab.limiter.folder().join(CONFIG), Permissions::from_mode(0o644))?;
    as_nobody(&lab, "check limiter.toml")?.success().map(drop)
}

#[test]
fn an_ordinary_user_can_change_nothing() -> Result<()> {
    let (lab, daemon) = Lab::running(&ten_a_day())?;
    let socket = fs::metadata(lab.limiter.socket())?;
    assert_eq!((socket.uid(), socket.mode() & 0o077), (0, 0));
    for words in ["status", "set main --rate 1000/s", "unset main", "reload", "detach"] {
        as_nobody(&lab, words)?.assert_fails(1, &["sudo"]);
    }
    daemon.kill()?;
    as_nobody(&lab, "detach")?.assert_fails(1, &["sudo"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}
