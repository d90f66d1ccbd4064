//! Loading the BPF object, with a policy's settings and the daemon's maps.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::{
    Ebpf, EbpfLoader, TestRun, TestRunOptions,
    maps::MapData,
    programs::{Program, ProgramError, SchedClassifier, Xdp},
};
use limiter_ebpf::{
    abi::settings::Settings,
    base::time::{Moment, Nanos},
};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

use super::relocations;
use crate::{
    files::private_folder,
    linux::host::{advice::Severity, requirements},
    types::error::Hinted,
};

/// These are built from `limiter-ebpf` by `cargo xtask build-ebpf`.
pub const XDP: &[u8] = aya::include_bytes_aligned!("../../../bpf/xdp.o");
pub const TC: &[u8] = aya::include_bytes_aligned!("../../../bpf/tc.o");
pub const SETTINGS: &str = ".rodata.settings";
const MAPS: [&str; 13] = [
    "SPECIALISED",
    "TC_PIPELINE",
    "PIPELINE",
    "NOTICES",
    "LIST",
    "COUNTERS",
    "BANS",
    "OFFENCES",
    "SAMPLES",
    "GATES",
    "CALLEES",
    "HANDSHAKES",
    "AYA_LOGS",
];

/// aya takes existing maps only by their pins, so each load passes them through a folder.
pub struct Loader {
    stage: PathBuf,
}

impl Loader {
    pub fn new(stage: PathBuf) -> Self {
        Self { stage }
    }

    /// Says where the last load's maps are pinned, each under its name in the object.
    pub fn stage(&self) -> &Path {
        &self.stage
    }

    /// A map that is not given is made as the object declares it.
    pub fn load(&self, built: &[u8], settings: &Settings, maps: &[(&str, &MapData)]) -> Result<Ebpf> {
        _ = fs::remove_dir_all(&self.stage);
        private_folder(&self.stage)?;
        for (name, map) in maps {
            map.pin(self.stage.join(name))?;
        }
        let file = object::File::parse(built).ok().context("the BPF object is damaged")?;
        let section = file.section_by_name(SETTINGS).and_then(|section| section.file_range());
        let (start, _) = section
            .filter(|&(_, size)| size == size_of::<Settings>() as u64)
            .context("the BPF object is out of date")?;
        let mut words = vec![0u64; built.len().div_ceil(8)];
        let object = &mut bytemuck::cast_slice_mut(&mut words)[..built.len()];
        object.copy_from_slice(built);
        object[start as usize..][..size_of::<Settings>()].copy_from_slice(bytemuck::bytes_of(settings));
        for symbol in file.symbols() {
            let Some((_, map)) = maps.iter().find(|(name, _)| symbol.name() == Ok(name)) else { continue };
            let section = symbol.section_index().and_then(|index| file.section_by_index(index).ok()?.file_range());
            let start = section.context("the BPF object is damaged")?.0 + symbol.address();
            // aya takes a pinned map only if its declaration has the same size and flags, which follow three words.
            let (info, declaration) = (map.info()?, bytemuck::cast_slice_mut(&mut object[start as usize..][..20]));
            declaration[3..].copy_from_slice(&[info.max_entries(), info.map_flags()]);
        }
        let code = file.sections().filter(|section| section.kind() == SectionKind::Text);
        for (start, size) in code.filter_map(|section| section.file_range()) {
            relocations::fill(
                bytemuck::cast_slice_mut(&mut object[start as usize..][..size as usize]),
                settings,
                maps,
                &[],
            )?;
        }
        let mut aya = EbpfLoader::new();
        for name in MAPS {
            aya.map_pin_path(name, self.stage.join(name));
        }
        aya.load(object).context("the kernel refused the BPF object; in a container, limiter needs the host's root")
    }
}

/// Has the kernel verify one program of a loaded object.
pub fn verify<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Xdp> {
    Ok(verify_any(object, name)?.try_into()?)
}

pub fn verify_any<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut Program> {
    let (started, program) = (Instant::now(), object.program_mut(name).context("the BPF object is out of date")?);
    match program {
        Program::SchedClassifier(program) => program.load(),
        program => <&mut Xdp>::try_from(program)?.load(),
    }
    .map_err(refusal)?;
    let program = object.program_mut(name).context("the BPF object is out of date")?;
    if let Some(count) = program.info().ok().and_then(|info| info.verified_instruction_count()) {
        log::debug!("the verifier followed {count} instructions of {name} in {:.1?}", started.elapsed());
    }
    Ok(program)
}

pub fn classifier<'a>(object: &'a mut Ebpf, name: &str) -> Result<&'a mut SchedClassifier> {
    Ok(object.program_mut(name).context("the BPF object is out of date")?.try_into()?)
}

fn refusal(error: ProgramError) -> anyhow::Error {
    let ProgramError::LoadError { io_error, verifier_log } = error else { return error.into() };
    refused((io_error, verifier_log.to_string()))
}

/// Gives the end of the verifier's log, which is where it says why.
pub fn refused((io_error, log): (io::Error, String)) -> anyhow::Error {
    // Newer kernels end it with a line of statistics for each function.
    let lines: Vec<_> = log.lines().filter(|line| !line.starts_with("subprog ")).map(String::from).collect();
    let excerpt = lines[lines.len().saturating_sub(24)..].to_vec();
    let findings = [requirements::btf(), requirements::jit()];
    let causes = || findings.iter().filter(|finding| finding.level != Severity::Ok);
    let likely: String = causes().map(|cause| format!("; the likely cause: {}", cause.message)).collect();
    let message = format!("the kernel's verifier refused the program: {io_error}{likely}");
    Hinted { message, excerpt, fixes: causes().filter_map(|cause| cause.fix.clone()).collect() }.into()
}

/// The kernel's clocks, followed from one reading of them.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    pub tick: Duration,
    read: Moment,
    at: Instant,
}

impl Clocks {
    /// The coarse clock's resolution is the length of a tick.
    pub fn tick() -> Duration {
        Duration::from_nanos(rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse).tv_nsec as u64)
    }

    pub fn read(object: &mut Ebpf) -> Result<Self> {
        let mut frame = [0; 64];
        let options = TestRunOptions { data_in: Some(&[0; 64]), data_out: Some(&mut frame), ..TestRunOptions::new() };
        verify(object, "limiter_clocks")?.test_run(options).context("cannot read the kernel's clocks")?;
        Ok(Self {
            tick: Self::tick(),
            read: bytemuck::pod_read_unaligned(&frame[..size_of::<Moment>()]),
            at: Instant::now(),
        })
    }

    pub fn now(&self) -> Moment {
        let advanced = |Nanos(reading)| Nanos(reading + self.at.elapsed().as_nanos() as u64);
        Moment { coarse: advanced(self.read.coarse), fine: advanced(self.read.fine) }
    }
}

/// Gives the name of any program that is loaded.
pub fn program_name(id: u32) -> Option<String> {
    let info = aya::programs::loaded_programs().flatten().find(|info| info.id() == id)?;
    info.name_as_str().map(String::from)
}
