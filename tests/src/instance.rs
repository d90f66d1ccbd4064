//! The real binary under an instance name of its own.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use aya::programs::{ProgramInfo, loaded_programs};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

use crate::{
    daemon::Daemon,
    namespace::Namespace,
    network::DEVICE,
    process::{Outcome, run, wait_for},
    status::{Breaker, Row, Status},
};

/// The configuration file, in the instance's folder.
pub const CONFIG: &str = "limiter.toml";

/// Runs `limiter` in a namespace, from a temporary folder. Dropping it removes all that it left.
pub struct Instance {
    name: String,
    binary: PathBuf,
    namespace: Namespace,
    folder: TempDir,
}

impl Instance {
    pub fn new(namespace: &Namespace) -> Result<Self> {
        Ok(Self {
            name: format!("test-{:08x}", fastrand::u32(..)),
            binary: binary()?,
            namespace: namespace.clone(),
            folder: TempDir::new()?,
        })
    }

    /// Puts a program that limits nothing on the veth. A veth hands its peer what XDP sends back only if it has one.
    pub fn receiving_resets(namespace: &Namespace) -> Result<Self> {
        let instance = Self::new(namespace)?;
        instance.start_with(&format!("interfaces = ['{DEVICE}']"))?.kill()?;
        Ok(instance)
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn pins(&self) -> PathBuf {
        Path::new("/sys/fs/bpf/limiter").join(&self.name)
    }

    /// Gives the program that the entry program jumps to, for which the folder of the pinned state is named.
    pub fn pipeline(&self) -> Result<Option<ProgramInfo>> {
        let ids = fs::read_dir(self.pins())?.flatten();
        let newest = ids.filter_map(|pin| pin.file_name().to_str()?.split_once('-')?.1.parse::<u32>().ok()).max();
        Ok(loaded_programs().flatten().find(|program| Some(program.id()) == newest))
    }

    pub fn socket(&self) -> PathBuf {
        format!("/run/limiter/{}.sock", self.name).into()
    }

    pub fn store(&self) -> PathBuf {
        Path::new("/var/lib/limiter").join(&self.name)
    }

    pub fn write(&self, file: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.folder().join(file), text)?)
    }

    pub fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(self.folder().join(file))?)
    }

    /// `limiter --instance NAME`, then these words.
    pub fn command(&self, words: &str) -> Command {
        self.complete(self.namespace.command(&self.binary), words)
    }

    /// A shell script in which `"$@"` is that command. What the script mounts, only it and its children see.
    pub fn script(&self, script: &str, words: &str) -> Command {
        let mut command = self.namespace.command("unshare");
        command.args(["--mount", "--propagation=slave", "sh", "-ec", script, "sh"]).arg(&self.binary);
        self.complete(command, words)
    }

    fn complete(&self, mut command: Command, words: &str) -> Command {
        command.args(["--instance", &self.name]).args(words.split_whitespace());
        command.current_dir(self.folder()).env_remove("RUST_BACKTRACE");
        command
    }

    /// Runs a command that may fail.
    pub fn attempt(&self, words: &str) -> Result<Outcome> {
        run(&mut self.command(words))
    }

    /// Runs a command that must succeed, and returns what it prints.
    pub fn cli(&self, words: &str) -> Result<String> {
        self.attempt(words)?.success()
    }

    pub fn status(&self) -> Result<Status> {
        self.json("status")
    }

    /// Gives the count of dropped packets, without the time that it takes to start a command.
    pub fn dropped(&self) -> Result<u64> {
        let (mut socket, mut line) = (UnixStream::connect(self.socket())?, String::new());
        socket.write_all(b"\"status\"\n")?;
        BufReader::new(socket).read_line(&mut line)?;
        serde_json::from_str::<Value>(&line)?["ok"]["dropped"]["packets"].as_u64().context("the daemon gave no status")
    }

    /// Gives the rows of `attacks`.
    pub fn attacks(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.json::<Value>("attacks")?["attacks"].take())?)
    }

    pub fn protect(&self) -> Result<Daemon> {
        Daemon::start(self, self.command(&format!("protect {DEVICE}")))
    }

    /// Waits for a service or a dependency to be in a state.
    pub fn await_breaker(&self, name: &str, state: &str) -> Result<Breaker> {
        let poll = || Ok(Some(self.status()?.breaker(name).clone()).filter(|breaker| breaker.state == state));
        wait_for(&format!("{name} to be {state}"), poll)
    }

    pub fn list(&self) -> Result<Vec<Row>> {
        self.json("list")
    }

    fn json<T: DeserializeOwned>(&self, verb: &str) -> Result<T> {
        let json = self.cli(&format!("{verb} --json"))?;
        serde_json::from_str(&json).with_context(|| format!("cannot read this {verb}: {json}"))
    }

    /// Starts `limiter run` with these words, and waits until it enforces.
    pub fn start(&self, words: &str) -> Result<Daemon> {
        Daemon::start(self, self.command(&format!("run {words}")))
    }

    /// Starts the daemon on `CONFIG`, after a script that sets up its own view of the mounts.
    pub fn restart_after(&self, script: &str) -> Result<Daemon> {
        Daemon::start(self, self.script(&format!("{script}\nexec \"$@\""), &format!("run --config {CONFIG}")))
    }

    /// Writes `text` to `CONFIG`, and starts the daemon on that.
    pub fn start_with(&self, text: &str) -> Result<Daemon> {
        self.write(CONFIG, text)?;
        self.restart()
    }

    /// Does the same, and waits for the specialised program, which is the one to be timed.
    pub fn start_specialised(&self, text: &str) -> Result<Daemon> {
        let daemon = self.start_with(text)?;
        wait_for("the specialised program", || Ok(self.status()?.specialised.then_some(()))).map(|()| daemon)
    }

    /// Starts the daemon on `CONFIG` as it now is.
    pub fn restart(&self) -> Result<Daemon> {
        self.start(&format!("--config {CONFIG}"))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        let _ = self.attempt("detach");
        let _ = fs::remove_dir_all(self.pins());
        let _ = fs::remove_dir_all(self.store());
        for extension in ["sock", "lock"] {
            let _ = fs::remove_file(self.socket().with_extension(extension));
        }
    }
}

/// `LIMITER_BIN`, or else the `limiter` that was built with this program.
pub fn binary() -> Result<PathBuf> {
    let path = match env::var_os("LIMITER_BIN") {
        Some(path) => std::path::absolute(path)?,
        // Cargo puts tests in folders beneath the one that has the binaries.
        None => (env::current_exe()?.ancestors().map(|folder| folder.join("limiter")))
            .find(|path| path.is_file())
            .unwrap_or("limiter".into()),
    };
    ensure!(path.is_file(), "{} is missing\n  fix: cargo build, or set LIMITER_BIN", path.display());
    Ok(path)
}
