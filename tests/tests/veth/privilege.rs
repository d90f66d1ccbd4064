//! What an ordinary user can and cannot do.

use std::{
    fs::{self, Permissions},
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        process::CommandExt,
    },
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};
use limiter_tests::{
    instance::{CONFIG, binary},
    network::{CLIENT_V4, DEVICE},
    packet::Packet,
    process::{Outcome, Signal, run},
};

use crate::{
    calls::{dependency, service},
    lab::{Lab, PORT, TEN_A_DAY, config, ip, ten_a_day},
};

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
    for words in
        ["status", "set main --rate 1000/s", "unset main", "reload", "allow 192.0.2.2", "degrade low", "detach"]
    {
        as_nobody(&lab, words)?.assert_fails(1, &["sudo"]);
    }
    daemon.kill()?;
    as_nobody(&lab, "detach")?.assert_fails(1, &["sudo"]);
    assert_eq!(lab.send(CLIENT_V4, 30)?, 10);
    Ok(())
}

/// A folder and everything in it.
fn tree(folder: PathBuf) -> Result<Vec<PathBuf>> {
    let mut paths = vec![folder.clone()];
    if folder.is_dir() {
        for entry in fs::read_dir(folder)? {
            paths.extend(tree(entry?.path())?);
        }
    }
    Ok(paths)
}

#[test]
fn the_socket_the_pins_and_the_store_are_closed_to_others_whatever_the_umask() -> Result<()> {
    let lab = Lab::new()?;
    lab.limiter.write(CONFIG, &config(&ten_a_day()))?;
    let _daemon = lab.limiter.restart_after("umask 0")?;
    lab.limiter.cli("block 198.51.100.1")?;
    let (pins, store) = (tree(lab.limiter.pins())?, tree(lab.limiter.store())?);
    assert!(pins.len() > 3 && store.len() > 1, "{pins:?} {store:?}");
    let runtime = [lab.limiter.socket(), lab.limiter.socket().with_extension("lock")];
    let parents = [&pins[0], &store[0], &runtime[0]].map(|path| path.with_file_name(""));
    let mut test = Command::new("sh");
    test.args(["-c", "for path; do if [ -w \"$path\" ]; then echo \"$path\"; fi; done", "sh"]);
    // /tmp shows that the question is put.
    test.args(&pins).args(&store).args(&runtime).args(&parents).arg("/tmp").current_dir("/").uid(NOBODY).gid(NOBODY);
    assert_eq!(run(&mut test)?.success()?, "/tmp\n");
    Ok(())
}

#[test]
fn the_daemon_needs_only_the_capabilities_that_the_docs_and_the_unit_list() -> Result<()> {
    let capabilities = |text: &str| {
        let words = text.split(|c: char| !c.is_ascii_uppercase() && c != '_');
        let mut names: Vec<_> = words.filter_map(|word| word.strip_prefix("CAP_")).map(str::to_lowercase).collect();
        names.sort();
        names.dedup();
        names
    };
    let listed = capabilities(include_str!("../../../docs/operations.md"));
    assert_eq!(listed, capabilities(include_str!("../../../packaging/limiter.service")));

    let lab = Lab::new()?;
    let bans = ten_a_day() + "ban = { after = 30, within = '1h' }";
    let guards = service("api", "tcp/8080") + "max_connections = 5" + &dependency("db", &[(CLIENT_V4, PORT).into()]);
    lab.limiter.write(CONFIG, &config(&format!("metrics = '127.0.0.1:9640'\n{bans}{guards}")))?;
    let confined = format!("set -- setpriv --no-new-privs --bounding-set=-all,+{} \"$@\"", listed.join(",+"));
    let daemon = lab.limiter.restart_after(&confined)?;
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid()))?;
    let held = status.lines().find_map(|line| line.strip_prefix("CapPrm:\t")).context("no capabilities")?;
    assert_eq!(u64::from_str_radix(held, 16)?.count_ones() as usize, listed.len());
    assert_eq!(lab.inject(&Packet::udp(ip("198.51.100.1"), PORT), 50)?, 10);
    lab.await_listed(&["ban 198.51.100.1"])?;
    for words in
        ["block 198.51.100.2", "set other --rate 9/s --match gre", "reload", "why 192.0.2.2", "top --for 100ms"]
    {
        lab.limiter.cli(words)?;
    }

    daemon.kill()?;
    let daemon = lab.limiter.restart_after(&confined)?;
    assert_eq!(lab.probe("198.51.100.1 198.51.100.2 198.51.100.3")?, "DDP");
    let outcome = daemon.stop(Signal::TERM)?;
    assert!(outcome.status.success() && !outcome.stderr.contains("error"), "{outcome}");
    assert!(!lab.is_attached()?);
    Ok(())
}

#[test]
fn a_folder_or_a_link_that_a_user_planted_among_the_pins_is_refused() -> Result<()> {
    let lab = Lab::new()?;
    let bystander = lab.limiter.folder().join(lab.limiter.name());
    fs::create_dir(&bystander)?;
    for plant in ["mkdir -m 777", "ln -s \"$PWD\""] {
        let script = format!(
            "mount -t bpf -o mode=1777 bpf /sys/fs/bpf
             setpriv --reuid={NOBODY} {plant} /sys/fs/bpf/limiter; exec timeout 60 \"$@\""
        );
        for words in ["detach", &format!("run {DEVICE} {TEN_A_DAY}")] {
            let outcome = run(&mut lab.limiter.script(&script, words))?;
            assert!(bystander.exists(), "{outcome}");
            outcome.assert_fails(1, &["/sys/fs/bpf/limiter belongs to"]);
        }
    }
    Ok(())
}
