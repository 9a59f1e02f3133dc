//! Following a program's `#include` lines, so that the compiler and the cache's key see the same text.
//!
//! Each header that is found goes to the compiler in memory, under a number. Conditions are not evaluated, so a
//! header may be read that is not used. What the compiler reads by itself, it reports.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use relative_path::RelativePath;

use super::host_code;
use crate::driver::first_token;
use crate::{Error, Result};

const MOST_FILE_BYTES: usize = 16 << 20;
const MOST_PROGRAM_BYTES: usize = 64 << 20;
const MOST_HEADERS: usize = 4096;
/// GCC and Clang stop at 200, and ours are nested within the user's.
const MOST_DEPTH: usize = 128;
/// Headers with no guards can include each other more often than any compiler lives to see.
const MOST_INCLUSIONS: usize = 1 << 15;

/// Reads a source file in UTF-8 or, with a byte-order mark, UTF-16. Other encodings can spoil only comments and strings.
pub(super) fn read(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > MOST_FILE_BYTES {
        return Err(io::Error::other(format!(
            "it is past the limit of {} MiB for a file",
            MOST_FILE_BYTES >> 20
        )));
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// Text as every compiler takes it: no byte-order marks, which joined files also have within, and Unix's line ends.
fn normalized(text: &str) -> String {
    let text = text.trim_end_matches('\x1a').replace("\r\n", "\n").replace('\r', "\n");
    text.split_inclusive('\n').map(|line| line.trim_start_matches('\u{feff}')).collect()
}

/// `a/b.h` for `a/c/../b.h`, or `None` if the path does not stay within its folder.
pub(super) fn header_name(path: &str) -> Option<String> {
    let name = RelativePath::from_path(path).ok()?.normalize();
    (!name.as_str().is_empty() && !name.starts_with("..")).then(|| name.into_string())
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    Memory(String),
    Disk(PathBuf),
}

pub(super) struct Includes<'a> {
    in_memory: &'a BTreeMap<String, String>,
    folders: &'a [PathBuf],
    /// Each header's number, by what makes it the same one.
    numbers: HashMap<Origin, usize>,
    /// The headers in the order of their numbers, each with its least depth.
    found: Vec<(Origin, usize)>,
    /// The depth of the file that is being rewritten.
    depth: usize,
    /// The bytes of all files so far.
    bytes: usize,
    /// Whether an `#include` names a macro, so that only the compiler can follow it.
    pub is_incomplete: bool,
    mentions_std: bool,
    /// Whether the program brings its own standard library, as one that was written for NVRTC may.
    declares_standard_names: bool,
}

impl<'a> Includes<'a> {
    pub fn new(in_memory: &'a BTreeMap<String, String>, folders: &'a [PathBuf]) -> Self {
        let (numbers, found, depth, bytes) = Default::default();
        let (is_incomplete, mentions_std, declares_standard_names) = Default::default();
        Self {
            in_memory,
            folders,
            numbers,
            found,
            depth,
            bytes,
            is_incomplete,
            mentions_std,
            declares_standard_names,
        }
    }

    /// What nvcc includes by itself, as far as the files so far can use it.
    pub fn implicit(&self) -> &'static str {
        match (self.declares_standard_names, self.mentions_std) {
            (true, _) => "",
            (false, true) => "#include <anyaccel/std.h>\n",
            (false, false) => "#include <anyaccel/libc.h>\n",
        }
    }

    /// A file's text, with its name for messages, and with numbers for the headers that it includes.
    pub fn rewrite(&mut self, origin: &Origin, text: &str) -> Result<String> {
        let name = match origin {
            Origin::Memory(name) => name.clone(),
            Origin::Disk(path) => path.display().to_string(),
        };
        if text.contains('\0') {
            return Err(Error::invalid(format!(
                "the kernel source {name:?} contains a zero byte; save it as UTF-8"
            )));
        }
        self.bytes += text.len();
        self.check_limits(&name)?;
        let name = name.replace('\\', "\\\\").replace('"', "\\\"").replace(char::is_control, "?");
        let mut rewritten = format!("#line 1 \"{name}\"\n");
        let text = normalized(text);
        let (mut rest, mut before, mut in_typedef) = (text.as_str(), "", false);
        while !rest.is_empty() {
            let token = first_token(rest);
            rewritten += token;
            rest = &rest[token.len()..];
            if matches!((before, token), ("#", "include") | ("__has_include", "(")) {
                let operand = past_gaps(rest);
                rewritten += &rest[..rest.len() - operand.len()];
                rest = self.operand(origin, operand, &mut rewritten);
            }
            match token {
                "std" => self.mentions_std = true,
                "typedef" => in_typedef = true,
                "{" => self.declares_standard_names |= before == "std",
                "=" => self.declares_standard_names |= !rest.starts_with('=') && would_clash(before),
                ";" => self.declares_standard_names |= std::mem::take(&mut in_typedef) && would_clash(before),
                _ => {}
            }
            if !is_gap(token) {
                before = token;
            }
        }
        // A last line may end in a backslash.
        Ok(rewritten + "\n\n")
    }

    fn check_limits(&self, file: &str) -> Result<()> {
        let limit = if self.bytes > MOST_PROGRAM_BYTES {
            format!("{} MiB of source", MOST_PROGRAM_BYTES >> 20)
        } else if self.found.len() > MOST_HEADERS {
            format!("{MOST_HEADERS} headers")
        } else if self.depth > MOST_DEPTH {
            format!("headers nested {MOST_DEPTH} deep")
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!("at {file:?}, the program is past the limit of {limit}")))
    }

    /// Writes the number of the header that `text` starts with, if it is one of the user's. Gives what is left of `text`.
    fn operand<'t>(&mut self, origin: &Origin, text: &'t str, rewritten: &mut String) -> &'t str {
        let quoted = text.strip_prefix('"').and_then(|rest| rest.split_once('"'));
        let named = quoted.or_else(|| text.strip_prefix('<')?.split_once('>'));
        let Some((name, rest)) = named.filter(|(name, _)| !name.contains('\n')) else {
            self.is_incomplete = true;
            return text;
        };
        let name = name.replace('\\', "/");
        *rewritten += &match self.find(quoted.map(|_| origin), &name) {
            Some(number) => format!(" <{}>", numbered(number)),
            None if host_code::is_header(&name) => format!(" <{}{name}>", host_code::NOWHERE),
            None => return text,
        };
        rest
    }

    /// Looks beside the including file, then among the headers in memory, then in the folders.
    fn find(&mut self, beside: Option<&Origin>, name: &str) -> Option<usize> {
        let (first, last) = match beside {
            Some(Origin::Disk(file)) => (file.parent().map(|folder| Origin::Disk(folder.join(name))), None),
            Some(Origin::Memory(file)) => {
                let sibling =
                    header_name(&format!("{file}/../{name}")).filter(|_| Path::new(name).is_relative());
                // Text that is no file is compiled in the working directory.
                (sibling.map(Origin::Memory), Some(Origin::Disk(name.into())))
            }
            None => (None, Path::new(name).is_absolute().then(|| Origin::Disk(name.into()))),
        };
        let folders = self.folders.iter().map(|folder| Origin::Disk(folder.join(name)));
        let places = first.into_iter().chain(header_name(name).map(Origin::Memory)).chain(folders);
        places.chain(last).find_map(|origin| self.number(origin))
    }

    fn number(&mut self, origin: Origin) -> Option<usize> {
        let same = match &origin {
            Origin::Memory(name) => self.in_memory.contains_key(name).then(|| origin.clone())?,
            Origin::Disk(path) => Origin::Disk(path.canonicalize().ok().filter(|path| !path.is_dir())?),
        };
        Some(*self.numbers.entry(same).or_insert_with(|| {
            self.found.push((origin, self.depth + 1));
            self.found.len() - 1
        }))
    }

    /// The name and text of every header that can be reached from what has been rewritten.
    pub fn headers(&mut self) -> Result<Vec<(String, String)>> {
        let (mut headers, mut aliases) = (Vec::new(), Vec::new());
        let mut without_alias = self.in_memory.keys();
        loop {
            if let Some((origin, depth)) = self.found.get(headers.len()).cloned() {
                let text = match &origin {
                    Origin::Memory(name) => Ok(self.in_memory[name].clone()),
                    // A pipe or a device may never end.
                    Origin::Disk(path) if !path.is_file() => Err(format!("{path:?} is not a regular file")),
                    Origin::Disk(path) => {
                        read(path).map_err(|cause| format!("cannot read {path:?}: {cause}"))
                    }
                };
                self.depth = depth;
                let text = match text {
                    Ok(text) => self.rewrite(&origin, &text)?,
                    // It fails the program only if it is really included. Under its own name, GCC would read the
                    // file to show the line.
                    Err(problem) => {
                        self.rewrite(&Origin::Memory("a header".into()), &format!("#error {problem}"))?
                    }
                };
                headers.push((numbered(headers.len()), counted(&text)));
            } else if let Some(name) = without_alias.next().filter(|_| self.is_incomplete) {
                self.depth = 0;
                let number = self.number(Origin::Memory(name.clone())).unwrap_or_default();
                aliases.push((name.clone(), format!("#include <{}>\n", numbered(number))));
            } else {
                headers.append(&mut aliases);
                return Ok(headers);
            }
        }
    }
}

