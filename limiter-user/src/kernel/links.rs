//! Which interfaces run the program.

use std::{
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};

use super::{state, sys::Link};
use crate::host::{
    Framing, Interface, Mode,
    advice::{self, Finding, Level},
    device::Device,
};

pub const PREFIX: &str = "link-";

#[derive(Debug)]
pub struct Attachment {
    pub index: u32,
    pub mode: Mode,
    /// Why it fell back to generic mode.
    pub note: Option<String>,
    link: Link,
    pin: PathBuf,
}

impl Attachment {
    fn remove(&self) -> Result<()> {
        self.link.detach().context("cannot detach the program")?;
        // `detach` may have swept the folder already.
        _ = fs::remove_file(&self.pin);
        Ok(())
    }

    /// Whether its interface still exists.
    fn is_live(&self) -> bool {
        self.link.attachment().is_ok_and(|attachment| attachment.is_some())
    }
}

/// The links that are pinned in `folder` under names that start with `prefix`, with their paths.
pub fn pinned(folder: &Path, prefix: &str) -> Result<Vec<(PathBuf, Link)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let links = entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let open =
        |pin: PathBuf| Ok((pin.clone(), Link::open(&pin).with_context(|| format!("cannot open {}", pin.display()))?));
    links.map(|entry| open(entry.path())).collect()
}

#[derive(Debug)]
pub struct Links {
    folder: PathBuf,
    pub attached: Vec<Attachment>,
}

impl Links {
    /// Takes over what an earlier daemon left attached, and gives the id of the newest program among that whose
    /// state is pinned.
    pub fn adopt(folder: &Path) -> Result<(Self, Option<u32>)> {
        let (mut attached, mut newest) = (Vec::new(), None);
        for (pin, link) in pinned(folder, PREFIX)? {
            let Some((index, program)) = link.attachment()? else {
                fs::remove_file(&pin)?;
                continue;
            };
            let here = Interface::by_index(index)?.and_then(|interface| interface.program);
            let Some((mode, _)) = here.filter(|&(_, id)| id == program) else {
                bail!(
                    "this instance is still in force in another network namespace\n  \
                     fix: give this one a name of its own with --instance\n   or: remove that one with `detach`"
                );
            };
            newest = newest.max(Some((state::folder(folder, program).exists(), program)));
            attached.push(Attachment { index, mode, note: None, link, pin });
        }
        Ok((Self { folder: folder.into(), attached }, newest.map(|(_, program)| program)))
    }

    /// Forgets the links whose interfaces have been deleted.
    pub fn prune(&mut self) {
        for gone in self.attached.extract_if(.., |attachment| !attachment.is_live()) {
            _ = fs::remove_file(gone.pin);
        }
    }

    /// Puts `program` on just these interfaces. After a failure, every interface runs `previous` again.
    pub fn switch(
        &mut self,
        program: BorrowedFd,
        previous: Option<BorrowedFd>,
        wanted: &[Interface],
        mode: Option<Mode>,
    ) -> Result<()> {
        self.prune();
        let old = self.attached.len();
        let stays = |attachment: &Attachment| wanted.iter().any(|interface| interface.index == attachment.index);
        let mut updated = 0;
        let mut attempt = || {
            // What is likeliest to fail comes first.
            for interface in wanted {
                match self.attached.iter().find(|attachment| attachment.index == interface.index) {
                    None => self.attached.push(attach(&self.folder, program, interface, mode)?),
                    Some(attachment) if mode.is_none_or(|mode| mode == attachment.mode) => {}
                    Some(Attachment { mode, .. }) => bail!(
                        "{} is still limited in {mode} mode, and a change of mode leaves a gap\n  \
                         fix: run `detach` first\n   or: use --mode {mode}",
                        interface.name
                    ),
                }
            }
            for attachment in &self.attached[..old] {
                if stays(attachment) && previous.is_none_or(|previous| previous.as_raw_fd() != program.as_raw_fd()) {
                    attachment.link.update(program).context("the driver refused the new program")?;
                }
                updated += 1;
            }
            Ok(())
        };
        if let Err(error) = attempt() {
            self.attached.drain(old..).for_each(|attachment| _ = attachment.remove());
            if let Some(previous) = previous {
                self.attached[..updated].iter().for_each(|attachment| _ = attachment.link.update(previous));
            }
            return Err(error);
        }
        for leaving in self.attached.extract_if(.., |attachment| !stays(attachment)) {
            _ = leaving.remove().inspect_err(|error| log::warn!("{error:#}"));
        }
        Ok(())
    }
}

fn attach(folder: &Path, program: BorrowedFd, interface: &Interface, wanted: Option<Mode>) -> Result<Attachment> {
    let &Interface { ref name, index, framing, .. } = interface;
    let findings = advice::examine(interface, &Device::read(name));
    let occupant = advice::program(interface).map(|(finding, _)| finding);
    if let Some(failure) = findings.iter().chain(&occupant).find(|finding| finding.level == Level::Failure) {
        bail!(failure.in_full());
    }

    let native = match wanted {
        Some(Mode::Generic) => None,
        // A tun device takes a native program, but would not run it on every packet.
        _ if framing == Framing::Bare => Some(Err(io::ErrorKind::Unsupported.into())),
        _ => Some(Link::create(program, index, Mode::Native)),
    };
    let (link, mode, note) = match native.map(|link| link.map_err(|error| refusal(name, &findings, &error))) {
        Some(Ok(link)) => (link, Mode::Native, None),
        Some(Err((why, fixes))) if wanted == Some(Mode::Native) => {
            let fixes = if fixes.is_empty() { String::new() } else { fixes.join("\n  and: ") + "\n   or: " };
            bail!(
                "{name} cannot run XDP in native mode: {why}\n  fix: {fixes}limiter run {name} --mode generic   (slower)"
            )
        }
        fallback => {
            let link = Link::create(program, index, Mode::Generic);
            let link = link.map_err(|error| anyhow!("cannot attach to {name}: {}", refusal(name, &[], &error).0))?;
            let note = fallback.and_then(Result::err).map(|(why, fixes)| [vec![why], fixes].concat().join("; fix: "));
            (link, Mode::Generic, note)
        }
    };
    let pin = folder.join(format!("{PREFIX}{index}"));
    link.pin(&pin).with_context(|| format!("cannot pin {}", pin.display()))?;
    Ok(Attachment { index, mode, note, link, pin })
}

/// Drivers answer with a bare error number, so the likely causes are those that `doctor` would give.
fn refusal(name: &str, findings: &[Finding], error: &io::Error) -> (String, Vec<String>) {
    let causes: Vec<_> = findings.iter().filter(|finding| finding.level != Level::Ok).collect();
    match error.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) => {
            ("it, or a device above or below it, runs another XDP program".into(), Vec::new())
        }
        _ if causes.is_empty() => {
            let fix = format!("look in `dmesg` for the reason, or try a lower MTU or fewer queues (ethtool -L {name})");
            (format!("its driver answered \"{error}\""), vec![fix])
        }
        _ => {
            let why: Vec<_> = causes.iter().map(|cause| cause.message.as_str()).collect();
            (why.join("; "), causes.iter().filter_map(|cause| cause.fix.clone()).collect())
        }
    }
}
