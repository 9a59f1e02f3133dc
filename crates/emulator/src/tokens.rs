//! Splits preprocessed C++ into words, literals and single marks.

/// Each token is a part of `text`. Line markers and pragmas are left out.
pub(crate) fn tokens(text: &str) -> Vec<&str> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while let Some(first) = rest.chars().next() {
        let len = match first {
            '#' => rest.find('\n').unwrap_or(rest.len()),
            '"' | '\'' => quoted(rest, first),
            // A number may hold quotes, as in 1'000.
            '0'..='9' => rest.find(|c| !in_word(c) && c != '\'' && c != '.').unwrap_or(rest.len()),
            _ if in_word(first) => word_or_raw_string(rest),
            _ => first.len_utf8(),
        };
        tokens.extend((first != '#').then(|| &rest[..len]));
        rest = rest[len..].trim_start();
    }
    tokens
}

fn in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_' || c == '$'
}

pub(crate) fn is_word(token: &str) -> bool {
    token.chars().all(in_word) && !token.starts_with(|c: char| c.is_ascii_digit())
}

/// The length of the literal that starts `text`. One that is not closed ends with its line.
fn quoted(text: &str, quote: char) -> usize {
    let mut escaped = false;
    let end = text[1..].find(|c| {
        let ends = c == '\n' || (c == quote && !escaped);
        escaped = c == '\\' && !escaped;
        ends
    });
    end.map_or(text.len(), |end| end + 2)
}

fn word_or_raw_string(text: &str) -> usize {
    let (word, rest) = text.split_at(text.find(|c| !in_word(c)).unwrap_or(text.len()));
    let raw = || {
        let end = format!("){}\"", rest.strip_prefix('"')?.split_once('(')?.0);
        Some(word.len() + rest.find(&end)? + end.len())
    };
    ["R", "LR", "uR", "UR", "u8R"].contains(&word).then(raw).flatten().unwrap_or(word.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn literals_hide_what_they_hold() {
        let text = "# 1 \"a{.cu\"\nf(\"{\\\"\", '\\'', 1'000.5f, R\"x(}\")x\") {é}";
        let expected =
            ["f", "(", "\"{\\\"\"", ",", "'\\''", ",", "1'000.5f", ",", "R\"x(}\")x\"", ")", "{", "é", "}"];
        assert_eq!(tokens(text), expected);
    }
}
