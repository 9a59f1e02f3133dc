//! The requests of PyTorch's TCP store: an opcode, then integers in host order and blobs after their length.

pub(super) const MAGIC: u32 = 0x3C85_F7CE;
pub(super) const LONGEST_KEY: usize = 1024;
pub(super) const LONGEST_VALUE: usize = 64 << 10;
/// The most keys in one request.
pub(super) const MOST_KEYS: usize = 256;

/// The reply to a check or a wait whose keys all exist.
pub(super) const READY: u8 = 0;
/// The reply to any other check, and to a cancellation.
pub(super) const NOT_READY: u8 = 1;

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Command<'a> {
    Validate(u32),
    Set(&'a [u8], &'a [u8]),
    CompareAndSet { key: &'a [u8], expected: &'a [u8], desired: &'a [u8] },
    Get(&'a [u8]),
    Add(&'a [u8], i64),
    Check(Vec<&'a [u8]>),
    Wait(Vec<&'a [u8]>),
    CancelWait,
    Ping(u32),
}

/// How a store numbers its commands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialect {
    /// Ours, and that of PyTorch 2.2 and later. Ping came only with 2.5.
    Validated,
    /// PyTorch 2.1.0's. There is no [`Command::Validate`], so each opcode is one less.
    Unvalidated,
}

/// Why bytes are not a request.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Unparsed {
    /// More bytes may make one.
    Truncated,
    /// The opcode is unknown, or a length is past its limit.
    Refused,
}

impl<'a> Command<'a> {
    /// The first request in `bytes`, and its length.
    pub(super) fn parse(bytes: &'a [u8]) -> Result<(Self, usize), Unparsed> {
        let mut input = Input(bytes);
        let request = match input.array::<1>()?[0] {
            0 => Self::Validate(u32::from_ne_bytes(input.array()?)),
            1 => Self::Set(input.key()?, input.value()?),
            2 => Self::CompareAndSet { key: input.key()?, expected: input.value()?, desired: input.value()? },
            3 => Self::Get(input.key()?),
            4 => Self::Add(input.key()?, i64::from_ne_bytes(input.array()?)),
            5 => Self::Check(input.keys()?),
            6 => Self::Wait(input.keys()?),
            12 => Self::CancelWait,
            13 => Self::Ping(u32::from_ne_bytes(input.array()?)),
            _ => return Err(Unparsed::Refused),
        };
        Ok((request, bytes.len() - input.0.len()))
    }

    pub(super) fn encode(&self, dialect: Dialect, out: &mut Vec<u8>) {
        let count = |keys: &[&[u8]]| (keys.len() as u64).to_ne_bytes();
        let mut put = |opcode: u8, before: &[u8], blobs: &[&[u8]], after: &[u8]| {
            out.push(opcode - u8::from(dialect == Dialect::Unvalidated));
            out.extend(before);
            blobs.iter().for_each(|blob| put_blob(out, blob));
            out.extend(after);
        };
        match self {
            Self::Validate(magic) => put(0, &magic.to_ne_bytes(), &[], &[]),
            Self::Set(key, value) => put(1, &[], &[key, value], &[]),
            Self::CompareAndSet { key, expected, desired } => put(2, &[], &[key, expected, desired], &[]),
            Self::Get(key) => put(3, &[], &[key], &[]),
            Self::Add(key, amount) => put(4, &[], &[key], &amount.to_ne_bytes()),
            Self::Check(keys) => put(5, &count(keys), keys, &[]),
            Self::Wait(keys) => put(6, &count(keys), keys, &[]),
            Self::CancelWait => put(12, &[], &[], &[]),
            Self::Ping(nonce) => put(13, &nonce.to_ne_bytes(), &[], &[]),
        }
    }
}

pub(super) fn put_blob(out: &mut Vec<u8>, blob: &[u8]) {
    out.extend((blob.len() as u64).to_ne_bytes());
    out.extend(blob);
}

struct Input<'a>(&'a [u8]);

impl<'a> Input<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], Unparsed> {
        let (first, rest) = self.0.split_first_chunk().ok_or(Unparsed::Truncated)?;
        self.0 = rest;
        Ok(*first)
    }

    fn length(&mut self, limit: usize) -> Result<usize, Unparsed> {
        let length = u64::from_ne_bytes(self.array()?);
        if length > limit as u64 { Err(Unparsed::Refused) } else { Ok(length as usize) }
    }

    fn blob(&mut self, limit: usize) -> Result<&'a [u8], Unparsed> {
        let length = self.length(limit)?;
        self.0.split_off(..length).ok_or(Unparsed::Truncated)
    }

    fn key(&mut self) -> Result<&'a [u8], Unparsed> {
        self.blob(LONGEST_KEY)
    }

    fn value(&mut self) -> Result<&'a [u8], Unparsed> {
        self.blob(LONGEST_VALUE)
    }

    fn keys(&mut self) -> Result<Vec<&'a [u8]>, Unparsed> {
        (0..self.length(MOST_KEYS)?).map(|_| self.key()).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn encoded(request: &Command<'_>) -> Vec<u8> {
        let mut bytes = Vec::new();
        request.encode(Dialect::Validated, &mut bytes);
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_request_parses_whole_and_every_shorter_part_is_truncated(
            blobs in vec(vec(any::<u8>(), 0..20), 3..6), number: i64, next in vec(any::<u8>(), 0..9),
        ) {
            let blobs: Vec<&[u8]> = blobs.iter().map(Vec::as_slice).collect();
            for request in [
                Command::Validate(number as u32),
                Command::Set(blobs[0], blobs[1]),
                Command::CompareAndSet { key: blobs[0], expected: blobs[1], desired: blobs[2] },
                Command::Get(blobs[0]),
                Command::Add(blobs[0], number),
                Command::Check(blobs.clone()),
                Command::Wait(blobs[3..].to_vec()),
                Command::CancelWait,
                Command::Ping(number as u32),
            ] {
                let bytes = encoded(&request);
                for end in 0..bytes.len() {
                    prop_assert_eq!(Command::parse(&bytes[..end]), Err(Unparsed::Truncated));
                }
                let followed = [&bytes[..], &next].concat();
                prop_assert_eq!(Command::parse(&followed), Ok((request, bytes.len())));
            }
        }

        #[test]
        fn an_oversized_length_is_refused_before_its_bytes_arrive(
            excess in prop_oneof![1..3u64, 1..u64::MAX],
        ) {
            let set_with_empty_key = [1, 0, 0, 0, 0, 0, 0, 0, 0];
            for (start, limit) in [(&[3][..], LONGEST_KEY), (&set_with_empty_key, LONGEST_VALUE), (&[6], MOST_KEYS)] {
                let parse = |length: u64| Command::parse(&[start, &length.to_ne_bytes()].concat()).map(drop);
                prop_assert_eq!(parse(limit as u64), Err(Unparsed::Truncated));
                prop_assert_eq!(parse(excess.saturating_add(limit as u64)), Err(Unparsed::Refused));
            }
        }

        #[test]
        fn whatever_parses_encodes_to_the_same_bytes(
            bytes in vec(prop_oneof![8 => Just(0), 2 => 0..14u8, 1 => any::<u8>()], 0..64), opcode in 0..16u8,
        ) {
            let bytes = [&[opcode], &bytes[..]].concat();
            if let Ok((request, length)) = Command::parse(&bytes) {
                prop_assert_eq!(encoded(&request), &bytes[..length]);
            }
        }
    }
}
