//! One short error for host code, of which a compiler gives dozens that do not name the cause.
//!
//! Only the compiler knows which lines are under a false `#if`. So a line counts once the compiler has refused it.

use crate::Error;
use crate::driver::{Source, first_token};

/// A folder that does not exist. A host's header is looked for there, so that no compiler fails somewhere within it.
pub(super) const NOWHERE: &str = "for-the-host/";

const HEADERS: &str = "chrono complex.h cuda_profiler_api.h cufft.h curand.h deque dirent.h dlfcn.h errno.h exception fcntl.h \
    filesystem fstream iomanip iostream list map memory mpi.h mutex nccl.h nvml.h omp.h optional ostream pthread.h Python.h \
    queue random set sstream stdexcept string string_view thread unistd.h unordered_map unordered_set vector windows.h";
const HEADER_STARTS: &str = "ATen/ c10/ cub/device/ cublas cudnn cusolver cusparse nvtx3/ nvToolsExt pybind11/ sys/ \
    thrust/device_vector thrust/host_vector thrust/execution_policy thrust/sort torch/";
/// How the names of the runtime's and its libraries' functions for the host start.
const CALL_STARTS: &str = "cudaMalloc cudaFree cudaMemcpy cudaMemset cudaHost cudaDevice cudaGetDevice cudaSetDevice \
    cudaGetLastError cudaGetError cudaPeek cudaStream cudaEvent cudaFunc cudaLaunch cudaOccupancy cudaGraph cublas cudnn";
/// What NVRTC and GCC say of a launch, at the line that uses its macro. Clang names the macro's own line, or quotes the
/// expanded one below its message.
const LAUNCH_IN_A_MACRO: [&str; 2] = ["kernel launch", "expected primary-expression before '<' token"];

pub(super) fn is_header(name: &str) -> bool {
    HEADERS.split_whitespace().any(|header| name == header)
        || HEADER_STARTS.split_whitespace().any(|start| name.starts_with(start))
}

fn is_call(word: &str) -> bool {
    word != "cudaStream_t" && CALL_STARTS.split_whitespace().any(|start| word.starts_with(start))
}

/// Replaces a compiler's log if it has an error at a line of host code.
pub(super) fn explain(mut error: Error, source: &Source) -> Error {
    if let Error::Compile { log, .. } = &mut error {
        let mut texts = [&source.text].into_iter().chain(source.headers.iter().map(|header| &header.1));
        let has_launches = texts.clone().any(|text| text.contains("<<<"));
        if let Some(short) = texts.find_map(|text| first_refused(text, log, has_launches)) {
            *log = short;
        }
    }
    error
}

fn first_refused(text: &str, log: &str, has_launches: bool) -> Option<String> {
    // The user's own text follows the last of the `#line`s that core writes.
    let (name, text) = text.rsplit_once("#line 1 \"")?.1.split_once("\"\n")?;
    let name = name.replace("\\\"", "\"").replace("\\\\", "\\");
    let lines: Vec<_> = text.lines().collect();
    let messages = log.lines().zip(log.lines().skip(1).chain([""]));
    for (said, below) in
        messages.filter(|(said, _)| said.contains("error") || said.contains("expanded from macro"))
    {
        let Some(place) = said.strip_prefix(&name).and_then(|rest| rest.strip_prefix([':', '('])) else {
            continue;
        };
        let Ok(number) = first_token(place).parse::<usize>() else { continue };
        // Where the line only uses a macro, the message tells what is in that.
        let is_quoted = said.contains("expected expression") && below.contains("<<<");
        let is_launch =
            has_launches && (is_quoted || LAUNCH_IN_A_MACRO.iter().any(|words| said.contains(words)));
        let call = place.split(|c: char| !c.is_alphanumeric() && c != '_').find(|word| is_call(word));
        let in_macro = if is_launch { Some("<<<") } else { call };
        let line = lines.get(number.wrapping_sub(1)).unwrap_or(&"");
        if let Some(advice) = advice(line).or_else(|| advice(in_macro?)) {
            return Some(format!(
                "{name}:{number}: error: {advice}, or put it under `#ifndef __CUDACC_RTC__`. \
                 A program has device code only, and Rust launches its kernels."
            ));
        }
    }
    None
}

fn advice(line: &str) -> Option<String> {
    if let Some((header, _)) = line.split_once(NOWHERE).and_then(|(_, rest)| rest.split_once('>')) {
        return Some(format!("<{header}> is a header for host code: cut this line with whatever uses it"));
    }
    let mut rest = line;
    while !rest.is_empty() {
        let token = first_token(rest);
        let is_host = matches!(token, "main" | "fprintf" | "cout" | "cerr")
            || (token == "__host__" && !line.contains("__device__"))
            || is_call(token);
        if is_host || rest.starts_with("<<<") {
            let what = if is_host { token } else { "<<<…>>>" };
            return Some(format!("`{what}` is host code: cut the function that has it"));
        }
        rest = &rest[token.len()..];
    }
    None
}
