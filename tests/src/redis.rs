//! A real Redis or Valkey server, in a namespace that has no way out.

use std::{
    env,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use tempfile::TempDir;

use crate::{
    namespace::Namespace,
    process::{Process, Signal, run, wait_for},
};

pub struct Redis {
    pub namespace: Namespace,
    program: PathBuf,
    folder: TempDir,
    server: Option<Process>,
}

impl Redis {
    /// It is not started yet.
    pub fn new() -> Result<Self> {
        if env::var("LIMITER_STORE").is_ok_and(|store| store == "valkey") {
            return Self::valkey();
        }
        Self::of("redis-server".into())
    }

    /// `cargo xtask setup` installs it.
    pub fn valkey() -> Result<Self> {
        Self::of(Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/valkey/bin/valkey-server"))
    }

    fn of(program: PathBuf) -> Result<Self> {
        Ok(Self { namespace: Namespace::new()?, program, folder: TempDir::new()?, server: None })
    }

    /// Where the host of this number finds the server.
    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, host as u8, 1)
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.path().join(file)
    }

    /// Gives a host a veth of its own to the server.
    pub fn wire(&self, number: usize, host: &Namespace) -> Result<()> {
        self.namespace.ip(&format!("link add host{number} type veth peer store netns {}", host.path()))?;
        for (side, device, last) in [(&self.namespace, format!("host{number}"), 1), (host, "store".into(), 2)] {
            side.ip(&format!("address add dev {device} 10.77.{number}.{last}/24"))?;
            side.ip(&format!("link set {device} up"))?;
        }
        Ok(())
    }

    /// Starts it with no data, and with these further arguments. It also listens at `redis.sock`.
    pub fn start(&mut self, words: &str) -> Result<()> {
        self.stop();
        let mut command = self.namespace.command(&self.program);
        command
            .args(["--save", "", "--protected-mode", "no", "--unixsocket", "redis.sock"])
            .args(words.split_whitespace());
        self.server = Some(Process::spawn(command.current_dir(&self.folder))?);
        wait_for("redis-server to answer", || Ok(self.call(&["PING"]).ok().map(drop)))
    }

    pub fn stop(&mut self) {
        self.server = None;
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.server.iter_mut().try_for_each(|server| server.signal(signal))
    }

    pub fn call(&self, words: &[&str]) -> Result<String> {
        run(self.namespace.command("redis-cli").arg("-s").arg(self.path("redis.sock")).args(words))?.success()
    }

    /// Drops, in silence, all that these hosts and the server send each other. The rest get through.
    pub fn cut_off(&self, hosts: &[usize]) -> Result<()> {
        let chain = |hook: &str, side: &str| {
            let rules: String = hosts.iter().map(|number| format!("{side} host{number} drop; ")).collect();
            format!("chain {hook} {{ type filter hook {hook} priority 0; {rules}}};")
        };
        let rules =
            format!("flush ruleset; table inet cut {{ {} {} }}", chain("input", "iifname"), chain("output", "oifname"));
        run(self.namespace.command("nft").arg(rules))?.success().map(drop)
    }
}
