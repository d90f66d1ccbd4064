//! Checks that imports run in one direction.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result, bail, ensure};
use syn::{ItemMod, ItemUse, UseTree, visit::Visit};

use crate::folders::workspace;

/// A module may import only from the lines below its own. Those on one line may not import each other.
const PACKET_PATH: &[&str] = &[
    "pipeline",
    "stages::parse stages::classify stages::lists stages::bans stages::exemptions stages::services stages::limits \
     stages::fragments stages::replies stages::state stages::challenge stages::answer stages::count \
     stages::delay",
    "stages",
    "env",
    "abi",
    "algorithms",
    "collections",
    "net",
    "base",
];
const USER: &[&str] = &[
    "cli",
    "daemon",
    "linux",
    "sim",
    "api",
    "lists bans breakers fleet protect",
    "compile specialise",
    "state",
    "config",
    "files",
    "types testing",
];

/// A path from the crate's root.
type Module = Vec<String>;

pub fn check() -> Result<()> {
    let packet_path = imports("limiter-ebpf")?;
    check_layers(&packet_path, PACKET_PATH)?;
    check_cycles(&packet_path)?;
    check_layers(&imports("limiter-user")?, USER)
}

fn check_layers(imports: &BTreeMap<Module, Vec<Module>>, layers: &[&'static str]) -> Result<()> {
    let layer = |path: &Module| {
        let names =
            layers.iter().enumerate().flat_map(|(line, names)| names.split_whitespace().map(move |it| (line, it)));
        let mut holding =
            names.filter(|(_, name)| path.starts_with(&Vec::from_iter(name.split("::").map(String::from))));
        holding.next().with_context(|| format!("{} is in no layer\n  fix: add it in {}", path.join("::"), file!()))
    };
    for (module, paths) in imports {
        for path in paths {
            let ((line, from), (other, to)) = (layer(module)?, layer(path)?);
            ensure!(
                from == to || line < other,
                "{} imports {}, which is not below it",
                module.join("::"),
                path.join("::")
            );
        }
    }
    Ok(())
}

/// Fails if files import each other, by however long a way.
fn check_cycles(imports: &BTreeMap<Module, Vec<Module>>) -> Result<()> {
    let file_of = |path: &Module| imports.keys().filter(|file| path.starts_with(file)).max_by_key(|file| file.len());
    let mut left: Vec<_> = imports.keys().collect();
    while !left.is_empty() {
        let waits =
            |file: &&Module| imports[*file].iter().filter_map(file_of).any(|to| to != *file && left.contains(&to));
        let waiting: Vec<_> = left.iter().copied().filter(waits).collect();
        if waiting.len() == left.len() {
            bail!(
                "there is a cycle of imports among {}",
                Vec::from_iter(left.iter().map(|it| it.join("::"))).join(", ")
            );
        }
        left = waiting;
    }
    Ok(())
}

/// Gives the paths within a crate that each of its library's files names. Tests may import anything.
fn imports(package: &str) -> Result<BTreeMap<Module, Vec<Module>>> {
    let (root, mut all, mut tests) = (workspace().join(package).join("src"), BTreeMap::new(), Vec::new());
    for file in glob::glob(&format!("{}/**/*.rs", glob::Pattern::escape(&root.to_string_lossy())))? {
        let file = file?;
        let name = file.strip_prefix(&root)?.with_extension("");
        let module: Module =
            name.iter().map(|part| part.to_string_lossy().into()).filter(|part| part != "mod").collect();
        if !["bin", "lib", "main"].contains(&module[0].as_str()) {
            let mut finder = Finder { module: &module, paths: Vec::new(), tests: &mut tests };
            finder.visit_file(&syn::parse_file(&fs::read_to_string(&file)?)?);
            all.insert(module.clone(), finder.paths);
        }
    }
    all.retain(|module, _| !tests.contains(module));
    Ok(all)
}

struct Finder<'a> {
    module: &'a Module,
    paths: Vec<Module>,
    tests: &'a mut Vec<Module>,
}

impl Finder<'_> {
    fn note(&mut self, path: Module) {
        let supers = path.iter().take_while(|part| *part == "super").count();
        let (base, rest) = match path[0].as_str() {
            "crate" => (&[][..], &path[1..]),
            "self" => (&self.module[..], &path[1..]),
            "super" => (&self.module[..self.module.len() - supers], &path[supers..]),
            _ => return,
        };
        // A path with nothing after its start is `self` as a value, or a visibility.
        self.paths.extend((!rest.is_empty()).then(|| [base, rest].concat()));
    }

    fn note_tree(&mut self, prefix: &[String], tree: &UseTree) {
        let longer = |ident: &syn::Ident| [prefix, &[ident.to_string()]].concat();
        match tree {
            UseTree::Path(path) => self.note_tree(&longer(&path.ident), &path.tree),
            UseTree::Group(group) => group.items.iter().for_each(|tree| self.note_tree(prefix, tree)),
            UseTree::Name(syn::UseName { ident }) | UseTree::Rename(syn::UseRename { ident, .. }) => {
                self.note(longer(ident))
            }
            UseTree::Glob(_) => self.note(prefix.into()),
        }
    }
}

impl Visit<'_> for Finder<'_> {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.note_tree(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        self.note(path.segments.iter().map(|segment| segment.ident.to_string()).collect());
        syn::visit::visit_path(self, path);
    }

    fn visit_item_mod(&mut self, item: &ItemMod) {
        if item.attrs.iter().any(|attribute| attribute.parse_args::<syn::Ident>().is_ok_and(|word| word == "test")) {
            self.tests.push([self.module, &[item.ident.to_string()][..]].concat());
        } else {
            syn::visit::visit_item_mod(self, item);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn graph(edges: &[(&str, &str)]) -> BTreeMap<Module, Vec<Module>> {
        let path = |text: &str| text.split("::").map(String::from).collect();
        edges.iter().map(|(from, to)| (path(from), vec![path(to)])).collect()
    }

    #[test]
    fn an_import_upwards_or_between_stages_is_refused() {
        let check = |from, to| check_layers(&graph(&[(from, to)]), PACKET_PATH);
        assert!(check("stages::bans", "stages::Flow").is_ok() && check("abi::rule", "net::packet::Packet").is_ok());
        assert!(check("net::frame", "env::Env").is_err() && check("stages::bans", "stages::lists::run").is_err());
        assert!(check("stages::new", "nowhere").is_err());
    }

    #[test]
    fn a_cycle_within_a_layer_is_refused() {
        assert!(check_cycles(&graph(&[("net::a", "net::b::B"), ("net::b", "net::b::C")])).is_ok());
        assert!(check_cycles(&graph(&[("net::a", "net::b::B"), ("net::b", "net::a::A")])).is_err());
    }
}
