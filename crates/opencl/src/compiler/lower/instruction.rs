//! Reading one instruction of LLVM IR.

/// The flags and attributes that a rule has no use for. Some are followed by brackets, and `align` by a number.
const HINTS: &str = "tail nuw nsw exact disjoint nneg samesign noundef signext zeroext range nofpclass nonnull align \
    dereferenceable dereferenceable_or_null noalias captures readonly writeonly nofree";

pub(super) struct Instruction<'a> {
    pub(super) opcode: &'a str,
    /// The words of each part between commas, without hints.
    pub(super) parts: Vec<Vec<&'a str>>,
}

impl<'a> Instruction<'a> {
    /// `text` does not have the name of the result.
    pub(super) fn parse(text: &'a str) -> Option<Self> {
        let mut parts = parts(text);
        let first = parts.first_mut().filter(|words| !words.is_empty())?;
        Some(Self { opcode: first.remove(0), parts })
    }
}

/// The words of each part between commas, without hints. What is in brackets or quotes stays within one word.
pub(super) fn parts(text: &str) -> Vec<Vec<&str>> {
    let mut parts = Vec::new();
    for part in split(text, ',') {
        let (mut words, mut kept) = (split(part, ' ').into_iter(), Vec::new());
        while let Some(word) = words.next() {
            let name = word.split_once('(').map_or(word, |(name, _)| name);
            if !HINTS.split(' ').any(|hint| hint == name) {
                kept.push(word);
            } else if word == "align" {
                words.next();
            }
        }
        parts.push(kept);
    }
    parts
}

fn split(text: &str, separator: char) -> Vec<&str> {
    let (mut depth, mut is_quoted) = (0, false);
    let separates = |c| {
        match c {
            '"' => is_quoted = !is_quoted,
            '(' | '[' | '{' | '<' if !is_quoted => depth += 1,
            ')' | ']' | '}' | '>' if !is_quoted => depth -= 1,
            _ => (),
        }
        c == separator && depth == 0 && !is_quoted
    };
    text.split(separates).filter(|piece| !piece.is_empty()).collect()
}

/// The width of an integer type, up to 64 bits. The backend refuses wider ones.
pub(super) fn width(of_type: &str) -> Option<u32> {
    of_type.strip_prefix('i')?.parse().ok().filter(|bits| (1..=64).contains(bits))
}

/// Whether it is an integer type that SPIR-V lacks.
pub(super) fn is_odd(of_type: &str) -> bool {
    width(of_type).is_some_and(|bits| ![1, 8, 16, 32, 64].contains(&bits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_and_quotes_keep_a_word_whole() {
        let found =
            parts(r#"i32 noundef range(i32 0, 5) %"a, (b", i64 ptrtoint (ptr @g to i64), { i8, i1 } poison"#);
        let expected =
            [&["i32", r#"%"a, (b""#][..], &["i64", "ptrtoint", "(ptr @g to i64)"], &["{ i8, i1 }", "poison"]];
        assert_eq!(found, expected);
    }
}
