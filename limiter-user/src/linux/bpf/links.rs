//! Which interfaces run the program.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};

use limiter_ebpf::abi::settings::Interfaces;

use super::{Attachment, entry::EntryProgram, hooks, pins, program::program_name, sys::BpfLink};
use crate::{
    linux::host::{
        Framing, Interface, Mode,
        advice::{self, Finding, Severity},
        device::Device,
    },
    types::error::Hinted,
};

pub const PREFIX: &str = "link-";
/// A pin with this and an index says that the interface is limited at the traffic-control hook.
const TC_PREFIX: &str = "tc-";

#[derive(Debug)]
struct Attached {
    attachment: Attachment,
    /// The id of its program. That is the entry program, unless a version without one has left the link.
    program: u32,
    /// At the traffic-control hook it has none of its own.
    link: Option<BpfLink>,
    pin: PathBuf,
}

impl Attached {
    fn remove(&self) -> Result<()> {
        self.link.iter().try_for_each(BpfLink::detach).context("cannot detach the program")?;
        // `detach` may have swept the folder already.
        _ = fs::remove_file(&self.pin);
        Ok(())
    }

    /// Says whether its interface still exists.
    fn is_live(&self) -> bool {
        match &self.link {
            Some(link) => link.attachment().is_ok_and(|attachment| attachment.is_some()),
            None => !matches!(Interface::by_index(self.attachment.index), Ok(None)),
        }
    }
}

/// Gives the links that are pinned in `folder` under names that start with `prefix`, with their paths.
pub fn pinned(folder: &Path, prefix: &str) -> Result<Vec<(PathBuf, BpfLink)>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let links = entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let open = |pin: PathBuf| {
        Ok((pin.clone(), BpfLink::open(&pin).with_context(|| format!("cannot open {}", pin.display()))?))
    };
    links.map(|entry| open(entry.path())).collect()
}

/// Gives the interfaces that are limited at the traffic-control hook.
pub fn at_tc(folder: &Path) -> Vec<u32> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let marked = names.filter_map(|name| name.to_str()?.strip_prefix(TC_PREFIX)?.parse().ok());
    marked.filter(|&index| hooks::is_attached(folder, index)).collect()
}

fn tc_pin(folder: &Path, index: u32) -> PathBuf {
    folder.join(format!("{TC_PREFIX}{index}"))
}

fn tc_attachment(folder: &Path, entry: &EntryProgram, index: u32, note: Option<String>) -> Attached {
    let (attachment, pin) = (Attachment { index, mode: Mode::Tc, note }, tc_pin(folder, index));
    Attached { attachment, program: entry.id, link: None, pin }
}

#[derive(Debug)]
pub struct Links {
    folder: PathBuf,
    attached: Vec<Attached>,
}

impl Links {
    /// Takes over what an earlier daemon left attached, and gives the id of the newest pipeline among that
    /// whose state is pinned.
    pub fn adopt(folder: &Path, entry: &EntryProgram) -> Result<(Self, Option<u32>)> {
        let (mut attached, mut newest) = (Vec::new(), None);
        for (pin, link) in pinned(folder, PREFIX)? {
            let Some((index, program)) = link.attachment()? else {
                fs::remove_file(&pin)?;
                continue;
            };
            let here = Interface::by_index(index)?.and_then(|interface| interface.program);
            let Some((mode, _)) = here.filter(|&(_, id)| id == program) else {
                bail!(
                    Hinted::new("this instance is still in force in another network namespace")
                        .fix("give this one a name of its own with --instance")
                        .fix("remove that one with `detach`")
                );
            };
            let pipeline = if program == entry.id { entry.pipeline() } else { Some(program) };
            newest = newest.max(pipeline.map(|pipeline| (pins::folder(folder, pipeline).exists(), pipeline)));
            attached.push(Attached {
                attachment: Attachment { index, mode, note: None },
                program,
                link: Some(link),
                pin,
            });
        }
        for index in at_tc(folder) {
            newest = newest.max(entry.pipeline().map(|pipeline| (pins::folder(folder, pipeline).exists(), pipeline)));
            attached.push(tc_attachment(folder, entry, index, None));
        }
        Ok((Self { folder: folder.into(), attached }, newest.map(|(_, program)| program)))
    }

    pub fn any_runs(&self, entry: &EntryProgram) -> bool {
        self.attached.iter().any(|attachment| attachment.program == entry.id)
    }

    pub fn attachments(&mut self) -> Vec<Attachment> {
        self.prune();
        self.attached.iter().map(|own| own.attachment.clone()).collect()
    }

    /// Forgets the links whose interfaces have been deleted.
    fn prune(&mut self) {
        for gone in self.attached.extract_if(.., |attachment| !attachment.is_live()) {
            _ = fs::remove_file(gone.pin);
        }
    }

