//! Building the BPF programs.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{
    folders::workspace,
    process::{Run, step},
    stack,
    toolchain::{LIBRARY, Toolchain},
};

const TARGET: &str = "bpfel-unknown-none";
/// The objects that the `limiter` binary embeds, by their targets. They are committed, so users need no BPF toolchain.
const COMMITTED: [(&str, &str); 2] =
    [("limiter-xdp", "limiter-user/bpf/xdp.o"), ("limiter-tc", "limiter-user/bpf/tc.o")];

pub struct Builder {
    toolchain: Toolchain,
    /// Apart from the host's builds, which the different flags would otherwise invalidate.
    target_dir: PathBuf,
    /// Where cargo unpacks the dependencies.
    registry: PathBuf,
}

impl Builder {
    pub fn new() -> Result<Self> {
        let toolchain = Toolchain::install()?;
        let mut cargo = toolchain.cargo();
        cargo.args(["metadata", "--quiet", "--format-version=1", "--filter-platform", TARGET]);
        let metadata: Value = serde_json::from_str(&cargo.read()?)?;
        let registry = (metadata["packages"].as_array().into_iter().flatten())
            .find(|package| package["name"] == "aya-ebpf")
            .and_then(|package| Path::new(package["manifest_path"].as_str()?).ancestors().nth(2))
            .context("cargo metadata does not say where aya-ebpf is")?;
        let target_dir = metadata["target_directory"].as_str().context("no target folder")?;
        Ok(Self { toolchain, target_dir: Path::new(target_dir).join("ebpf"), registry: registry.to_owned() })
    }

    /// Rebuilds the committed objects.
    pub fn update(&self) -> Result<()> {
        self.each_object(|path, object, is_current| {
            // An untouched file spares cargo a rebuild of the binary.
            if !is_current {
                fs::write(workspace().join(path), object)?;
            }
            step("Built", &format!("{path} ({} bytes)", object.len()));
            Ok(())
        })
    }

    /// Fails unless the committed objects are what the source builds to.
    pub fn check(&self) -> Result<()> {
        self.each_object(|path, _, is_current| {
            ensure!(
                is_current,
                "{path} is not what the source builds to\n  fix: cargo xtask build-ebpf, and commit the result"
            );
            step("Checked", &format!("{path} matches the source"));
            Ok(())
        })
    }

    /// Gives `visit` each object's path, its bytes, and whether the file has them. Then it checks their stacks.
    fn each_object(&self, visit: impl Fn(&str, &[u8], bool) -> Result<()>) -> Result<()> {
        // Together they build side by side.
        self.cargo("build").args(COMMITTED.iter().flat_map(|&(bin, _)| ["--bin", bin])).run()?;
        let mut objects = Vec::new();
        for (bin, path) in COMMITTED {
            let object = fs::read(self.build(bin)?)?;
            visit(path, &object, fs::read(workspace().join(path)).is_ok_and(|committed| committed == object))?;
            objects.push(object);
        }
        objects.iter().try_for_each(|object| check_stack(object))
    }

    /// Builds one program, and returns its object: BTF and symbols, but no DWARF.
    pub fn build(&self, bin: &str) -> Result<PathBuf> {
        self.cargo("build").args(["--bin", bin]).run()?;
        let linked = self.target_dir.join(TARGET).join("bpf").join(bin);
        let object = linked.with_extension("o");
        self.toolchain.objcopy()?.arg("--strip-debug").arg(&linked).arg(&object).run()?;
        Ok(object)
    }

    pub fn lint(&self) -> Result<()> {
        self.cargo("clippy").args(["--lib", "--bins", "--", "-Dwarnings"]).run()
    }

    fn cargo(&self, verb: &str) -> Command {
        let library = self.toolchain.sysroot.join(LIBRARY);
        let remap = |from: &Path, to| format!("--remap-path-prefix={}={to}", from.display());
        let flags = [
            // The programs read no registers, so one value serves every architecture.
            "--cfg=bpf_target_arch=\"x86_64\"".to_owned(),
            "-Ctarget-cpu=v3".to_owned(),
            "-Clink-arg=--btf".to_owned(),
            // Else an address is read a byte at a time. The kernel allows it on x86-64 and arm64.
            "-Clink-arg=--cpu-features=+allows-misaligned-mem-access".to_owned(),
            // Closures and iterators too. A BPF function takes five arguments, and a call is dear.
            "-Clink-arg=--llvm-args=--inline-threshold=100000".to_owned(),
            format!("-Clinker={}", self.toolchain.linker.display()),
            // The linker runs in the workspace, so it finds these files and quotes their lines in
            // the BTF, for the verifier's log. The last prefix that matches wins.
            remap(&workspace(), "."),
            remap(&self.registry, "registry"),
            remap(&library, "library"),
        ];
        let mut cargo = self.toolchain.cargo_with_library_source();
        cargo
            .args([verb, "--quiet", "--package", "limiter-ebpf", "--features", "programs"])
            .args(["--profile", "bpf", "--target", TARGET, "-Zbuild-std=core", "--target-dir"])
            .arg(&self.target_dir)
            .env("CARGO_INCREMENTAL", "0")
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        cargo
    }
}

fn check_stack(object: &[u8]) -> Result<()> {
    let chain = stack::deepest(object)?;
    chain.check().inspect(|()| step("Checked", &chain.to_string()))
}
