//! The shipped action, under a fail2ban server that has its own socket, configuration and log.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use limiter_tests::{
    instance::binary,
    process::{Process, run, wait_for},
};

use crate::lab::Lab;

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn fail2ban(lab: &Lab, program: &str) -> Result<Command> {
    let root = Path::new(WORKSPACE).join("target/fail2ban");
    ensure!(root.exists(), "{} is missing\n  fix: cargo xtask setup", root.display());
    let mut command = lab.network.server.command("python3");
    command.env("PYTHONPATH", root.join("usr/lib/python3/dist-packages")).env("PYTHONDONTWRITEBYTECODE", "1");
    command.arg(root.join("usr/bin").join(program)).arg("-c").arg(lab.limiter.folder());
    Ok(command)
}

fn configure(lab: &Lab) -> Result<()> {
    let (limiter, folder) = (&lab.limiter, lab.limiter.folder().display());
    fs::create_dir(limiter.folder().join("action.d"))?;
    fs::copy(format!("{WORKSPACE}/packaging/fail2ban/limiter.conf"), format!("{folder}/action.d/limiter.conf"))?;
    limiter.write("auth.log", "")?;
    limiter.write(
        "fail2ban.conf",
        &format!(
            "[Definition]\nsocket = {folder}/socket\npidfile = {folder}/pid\nlogtarget = STDERR\nloglevel = INFO\n\
             syslogsocket = auto\nallowipv6 = yes\ndbfile = None\ndbpurgeage = 1d\n"
        ),
    )?;
    limiter.write(
        "jail.conf",
        &format!(
            "[DEFAULT]\nenabled = true\nbackend = polling\nusedns = no\nignoreself = false\nfilter =\n\
             maxretry = 3\nfindtime = 1h\nlogpath = {folder}/auth.log head\ndatepattern = {{NONE}}\n\
             action = limiter[name=%(__name__)s, instance={}, limiter={}]\n\
             [login]\nfailregex = ^bad password from <ADDR>$\nbantime = 1h\n\
             [probes]\nfailregex = ^probe from <ADDR>$\nbantime = -1\n",
            limiter.name(),
            binary()?.display(),
        ),
    )
}

#[test]
fn fail2ban_blocks_and_unblocks_through_the_action() -> Result<()> {
    const SOURCES: &str = "198.51.100.1 2001:db8:bad::1 198.51.100.2";
    let (lab, _daemon) = Lab::running("")?;
    configure(&lab)?;
    let mut server = Process::spawn(fail2ban(&lab, "fail2ban-server")?.args(["-f", "start"]))?;
    wait_for("fail2ban to start", || {
        ensure!(server.is_running()?, "{}", server.wait()?);
        Ok(server.stdout()?.contains("Server ready").then_some(()))
    })?;

    let attempts = "bad password from 198.51.100.1\nprobe from 2001:db8:bad::1\n".repeat(3);
    lab.limiter.write("auth.log", &(attempts + "bad password from 198.51.100.2\n"))?;
    lab.await_listed(&["block 198.51.100.1", "block 2001:db8:bad::1"])?;
    assert_eq!(lab.probe(SOURCES)?, "DDP");
    let [timed, permanent] = &lab.limiter.list()?[..] else { panic!("{:?}", lab.listed()?) };
    assert_eq!(timed.reason.as_deref(), Some("fail2ban: login"));
    assert!(timed.expires_in.is_some_and(|left| (3400.0..=3600.0).contains(&left)), "{timed:?}");
    assert_eq!((permanent.reason.as_deref(), permanent.expires_in), (Some("fail2ban: probes"), None));

    let client = |words: &str| run(fail2ban(&lab, "fail2ban-client")?.args(words.split(' ')))?.success();
    client("set login banip 2001:db8:bad::1")?;
    lab.await_listed(&["block 198.51.100.1", "block 2001:db8:bad::1", "block 2001:db8:bad::1"])?;
    client("set login unbanip 2001:db8:bad::1 198.51.100.1")?;
    lab.await_listed(&["block 2001:db8:bad::1"])?;
    assert_eq!((lab.probe(SOURCES)?, lab.limiter.list()?[0].expires_in), ("PDP".into(), None));
    client("stop")?;
    let log = server.wait()?.stderr;
    assert!(!log.contains("ERROR"), "{log}");
    assert_eq!(lab.probe(SOURCES)?, "PPP");
    Ok(())
}