    /// Has just these interfaces run the entry program, and calls `commit` once all that is likely to fail is done.
    /// After a failure, the same interfaces are limited as before.
    pub fn switch(
        &mut self,
        entry: &mut EntryProgram,
        wanted: &[Interface],
        mode: Option<Mode>,
        at_tc: &Interfaces,
        commit: impl FnOnce(&mut EntryProgram) -> Result<()>,
    ) -> Result<()> {
        self.prune();
        let old = self.attached.len();
        let stays =
            |Attached { attachment, .. }: &Attached| wanted.iter().any(|interface| interface.index == attachment.index);
        let attempt = || {
            for interface in wanted {
                match self
                    .attached
                    .iter()
                    .map(|own| &own.attachment)
                    .find(|attachment| attachment.index == interface.index)
                {
                    None if at_tc.contains(interface.index) => {
                        self.attached.push(attach_tc(&self.folder, entry, interface, mode)?)
                    }
                    None => self.attached.push(attach(&self.folder, entry, interface, mode)?),
                    Some(attachment) if mode.is_none_or(|mode| mode == attachment.mode) => {}
                    Some(Attachment { mode, .. }) => bail!(
                        Hinted::new(format!(
                            "{} is still limited in {mode} mode, and a change of mode leaves a gap",
                            interface.name
                        ))
                        .fix("run `detach` first")
                        .fix(format!("use --mode {mode}"))
                    ),
                }
            }
            for attachment in self.attached.iter_mut().filter(|own| stays(own) && own.program != entry.id) {
                attachment
                    .link
                    .iter()
                    .try_for_each(|link| link.update(entry.descriptor()))
                    .context("the driver refused the new program")?;
                attachment.program = entry.id;
            }
            commit(entry)
        };
        if let Err(error) = attempt() {
            self.attached.drain(old..).for_each(|attachment| _ = attachment.remove());
            return Err(error);
        }
        for leaving in self.attached.extract_if(.., |attachment| !stays(attachment)) {
            _ = leaving.remove().inspect_err(|error| log::warn!("{error:#}"));
        }
        Ok(())
    }
}

fn refuse_failures<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> Result<()> {
    let failure = findings.into_iter().find(|finding| finding.level == Severity::Failure);
    failure.map_or(Ok(()), |failure| Err(failure.hinted().into()))
}

/// The hook is there already, and the policy's settings say which interfaces it limits.
fn attach_tc(folder: &Path, entry: &EntryProgram, interface: &Interface, wanted: Option<Mode>) -> Result<Attached> {
    refuse_failures(&advice::examine(interface, &Device::read(&interface.name)))?;
    let occupant = advice::program(interface, program_name).filter(|_| wanted.is_none());
    // Two instances on one device are more likely a mistake than a wish.
    if let Some((finding, _)) = occupant.as_ref().filter(|(_, name)| name.as_deref() == Some("limiter")) {
        bail!(finding.hinted());
    }
    let attached = tc_attachment(folder, entry, interface.index, occupant.map(|(finding, _)| finding.message));
    _ = fs::remove_file(&attached.pin);
    entry.tc_slot.pin(&attached.pin).with_context(|| format!("cannot pin {}", attached.pin.display()))?;
    Ok(attached)
}

fn attach(folder: &Path, entry: &EntryProgram, interface: &Interface, wanted: Option<Mode>) -> Result<Attached> {
    let program = entry.descriptor();
    let &Interface { ref name, index, framing, .. } = interface;
    let findings = advice::examine(interface, &Device::read(name));
    let occupant = advice::program(interface, program_name).map(|(finding, _)| finding);
    refuse_failures(findings.iter().chain(&occupant))?;

    let native = match wanted {
        Some(Mode::Generic) => None,
        // A tun device takes a native program, but would not run it on every packet.
        _ if framing == Framing::Bare => Some(Err(io::ErrorKind::Unsupported.into())),
        _ => Some(BpfLink::create(program, index, Mode::Native)),
    };
    let (link, mode, note) = match native.map(|link| link.map_err(|error| refusal(name, &findings, &error))) {
        Some(Ok(link)) => (link, Mode::Native, None),
        Some(Err((why, fixes))) if wanted == Some(Mode::Native) => {
            let fixes = [fixes.join(", and "), format!("limiter run {name} --mode generic   (slower)")];
            let error = Hinted::new(format!("{name} cannot run XDP in native mode: {why}"));
            bail!(fixes.into_iter().filter(|fix| !fix.is_empty()).fold(error, Hinted::fix))
        }
        fallback => {
            let link = BpfLink::create(program, index, Mode::Generic);
            let link = link.map_err(|error| anyhow!("cannot attach to {name}: {}", refusal(name, &[], &error).0))?;
            let note = fallback.and_then(Result::err).map(|(why, fixes)| [vec![why], fixes].concat().join("; fix: "));
            (link, Mode::Generic, note)
        }
    };
    // Its hook may have been taken off while no daemon ran.
    _ = fs::remove_file(tc_pin(folder, index));
    let pin = folder.join(format!("{PREFIX}{index}"));
    link.pin(&pin).with_context(|| format!("cannot pin {}", pin.display()))?;
    Ok(Attached { attachment: Attachment { index, mode, note }, program: entry.id, link: Some(link), pin })
}

/// Drivers answer with a bare error number, so the likely causes are those that `doctor` would give.
fn refusal(name: &str, findings: &[Finding], error: &io::Error) -> (String, Vec<String>) {
    let causes: Vec<_> = findings.iter().filter(|finding| finding.level != Severity::Ok).collect();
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
