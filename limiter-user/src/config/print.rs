//! Prints a configuration as one text that loads again from any folder, but for its secrets.

use std::path::Path;

use anyhow::Result;
use toml_edit::{Array, ArrayOfTables, DocumentMut, Item, Table};

use super::{Config, ListSource, Texts, edit, key, redact::redact};

/// `config` is what `texts` give, and lies in `folder`. Any `interfaces` take the place of the file's.
pub fn printed(texts: &Texts, config: &Config, folder: &Path, interfaces: &[String]) -> Result<String> {
    let absolute = |path: &Path| folder.join(path).to_string_lossy().into_owned();
    let mut document = merged(texts)?;
    if !interfaces.is_empty() {
        edit::assign(document.as_table_mut(), key::INTERFACES, Array::from_iter(interfaces).into());
    }
    for (key, paths) in [(key::ALLOW_FILES, &config.allow_files), (key::BLOCK_FILES, &config.block_files)] {
        if paths.iter().any(|path| path.is_relative()) {
            edit::assign(
                document.as_table_mut(),
                key,
                paths.iter().map(|path| absolute(path)).collect::<Array>().into(),
            );
        }
    }
    for (table, list) in edit::tables_of(&mut document, key::LIST).into_iter().zip(&config.lists) {
        match &list.source {
            ListSource::File(path) => edit::assign(table, key::FILE, absolute(path).into()),
            ListSource::Url { ca: Some(path), .. } => edit::assign(table, key::CA_FILE, absolute(path).into()),
            _ => {}
        }
    }
    if let Some((fleet, table)) = config.fleet.as_ref().zip(document.remove(key::FLEET)) {
        let mut printed = Table::from_iter([(key::URL, fleet.url.to_string()), (key::NAME, fleet.name.clone())]);
        printed.extend(fleet.host.clone().map(|host| (key::HOST, host)));
        printed.extend(fleet.files.named().map(|(key, path)| (key, absolute(path))));
        printed.set_position(table.as_table().and_then(Table::position));
        document.insert(key::FLEET, printed.into());
    }
    redact(&mut document);
    Ok(document.to_string())
}

/// Gives the main file with the tables of the others in place of its `include`.
fn merged(texts: &Texts) -> Result<DocumentMut> {
    let mut documents = texts.0.iter().map(|file| file.text.parse()).collect::<Result<Vec<DocumentMut>, _>>()?;
    documents[0].remove(key::INCLUDE);
    for key in [key::LIST, key::RULE, key::SERVICE, key::DEPENDENCY].into_iter().filter(|_| texts.0.len() > 1) {
        let tables = documents.iter_mut().flat_map(|document| edit::tables_of(document, key));
        let tables: ArrayOfTables = tables.map(|table| edit::owned(table)).collect();
        documents[0].remove(key);
        documents[0].extend((!tables.is_empty()).then_some((key, Item::ArrayOfTables(tables))));
    }
    Ok(documents.swap_remove(0))
}
