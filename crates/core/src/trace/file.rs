//! The trace file, in the JSON array format of Chrome's tracer. Perfetto opens it even if the process was killed.

use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::{BufWriter, Write};

/// A row of the timeline: a process is a device, and a thread is a stream.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Track {
    pub(super) process: u32,
    pub(super) thread: u32,
}

impl fmt::Display for Track {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, r#""pid":{},"tid":{}"#, self.process, self.thread)
    }
}

/// A JSON string.
struct Quoted<'a>(&'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for character in self.0.chars() {
            match character {
                '"' | '\\' | '\0'..' ' => write!(f, "\\u{:04x}", character as u32)?,
                plain => f.write_char(plain)?,
            }
        }
        f.write_char('"')
    }
}

/// Times are in microseconds. After a failed write it warns once and writes no more.
pub(super) struct TraceFile {
    out: Option<BufWriter<File>>,
    arrows: u64,
}

impl TraceFile {
    /// Continues a file that has its opening record.
    pub(super) fn new(file: File) -> Self {
        Self { out: Some(BufWriter::new(file)), arrows: 0 }
    }

    fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) {
        if let Some(Err(cause)) = self.out.as_mut().map(write) {
            tracing::warn!(
                "the file of ANYACCEL_TRACE cannot be written, so the timeline ends here: {cause}"
            );
            self.out = None;
        }
    }

    pub(super) fn name(&mut self, track: Track, process: &str, thread: &str) {
        for (kind, name) in [("process_name", Quoted(process)), ("thread_name", Quoted(thread))] {
            self.write(|out| {
                writeln!(out, r#"{{"ph":"M","name":"{kind}",{track},"args":{{"name":{name}}}}},"#)
            });
        }
    }

    pub(super) fn slice(&mut self, track: Track, category: &str, name: &str, start: f64, end: f64) {
        let (name, length) = (Quoted(name), end - start);
        self.write(|out| {
            writeln!(
                out,
                r#"{{"ph":"X","cat":"{category}","name":{name},{track},"ts":{start:.3},"dur":{length:.3}}},"#
            )
        });
    }

    /// A point on a device's track of live and held bytes. The device's name is needed with its first.
    pub(super) fn memory(&mut self, process: u32, device: Option<&str>, time: f64, (live, held): (u64, u64)) {
        if let Some(name) = device.map(Quoted) {
            self.write(|out| {
                writeln!(
                    out,
                    r#"{{"ph":"M","name":"process_name","pid":{process},"args":{{"name":{name}}}}},"#
                )
            });
        }
        self.write(|out| {
            writeln!(
                out,
                r#"{{"ph":"C","cat":"memory","name":"memory","pid":{process},"ts":{time:.3},"args":{{"live":{live},"held":{held}}}}},"#
            )
        });
    }

    /// An arrow between the slices that contain the two moments.
    pub(super) fn arrow(&mut self, from: (Track, f64), to: (Track, f64)) {
        self.arrows += 1;
        let id = self.arrows;
        for (phase, (track, time)) in [("s", from), ("f", to)] {
            self.write(|out| writeln!(out, r#"{{"ph":"{phase}","bp":"e","cat":"wait","name":"wait","id":{id},{track},"ts":{time:.3}}},"#));
        }
    }

    pub(super) fn flush(&mut self) {
        self.write(Write::flush);
    }

    pub(super) fn close(&mut self, missing: u64) {
        self.write(|out| {
            writeln!(
                out,
                r#"{{"ph":"M","name":"anyaccel","pid":0,"args":{{"missing_operations":{missing}}}}}]"#
            )
        });
        self.flush();
        self.out = None;
    }
}
