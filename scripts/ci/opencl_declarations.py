"""Prints C++ that compiles only if our declarations of OpenCL agree with Khronos's headers."""

import re
from pathlib import Path

TYPES = {
    "i32": "int32_t",
    "u32": "uint32_t",
    "u64": "uint64_t",
    "u8": "unsigned char",
    "usize": "size_t",
    "isize": "intptr_t",
    "c_char": "char",
    "c_void": "void",
}


def c_type(rust: str) -> str:
    pointer = re.fullmatch(r"\*(mut|const) (.*)", rust.strip())
    if pointer:
        return c_type(pointer[2]) + (" const*" if pointer[1] == "const" else "*")
    return TYPES.get(rust.strip(), rust.strip())


def c_list(rust: str) -> str:
    return ", ".join(c_type(each) for each in rust.split(",") if each.strip())


def main() -> None:
    text = " ".join(Path("crates/opencl/src/api.rs").read_text("utf-8").split())
    constants = re.findall(r"const (CL_\w+): \w+ = ([^;]+);", text)
    callbacks = re.findall(
        r'type (\w+) = (?:Option<)?unsafe extern "C" fn\((.*?)\)', text
    )
    functions = re.findall(r"fn (cl\w+)\((.*?)\) -> ([^;]+);", text)
    assert len(constants) == text.count("const CL_") > 0
    assert len(functions) == text.count("fn cl") > 0

    print("#define CL_TARGET_OPENCL_VERSION 300")
    print("#include <CL/cl_ext.h>\n#include <type_traits>")
    for name, value in constants:
        print(f"static_assert({name} == ({value.replace('_', '')}));")
    for name, inputs in callbacks:
        print(f"typedef void (*{name})({c_list(inputs)});")
    for name, inputs, output in functions:
        ours = f"{c_type(output)}({c_list(inputs)})"
        print(f"static_assert(std::is_same_v<decltype({name}), {ours}>);")


main()
