//! The Debian package, installed over a private copy of this machine's files. The machine tier tests its service.

use std::process::Command;

use anyhow::Result;
use limiter_tests::{
    instance::binary,
    process::{Process, run, wait_for},
};

use crate::{
    calls::dependency,
    hooks::hooks,
    lab::{Lab, config},
};

/// Nothing that dpkg or the package's scripts do reaches the machine, its systemd or another test's pins.
const SANDBOX: &str = "
mkdir layers; mount -t tmpfs none layers
for top in etc usr var; do
    mkdir layers/$top layers/$top-work
    mount -t overlay -o lowerdir=/$top,upperdir=$PWD/layers/$top,workdir=$PWD/layers/$top-work none /$top
done
mount -t tmpfs none /run; mount -t bpf bpf /sys/fs/bpf
echo ready; exec sleep 600";
const INSTALL: &str = "dpkg --no-triggers --force-confold --path-include='*' --install limiter_*.deb";

#[test]
fn the_package_has_its_manual_and_its_removal_detaches_an_instance_that_has_crashed() -> Result<()> {
    let lab = Lab::new()?;
    let (folder, limiter) = (lab.limiter.folder(), binary()?);
    let mut xtask = Command::new(limiter.with_file_name("xtask"));
    run(xtask.args(["package", "--binary"]).arg(&limiter).arg("--out").arg(folder))?.success()?;

    let mut sandbox = Process::spawn(&mut lab.limiter.script(SANDBOX, ""))?;
    wait_for("the sandbox", || {
        anyhow::ensure!(sandbox.is_running()?, "{}", sandbox.stderr()?);
        Ok(sandbox.stdout()?.contains("ready").then_some(()))
    })?;
    let inside = |script: &str| {
        let mut command = lab.network.server.command("nsenter");
        command.args(["--mount", "--wd", "--target", &sandbox.pid().to_string(), "sh", "-ec", script]);
        command.env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env_remove("LIMITER_INSTANCE");
        command
    };
    let shell = |script: &str| run(&mut inside(script))?.success();
    shell(INSTALL)?;
    assert_eq!(shell("systemd-analyze verify /usr/lib/systemd/system/limiter.service 2>&1")?, "");
    assert!(shell("man limiter-replay")?.contains("--config"));
    assert!(
        shell("bash -c '. /usr/share/bash-completion/completions/limiter; complete -p limiter'")?.contains("_limiter")
    );

    lab.limiter.write("by-hand.toml", &config(&dependency("db", &["192.0.2.2:5432".parse()?])))?;
    let daemon = Process::spawn(&mut inside("exec limiter --instance by-hand run --config by-hand.toml"))?;
    wait_for("the daemon", || Ok(daemon.stderr()?.contains("running with").then_some(())))?;
    drop(daemon);
    assert!(lab.is_attached()? && hooks(&lab)? == ["L"; 2]);
    shell("dpkg --no-triggers --purge limiter")?;
    assert!(!lab.is_attached()?);
    assert_eq!(hooks(&lab)?, [""; 2]);
    assert_eq!(shell("ls -d /sys/fs/bpf/limiter /etc/limiter /usr/bin/limiter /var/lib/limiter || true")?, "");
    Ok(())
}
