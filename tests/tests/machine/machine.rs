//! A booted guest. Each of its network devices ends in a tap, in a namespace that has no way out.

use std::{
    env,
    io::{BufRead, BufReader, Write},
    net::{Ipv4Addr, SocketAddr},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use limiter_tests::{
    namespace::Namespace,
    process::{Process, wait_for},
    status::Status,
};
use tempfile::TempDir;

/// Where the guest has the package.
pub const PACKAGE: &str = "/var/tmp/limiter.deb";
/// What ends each answer of `test-shell.service`, before the exit status.
const END: &str = "@end ";
const TIMEOUT: Duration = Duration::from_secs(300);

/// A network device of the guest, by its PCI slot. udev renames it from `ethN` while the guest boots.
#[derive(Clone, Copy)]
pub struct Nic(u8);

impl Nic {
    pub const FIRST: Self = Self(3);
    /// It is missing until it is plugged in.
    pub const LATE: Self = Self(4);

    pub fn name(self) -> String {
        format!("ens{}", self.0)
    }

    pub fn guest(self) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, self.0, 1)
    }

    pub fn client(self) -> Ipv4Addr {
        Ipv4Addr::new(198, 18, self.0, 2)
    }

    fn mac(self) -> String {
        format!("02:00:00:00:00:{:02x}", self.0)
    }

    fn device(self) -> String {
        format!("virtio-net-pci,netdev=tap{0},addr={0},mac={1},romfile=", self.0, self.mac())
    }
}

pub struct Machine {
    pub client: Namespace,
    shell: BufReader<UnixStream>,
    monitor: UnixStream,
    qemu: Process,
    _folder: TempDir,
}

impl Machine {
    pub fn boot() -> Result<Self> {
        let [kernel, disk, package] = ["KERNEL", "DISK", "PACKAGE"].map(|name| {
            env::var(format!("LIMITER_MACHINE_{name}")).context("these tests need a guest\n  fix: cargo xtask vm")
        });
        let (client, folder, package) = (Namespace::new()?, TempDir::new()?, package?);
        let mut qemu = client.command("qemu-system-x86_64");
        qemu.args(["-accel", "tcg,thread=single", "-cpu", "max", "-smp", "2", "-m", "1G", "-nodefaults", "-snapshot"]);
        qemu.args(["-display", "none", "-serial", "stdio", "-serial", "unix:shell,server"]);
        qemu.args(["-monitor", "unix:monitor,server,nowait", "-kernel", &kernel?, "-append"]);
        qemu.arg("root=/dev/nvme0n1 rw console=ttyS0 quiet systemd.getty_auto=no");
        qemu.args(["-drive", &format!("file={},format=raw,if=none,id=root", disk?)]);
        qemu.args(["-device", "nvme,drive=root,serial=root,addr=8", "-device", &Nic::FIRST.device()]);
        qemu.args(["-drive", &format!("file={package},format=raw,if=none,id=package")]);
        qemu.args(["-device", "virtio-blk-pci,drive=package,addr=9"]);
        let mut networks = String::new();
        for nic @ Nic(slot) in [Nic::FIRST, Nic::LATE] {
            client.ip(&format!("tuntap add tap{slot} mode tap"))?;
            client.ip(&format!("address add {}/24 dev tap{slot}", nic.client()))?;
            client.ip(&format!("link set tap{slot} up"))?;
            qemu.args(["-netdev", &format!("tap,id=tap{slot},ifname=tap{slot},script=no,downscript=no")]);
            let (name, address) = (nic.name(), nic.guest());
            let network = format!("[Match]\nName={name}\n[Network]\nAddress={address}/24\n");
            networks += &format!("echo '{network}' > /etc/systemd/network/{name}.network\n");
        }
        let qemu = Process::spawn(qemu.current_dir(&folder))?;
        let connect = |name| {
            let connected = wait_for("QEMU to start", || Ok(UnixStream::connect(folder.path().join(name)).ok()));
            connected.with_context(|| qemu.stderr().unwrap_or_default())
        };
        let (shell, monitor) = (connect("shell")?, connect("monitor")?);
        shell.set_read_timeout(Some(TIMEOUT))?;
        let mut machine = Self { client, shell: BufReader::new(shell), monitor, qemu, _folder: folder };
        machine.answer()?;
        // A disk is whole sectors long.
        let length = std::fs::metadata(package)?.len();
        machine.run(&format!("{networks}networkctl reload; udevadm settle; head -c {length} /dev/vda > {PACKAGE}"))?;
        machine.await_address(Nic::FIRST)?;
        Ok(machine)
    }

