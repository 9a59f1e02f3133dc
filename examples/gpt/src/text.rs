//! Files of text, and their tokens.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

const MOST_BYTES: u64 = 256 << 20;

pub enum Tokenizer {
    /// Each byte is its own token, so any file will do.
    Bytes,
    Trained(Box<tokenizers::Tokenizer>),
}

impl Tokenizer {
    pub fn parse(json: &str) -> Result<Self> {
        if serde_json::from_str::<serde_json::Value>(json)? == Self::bytes_as_json() {
            return Ok(Self::Bytes);
        }
        let mut tokenizer: tokenizers::Tokenizer = json.parse().map_err(|cause| anyhow!("{cause}"))?;
        tokenizer.with_padding(None).with_truncation(None).map_err(|cause| anyhow!("{cause}"))?;
        Ok(Self::Trained(tokenizer.into()))
    }

    /// `Bytes`, as a `tokenizer.json`: GPT-2's with no merges. That writes each unprintable byte as a letter from U+0100 on.
    pub fn bytes_as_json() -> serde_json::Value {
        let mut stand_ins = '\u{100}'..;
        let letter = |byte| match byte {
            b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
            _ => stand_ins.next(),
        };
        let vocab: serde_json::Map<_, _> =
            (0..=255).filter_map(letter).zip(0..).map(|(letter, id)| (letter.into(), json!(id))).collect();
        let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        json!({
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        })
    }

    /// One more than its highest token.
    pub fn size(&self) -> usize {
        match self {
            Self::Bytes => 256,
            Self::Trained(tokenizer) => {
                tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
            }
        }
    }

    pub fn encode_file(&self, path: &Path) -> Result<Vec<u32>> {
        self.encode(&read(path)?).with_context(|| format!("cannot use {path:?}"))
    }

    pub fn encode(&self, bytes: &[u8]) -> Result<Vec<u32>> {
        let Self::Trained(tokenizer) = self else {
            return Ok(bytes.iter().map(|&byte| byte.into()).collect());
        };
        let (text, mut ids) = (decode(bytes)?, Vec::new());
        let mut rest = text.as_str();
        // The tokenizer needs a hundred times a text's size, so it gets pieces that end between two words.
        while !rest.is_empty() {
            let is_gap =
                |at: &[u8]| at[0].is_ascii_alphanumeric() && at[1] == b' ' && at[2].is_ascii_alphanumeric();
            let end = rest.as_bytes().windows(3).enumerate().skip(1 << 16).find(|(_, at)| is_gap(at));
            let (piece, after) = rest.split_at(end.map_or(rest.len(), |(start, _)| start + 1));
            ids.extend(tokenizer.encode_fast(piece, false).map_err(|cause| anyhow!("{cause}"))?.get_ids());
            rest = after;
        }
        Ok(ids)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        match self {
            Self::Bytes => {
                Ok(String::from_utf8_lossy(&ids.iter().map(|&id| id as u8).collect::<Vec<_>>()).into())
            }
            Self::Trained(tokenizer) => tokenizer.decode(ids, false).map_err(|cause| anyhow!("{cause}")),
        }
    }
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes));
    let len = read.with_context(|| format!("cannot read {path:?}"))?;
    ensure!(len as u64 <= MOST_BYTES, "{path:?} has more than {} MiB; use a part of it", MOST_BYTES >> 20);
    Ok(bytes)
}

/// UTF-8, or what a byte-order mark says.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_damaged, "it is not {} text; save it as UTF-8", encoding.name());
    Ok(text.into())
}