/// Only the compiler knows how often a header is included. So each adds one to a number whose bits are macros, and is
/// an error once that has overflowed.
fn counted(header: &str) -> String {
    let mut text = String::new();
    for bit in 0..MOST_INCLUSIONS.ilog2() {
        text += &format!(
            "#ifndef ANYACCEL_BIT_{bit}\n#define ANYACCEL_BIT_{bit}\n#else\n#undef ANYACCEL_BIT_{bit}\n"
        );
    }
    text += "#define ANYACCEL_OVERFLOW\n";
    text += &"#endif\n".repeat(MOST_INCLUSIONS.ilog2() as usize);
    let place = header.lines().next().unwrap_or_default();
    let error = format!("headers are nested or included {MOST_INCLUSIONS} times; add include guards");
    text + &format!("#ifdef ANYACCEL_OVERFLOW\n{place}\n#error \"{error}\"\n#else\n{header}#endif\n")
}

/// Whether declaring this name may clash with our C library: it is a macro there, or a type that platforms differ on.
fn would_clash(name: &str) -> bool {
    if name.starts_with(|first: char| first.is_ascii_uppercase()) {
        return include_str!("include/anyaccel/libc.h").contains(&format!("#define {name} "));
    }
    matches!(
        name,
        "int8_t" | "int64_t" | "uint64_t" | "intptr_t" | "uintptr_t" | "intmax_t" | "uintmax_t" | "ulong"
    )
}

fn is_gap(token: &str) -> bool {
    token.starts_with(char::is_whitespace) || token.starts_with("/*") || token == "\\"
}

fn past_gaps(mut text: &str) -> &str {
    while is_gap(first_token(text)) {
        text = &text[first_token(text).len()..];
    }
    text
}

fn numbered(number: usize) -> String {
    format!("anyaccel/header_{number}.h")
}