    /// Whether a script succeeds, and what it prints.
    pub fn attempt(&mut self, script: &str) -> Result<(bool, String)> {
        writeln!(self.shell.get_mut(), "{}", script.replace('\\', r"\\").replace('\n', r"\n"))?;
        self.answer().with_context(|| format!("no answer to `{script}`"))
    }

    /// What a script prints that must succeed.
    pub fn run(&mut self, script: &str) -> Result<String> {
        let (succeeded, output) = self.attempt(script)?;
        if !succeeded {
            let (_, journal) = self.attempt("journalctl --no-pager --lines 30 --unit limiter")?;
            anyhow::bail!("`{script}` failed:\n{output}\n{journal}");
        }
        Ok(output)
    }

    /// Waits for a script to succeed.
    pub fn await_success(&mut self, script: &str) -> Result<()> {
        wait_for(&format!("`{script}`"), || Ok(self.attempt(script)?.0.then_some(())))
    }

    fn answer(&mut self) -> Result<(bool, String)> {
        let mut output = String::new();
        loop {
            let read = self.shell.read_line(&mut output);
            ensure!(read.is_ok_and(|read| read > 0), "the guest fell silent:\n{output}\n{}", self.qemu.stdout()?);
            if let Some((output, status)) = output.rsplit_once(END) {
                return Ok((status.trim() == "0", output.trim().into()));
            }
        }
    }

    pub fn reboot(&mut self) -> Result<()> {
        let boot = "cat /proc/sys/kernel/random/boot_id";
        let before = self.run(boot)?;
        // The shell is ended before it can answer, so the next answer is the greeting after the boot.
        self.attempt("systemctl reboot; sleep 600")?;
        ensure!(self.run(boot)? != before, "the guest did not reboot");
        self.await_address(Nic::FIRST)
    }

    pub fn plug_in(&mut self, nic: Nic) -> Result<()> {
        writeln!(self.monitor, "device_add {}", nic.device())?;
        self.await_address(nic)
    }

    fn await_address(&mut self, nic: Nic) -> Result<()> {
        self.await_success(&format!("ip address show {} | grep -q {}", nic.name(), nic.guest()))?;
        self.client.ip(&format!("neighbour replace {} lladdr {} dev tap{}", nic.guest(), nic.mac(), nic.0)).map(drop)
    }

    pub fn status(&mut self) -> Result<Status> {
        Ok(serde_json::from_str(&self.run("limiter status --json")?)?)
    }

    /// The datagrams that have got as far as the guest's UDP, where nothing listens for them.
    pub fn arrivals(&mut self) -> Result<u64> {
        Ok(self.run("grep '^Udp: [0-9]' /proc/net/snmp | cut -d' ' -f3")?.parse()?)
    }

    /// Sends datagrams to a port, and counts those that arrive.
    pub fn send(&mut self, nic: Nic, port: u16, count: u64) -> Result<u64> {
        let (before, socket) = (self.arrivals()?, self.client.udp(nic.client(), 0)?);
        (0..count).try_for_each(|_| socket.send_to(&[0; 32], SocketAddr::from((nic.guest(), port))).map(drop))?;
        Ok(self.arrivals()? - before)
    }
}
