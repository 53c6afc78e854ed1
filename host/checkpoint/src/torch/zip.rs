//! Finds the members of an uncompressed zip archive, with or without the zip64 extensions.
//!
//! The `zip` crate reserves memory for as many members as the archive claims to have, so it is not used.
//! The records are those of PKWARE's APPNOTE.TXT, section 4.3.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// An archive starts with the local header of its first member.
pub(super) const LOCAL_SIGNATURE: &[u8] = b"PK\x03\x04";
const LOCAL_BYTES: usize = 30;
const CENTRAL_SIGNATURE: &[u8] = b"PK\x01\x02";
const CENTRAL_BYTES: usize = 46;
const END_SIGNATURE: &[u8] = b"PK\x05\x06";
const END_BYTES: usize = 22;
const LOCATOR_SIGNATURE: &[u8] = b"PK\x06\x07";
const LOCATOR_BYTES: usize = 20;
const END64_SIGNATURE: &[u8] = b"PK\x06\x06";
const END64_BYTES: usize = 56;

/// The id of the extra field that holds the numbers which do not fit in 32 bits.
const ZIP64_FIELD: u64 = 1;

/// A member takes about 100 bytes of the directory, so this is enough for any pickle that can be read.
const MAX_DIRECTORY_BYTES: u64 = 4 << 20;

const DAMAGED: &str = "the zip archive's directory is damaged";

/// An archive's directory.
pub(super) struct Archive<'a> {
    file: &'a File,
    /// By their names, without the one folder that they are all in. `torch.save` names that after the file.
    members: HashMap<String, Member>,
    /// Where the members end.
    directory_start: u64,
}

struct Member {
    header_start: u64,
    size_bytes: u64,
    is_stored: bool,
}

impl<'a> Archive<'a> {
    pub fn read(file: &'a File, file_bytes: u64) -> Result<Self, String> {
        let (directory_start, directory_bytes) = find_directory(file, file_bytes)?;
        if directory_start.saturating_add(directory_bytes) > file_bytes {
            return Err(DAMAGED.to_owned());
        }
        if directory_bytes > MAX_DIRECTORY_BYTES {
            return Err(format!("the zip archive's directory takes more than {MAX_DIRECTORY_BYTES} bytes"));
        }
        let directory = read_at(file, directory_start, directory_bytes as usize).ok_or(DAMAGED)?;
        let (mut members, mut rest) = (HashMap::new(), &directory[..]);
        while !rest.is_empty() {
            let (path, member) = next_member(&mut rest).ok_or(DAMAGED)?;
            if let Some((_, name)) = String::from_utf8_lossy(path).split_once('/') {
                members.insert(name.to_owned(), member);
            }
        }
        Ok(Self { file, members, directory_start })
    }

    pub fn has(&self, name: &str) -> bool {
        self.members.contains_key(name)
    }

    /// Where a member's contents lie in the file.
    pub fn locate(&self, name: &str) -> Result<Range<u64>, String> {
        let member = self.members.get(name).ok_or_else(|| format!("the zip archive has no {name}"))?;
        if !member.is_stored {
            return Err(format!(
                "{name} is compressed or encrypted, unlike what torch.save writes; load the file and save it again"
            ));
        }
        // The local header has an extra field of its own, with which PyTorch aligns the contents.
        let header = read_at(self.file, member.header_start, LOCAL_BYTES);
        let range = header.filter(|header| header.starts_with(LOCAL_SIGNATURE)).and_then(|header| {
            let header_bytes = LOCAL_BYTES as u64 + number(&header[26..28]) + number(&header[28..30]);
            let start = member.header_start.checked_add(header_bytes)?;
            Some(start..start.checked_add(member.size_bytes).filter(|&end| end <= self.directory_start)?)
        });
        range.ok_or_else(|| format!("the zip archive is damaged at {name}"))
    }
}

/// The offset and the size of the central directory, from the records at the end of the file.
fn find_directory(file: &File, file_bytes: u64) -> Result<(u64, u64), &'static str> {
    // A comment of up to 65,535 bytes may follow the last record.
    let tail_bytes = file_bytes.min((LOCATOR_BYTES + END_BYTES + usize::from(u16::MAX)) as u64);
    let tail = read_at(file, file_bytes - tail_bytes, tail_bytes as usize).ok_or(DAMAGED)?;
    let end_start = tail.windows(END_BYTES).rposition(|record| record.starts_with(END_SIGNATURE));
    let (before, end) = tail.split_at(end_start.ok_or("the file is cut short: the zip archive has no end")?);
    match before.last_chunk::<LOCATOR_BYTES>().filter(|locator| locator.starts_with(LOCATOR_SIGNATURE)) {
        Some(locator) => {
            let end = read_at(file, number(&locator[8..16]), END64_BYTES);
            let end = end.filter(|end| end.starts_with(END64_SIGNATURE)).ok_or(DAMAGED)?;
            Ok((number(&end[48..56]), number(&end[40..48])))
        }
        None => Ok((number(&end[16..20]), number(&end[12..16]))),
    }
}

/// Takes one member's path and description from the front of the central directory.
fn next_member<'a>(directory: &mut &'a [u8]) -> Option<(&'a [u8], Member)> {
    let header =
        directory.split_off(..CENTRAL_BYTES).filter(|header| header.starts_with(CENTRAL_SIGNATURE))?;
    let mut part = |length_at: usize| directory.split_off(..number(&header[length_at..][..2]) as usize);
    let (path, extra, _comment) = (part(28)?, part(30)?, part(32)?);

    // A number whose bits are all set stands for the next one in the zip64 field.
    let mut wide = zip64_field(extra).unwrap_or_default();
    let mut widened = |at: usize| match &header[at..][..4] {
        [0xff, 0xff, 0xff, 0xff] => wide.split_off(..8).map(number),
        narrow => Some(number(narrow)),
    };
    let (size_bytes, _compressed_bytes, header_start) = (widened(24)?, widened(20)?, widened(42)?);
    let (is_encrypted, method) = (header[8] & 1 == 1, number(&header[10..12]));
    Some((path, Member { header_start, size_bytes, is_stored: method == 0 && !is_encrypted }))
}

fn zip64_field(mut extra: &[u8]) -> Option<&[u8]> {
    loop {
        let (id, size_bytes) = (number(extra.split_off(..2)?), number(extra.split_off(..2)?));
        let field = extra.split_off(..size_bytes as usize)?;
        if id == ZIP64_FIELD {
            return Some(field);
        }
    }
}

fn read_at(file: &File, offset_bytes: u64, size_bytes: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; size_bytes];
    file.read_exact_at(&mut bytes, offset_bytes).ok().map(|()| bytes)
}

/// A little-endian number of up to eight bytes.
fn number(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
