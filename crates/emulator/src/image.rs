//! Compiled source: a line with the warp's size, a line for each kernel's symbol, an empty one, and a shared object.

/// Starts each `Record` of `include/cpu_entry.h`.
const MARK: &[u8; 16] = b"\x7fanyaccel-entry\0";

/// One parameter of a kernel.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Parameter {
    pub size: u32,
    pub alignment: u32,
    pub is_pointer: bool,
}

pub(crate) struct Signature {
    pub symbol: String,
    pub most_threads: u32,
    pub parameters: Vec<Parameter>,
}

pub(crate) struct Image {
    pub lanes: u32,
    /// In the order of their entries' numbers.
    pub kernels: Vec<Signature>,
    pub object: Vec<u8>,
}

impl Image {
    pub fn write(lanes: u32, symbols: &[String], object: &[u8]) -> Vec<u8> {
        let symbols: String = symbols.iter().map(|symbol| format!("{symbol}\n")).collect();
        [format!("{lanes}\n{symbols}\n").as_bytes(), object].concat()
    }

    pub fn read(image: &[u8]) -> Option<Self> {
        let (heading, object) = image.split_at(image.windows(2).position(|pair| pair == b"\n\n")?);
        let mut lines = str::from_utf8(heading).ok()?.lines();
        let (lanes, object) = (lines.next()?.parse().ok()?, &object[2..]);
        let marks = object.windows(MARK.len()).enumerate().filter(|(_, bytes)| bytes == MARK);
        let records: Vec<_> = marks.map(|(at, _)| &object[at + MARK.len()..]).collect();
        let kernels = (0..).zip(lines).map(|(entry, symbol)| {
            let mut record = records
                .iter()
                .map(|record| words(record))
                .find_map(|mut words| (words.next() == Some(entry)).then_some(words))?;
            let (most_threads, count) = (record.next()?, record.next()?);
            let parameters = (0..count).map(|_| {
                Some(Parameter {
                    size: record.next()?,
                    alignment: record.next()?,
                    is_pointer: record.next()? != 0,
                })
            });
            Some(Signature {
                symbol: symbol.into(),
                most_threads,
                parameters: parameters.collect::<Option<_>>()?,
            })
        });
        Some(Self { lanes, kernels: kernels.collect::<Option<_>>()?, object: object.into() })
    }
}

fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word))
}
