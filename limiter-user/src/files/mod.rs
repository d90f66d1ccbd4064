//! Reading and replacing the files that people edit.

pub mod journal;
pub mod pcapng;
pub mod pipe;
mod wall_clock;

use std::{
    borrow::Cow,
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, fchown},
    path::Path,
    str::Utf8Chunk,
};

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;

/// Gives bytes as text, in UTF-8 or in what their byte order mark says.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

pub fn read_text(input: impl Read, max_bytes: u64) -> Result<String> {
    Ok(decode(&read_bytes(input, max_bytes)?).into_owned())
}

pub fn read_bytes(input: impl Read, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    input.take(max_bytes + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= max_bytes, "it is larger than the limit of {} MiB", max_bytes >> 20);
    Ok(bytes)
}

pub fn read(path: &Path, max_bytes: u64) -> Result<String> {
    let text = pipe::open(path).and_then(|file| read_text(file, max_bytes));
    text.with_context(|| format!("cannot read {}", path.display()))
}

/// A file's text, in a form that can be edited and turned back into the same bytes wherever it is unchanged.
pub struct Editable {
    pub text: String,
    encoding: &'static Encoding,
    byte_order_mark: Vec<u8>,
}

impl Editable {
    /// A byte that is not UTF-8, as in a Latin-1 comment, stands as the private-use character this far above it.
    const ESCAPE: u32 = 0x10_fe00;

    pub fn read(path: &Path, max_bytes: u64) -> Result<Self> {
        let bytes = pipe::open(path).and_then(|file| read_bytes(file, max_bytes));
        let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
        let (encoding, mark) = Encoding::for_bom(&bytes).unwrap_or((encoding_rs::UTF_8, 0));
        let escaped = |chunk: Utf8Chunk| {
            let invalid = chunk.invalid().iter().filter_map(|&byte| char::from_u32(Self::ESCAPE + u32::from(byte)));
            chunk.valid().chars().chain(invalid).collect::<String>()
        };
        let text = match encoding == encoding_rs::UTF_8 {
            true => bytes[mark..].utf8_chunks().map(escaped).collect(),
            false => encoding.decode(&bytes).0.into_owned(),
        };
        Ok(Self { text, encoding, byte_order_mark: bytes[..mark].into() })
    }

    pub fn encode(&self, text: &str) -> Vec<u8> {
        let mut bytes = self.byte_order_mark.clone();
        if self.encoding != encoding_rs::UTF_8 {
            let order = if self.encoding == encoding_rs::UTF_16LE { u16::to_le_bytes } else { u16::to_be_bytes };
            bytes.extend(text.encode_utf16().flat_map(order));
            return bytes;
        }
        for character in text.chars() {
            match u8::try_from(u32::from(character).wrapping_sub(Self::ESCAPE)) {
                Ok(byte) => bytes.push(byte),
                Err(_) => bytes.extend(character.encode_utf8(&mut [0; 4]).as_bytes()),
            }
        }
        bytes
    }
}

/// Replaces a file in one step that survives a power cut, keeping its owner, its mode, its ACL and other extended
/// attributes, and any symbolic link to it.
pub fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || -> Result<()> {
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder = target.parent().context("it is not in a folder")?;
        // Named for its target, so that what a killed writer left can be told from other writers' files.
        let prefix =
            format!(".limiter-{:08x}-", crc32fast::hash(target.file_name().unwrap_or_default().as_encoded_bytes()));
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        for left in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes())) {
            _ = fs::remove_file(left.path());
        }
        // tempfile's errors name the random path, which would make each repeat of one fault look new.
        let made = tempfile::Builder::new().prefix(&prefix).tempfile_in(folder);
        let file = made.map_err(|error| io::Error::from(error.kind()))?;
        if let Ok(old) = fs::metadata(&target) {
            // The owner comes last, since only the owner may set the rest.
            copy_attributes(&target, file.path())?;
            file.as_file().set_permissions(old.permissions())?;
            fchown(&file, Some(old.uid()), Some(old.gid()))?;
        }
        file.as_file().write_all(contents)?;
        file.as_file().sync_all()?;
        file.persist(&target)?;
        Ok(File::open(folder)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    const ACL: &str = "system.posix_acl_access";
    // A new file inherits its folder's default ACL.
    _ = xattr::remove(to, ACL);
    for name in xattr::list(from).into_iter().flatten() {
        let copied = xattr::get(from, &name).and_then(|value| xattr::set(to, &name, &value.unwrap_or_default()));
        // Others, such as a security label, may be the kernel's own to set.
        copied.or_else(|error| if name == ACL { Err(error) } else { Ok(()) })?;
    }
    Ok(())
}

/// Makes a folder, and any above it, that only its owner can enter.
pub fn private_folder(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}
