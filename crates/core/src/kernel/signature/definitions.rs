//! A glance at source that has not been preprocessed, for the kernels that it defines. It may miss some or be misled,
//! which costs a compilation or makes a message less helpful, and no more.

use crate::driver::{Source, first_token, is_word};

struct Definition<'a> {
    name: &'a str,
    /// With its namespaces.
    path: String,
    has_c_linkage: bool,
    is_template: bool,
    parameters: Vec<&'a str>,
}

/// The kernels that are no templates and are defined whatever the macros: the name of each one's symbol, and its path.
pub(super) fn plain_kernels(text: &str) -> Vec<(String, String)> {
    let definitions = definitions(text, &tokens(text, false));
    let named =
        |it: Definition<'_>| (if it.has_c_linkage { it.name.into() } else { it.path.clone() }, it.path);
    definitions.into_iter().filter(|it| !it.is_template).map(named).collect()
}

/// One of a kernel's `count` parameters as the source has it, such as `float by`.
pub(in crate::kernel) fn parameter_text(
    source: &Source,
    kernel: &str,
    count: usize,
    index: usize,
) -> Option<String> {
    let name = kernel.split('<').next()?.rsplit("::").next()?.trim();
    let mut candidates = Vec::new();
    for text in source.headers.iter().map(|header| &header.1).chain([&source.text]) {
        candidates.extend(definitions(text, &tokens(text, true)));
    }
    // A macro defines its kernels under other names.
    if candidates.iter().any(|it| it.name == name) {
        candidates.retain(|it| it.name == name);
    }
    candidates.retain(|it| it.parameters.len() == count);
    let text = candidates.first()?.parameters[index];
    let words: Vec<_> = text.split_whitespace().filter(|&word| word != "\\").collect();
    candidates.iter().all(|it| it.parameters[index] == text).then(|| words.join(" "))
}

/// Without white space and comments. Directives and conditional parts are left out too, unless `all`.
fn tokens(text: &str, all: bool) -> Vec<&str> {
    let (mut tokens, mut rest, mut before) = (Vec::new(), text, "");
    let (mut in_directive, mut conditions) = (false, 0);
    while !rest.is_empty() {
        let token = first_token(rest);
        rest = &rest[token.len()..];
        match (before, token) {
            (_, "#") => in_directive = true,
            ("#", "if" | "ifdef" | "ifndef") => conditions += 1,
            ("#", "endif") => conditions -= 1,
            _ => {}
        }
        if token.starts_with(char::is_whitespace) {
            in_directive &= before == "\\" || !token.contains('\n');
        } else if !token.starts_with("//") && !token.starts_with("/*") {
            before = token;
            if token != "\\" && (all || (!in_directive && conditions == 0)) {
                tokens.push(token);
            }
        }
    }
    tokens
}

/// `tokens` are parts of `text`.
fn definitions<'a>(text: &'a str, tokens: &[&'a str]) -> Vec<Definition<'a>> {
    let mut found = Vec::new();
    // What stands before each open brace.
    let mut scopes: Vec<&[&str]> = Vec::new();
    for piece in tokens.split_inclusive(|&token| matches!(token, "{" | "}" | ";")) {
        match piece {
            [head @ .., "{"] => {
                found.extend(head.contains(&"__global__").then(|| definition(text, head, &scopes)).flatten());
                scopes.push(head);
            }
            [.., "}"] => _ = scopes.pop(),
            _ => {}
        }
    }
    found
}

/// `head` is all that stands before a kernel's body.
fn definition<'a>(text: &'a str, head: &[&'a str], scopes: &[&[&str]]) -> Option<Definition<'a>> {
    let offset = |token: &str| token.as_ptr().addr() - text.as_ptr().addr();
    // Backwards, from the closing bracket of the parameters to the opening one.
    let (mut at, mut depth, mut parameters) = (head.len().checked_sub(1)?, 1, Vec::new());
    let mut end = (head[at] == ")").then_some(at)?;
    while depth > 0 {
        at = at.checked_sub(1)?;
        depth += i32::from(matches!(head[at], ")" | ">")) - i32::from(matches!(head[at], "(" | "<"));
        if (depth == 0 || (depth == 1 && head[at] == ",")) && at + 1 < end {
            parameters.insert(0, &text[offset(head[at + 1])..offset(head[end - 1]) + head[end - 1].len()]);
            end = at;
        }
    }
    let [.., before, name] = head[..at] else { return None };
    let (mut path, mut has_c_linkage) = (String::new(), head.contains(&"\"C\""));
    for scope in scopes {
        match scope {
            ["namespace", names @ ..] | ["inline", "namespace", names @ ..] if !names.is_empty() => {
                path += &(names.concat() + "::");
            }
            _ => has_c_linkage |= scope.ends_with(&["\"C\""]),
        }
    }
    let is_template = head.contains(&"template");
    (is_word(name) && before != ":").then(|| Definition {
        name,
        path: path + name,
        has_c_linkage,
        is_template,
        parameters,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = r#"
        #define MAKE(name) \
            extern "C" __global__ void name(const float* x, \
                                            Pair<int, 2> pair, int made) {}
        namespace a::b { __global__ void __launch_bounds__(256, 2) inner(float* out /* , */, float by) { { } } }
        namespace c { extern "C" { __global__ void plain() {} } }
        #if 0
        __global__ void absent(int) {}
        #endif
        template <class T> __global__ void generic(T* data) {}
        __global__ void declared(); // __global__ void comment() {}
        __global__ void outer(void (*call)(int, int)) {}"#;

    #[test]
    fn only_kernels_that_are_sure_to_exist_are_named() {
        let expected = [("a::b::inner", "a::b::inner"), ("plain", "c::plain"), ("outer", "outer")];
        assert_eq!(plain_kernels(TEXT), expected.map(|(name, path)| (name.into(), path.into())));
    }

    #[test]
    fn a_parameter_is_quoted_from_its_definition_or_from_a_macro() {
        let source = Source { text: TEXT.into(), ..Source::default() };
        let text = |kernel, count, index| parameter_text(&source, kernel, count, index);
        assert_eq!(text("a::b::inner", 2, 0).unwrap(), "float* out");
        assert_eq!(text("generic<a::b>", 1, 0).unwrap(), "T* data");
        assert_eq!(text("from_the_macro", 3, 1).unwrap(), "Pair<int, 2> pair");
        assert_eq!(text("unknown", 1, 0), None);
    }
}
