"""Checks our declarations of hipBLASLt and RCCL against AMD's Python bindings, which need no ROCm."""

import importlib
import re
from pathlib import Path
from typing import Any

BINDINGS: dict[str, Any] = {
    name: importlib.import_module(f"rocm.bindings.{name}")
    for name in ["hip", "hipblas", "hipblaslt", "rccl"]
}
FOLDER = Path(BINDINGS["rccl"].__file__).parent
# Our types that are not pointers, as what they are in a call.
OURS = {"c_int": "int", "Status": "int", "u32": "int", "UniqueId": "id"}
THEIRS = "\n".join(
    (FOLDER / f"cy{name}.pxd").read_text(encoding="utf-8") for name in BINDINGS
)
ENUMS = set(re.findall(r"enum (\w+):", THEIRS))
WORDS = {"size_t", "uint64_t", "int64_t", *re.findall(r"ctypedef .*\* (\w+)", THEIRS)}


def read(path: str) -> str:
    return Path("crates", path).read_text(encoding="utf-8")


def kind(declaration: str) -> str:
    """What a parameter or a field of AMD's is: a word of 64 bits, an int, or an id."""
    name = declaration.removeprefix("const ").split()[0]
    if "*" in declaration or name in WORDS:
        return "word"
    assert name in {"int", "unsigned", "ncclUniqueId", *ENUMS}, declaration
    return "id" if name == "ncclUniqueId" else "int"


def fields(struct: str) -> list[str]:
    body = re.findall(rf"struct {struct}:\n((?: {{8}}.*\n)+)", THEIRS)[0]
    return [line.strip() for line in body.splitlines()]


def value(name: str) -> int:
    enum = re.findall(rf"enum (\w+):\n(?: {{8}}.*\n)*? {{8}}{name}\n", THEIRS)[0]
    module = next(module for module in BINDINGS.values() if hasattr(module, enum))
    return int(getattr(module, enum)[name])


def check_functions(prefix: str, functions: list[tuple[str, str]], count: int) -> None:
    assert len(functions) >= count, f"only {len(functions)} functions were found"
    for name, parameters in functions:
        ours = [each.strip() for each in parameters.split(",") if each.strip()]
        theirs = re.findall(rf"(?m)^cdef .* {prefix}{name}\((.*?)\)", THEIRS)[0]
        expected = [kind(each) for each in theirs.split(",") if each]
        assert [OURS.get(each, "word") for each in ours] == expected, name


def check_numbers(text: str, start: str, prefix: str, names: str) -> None:
    """The numbers on the line of `text` that has `start` are AMD's for `names`."""
    rest = text.split(start)[1].split("\n")[0]
    ours = [int(number) for number in re.findall(r"\b\d+\b", rest)]
    assert ours == [value(prefix + name) for name in names.split()], start


def check_hipblaslt() -> None:
    library, dialect = read("gpu/src/blas/library.rs"), read("hip/src/blas.rs")
    check_functions("hipblasLt", re.findall(r"fn \w+ = (\w+)\(([^)]*)\)", library), 12)
    product, layout = "HIPBLASLT_MATMUL_DESC_", "HIPBLASLT_MATRIX_LAYOUT_"
    text = dialect + read("gpu/src/blas/plan.rs")
    for start, prefix, names in [
        ("transposes:", product, "TRANSA TRANSB"),
        ("operations:", "HIPBLAS_OP_", "N T"),
        ("epilogue:", product, "EPILOGUE"),
        (" bias:", product, "BIAS_POINTER"),
        ("bias_type:", product, "BIAS_DATA_TYPE"),
        ("batch:", layout, "BATCH_COUNT STRIDED_BATCH_OFFSET"),
        ("compute:", "HIPBLAS_COMPUTE_", "32F 32F_FAST_TF32 64F"),
        ("PREFERENCE_WORKSPACE:", "HIPBLASLT_MATMUL_PREF_", "MAX_WORKSPACE_BYTES"),
        ("auxiliary:", product, "EPILOGUE_AUX_POINTER EPILOGUE_AUX_LD"),
        ("DataType::F64 =>", "HIP_R_", "64F"),
        ("DataType::F16 =>", "HIP_R_", "16F"),
        ("DataType::Bf16 =>", "HIP_R_", "16BF"),
    ]:
        check_numbers(text, start, prefix, names)
    epilogues = read("gpu/src/blas/epilogue.rs")
    for name in re.findall(r"const (\w+): u32", epilogues):
        check_numbers(epilogues, f"const {name}:", "HIPBLASLT_EPILOGUE_", name)
    statuses = re.findall(r'\((\d+), "(\w+)"\)', dialect)
    assert statuses and all(int(n) == value(f"HIPBLAS_STATUS_{s}") for n, s in statuses)
    algorithm = fields("_hipblasLtMatmulAlgo_t")
    assert algorithm == ["uint8_t data[16]", "size_t max_workspace_bytes"]
    assert "algorithm_words: 3," in dialect
    result = fields("_hipblasLtMatmulHeuristicResult_t")
    assert result[1:3] == ["size_t workspaceSize", "hipblasStatus_t state"]


def check_rccl() -> None:
    library = read("gpu/src/nccl/library.rs")
    check_functions("nccl", re.findall(r"fn nccl(\w+)\(([^)]*)\)", library), 19)
    check_numbers(library, "IN_PROGRESS:", "nccl", "InProgress")
    spelling = {"I": "Int", "U": "Uint", "F": "Float", "Bf": "Bfloat"}
    reductions, types = re.findall(r"code\(\[(.*?)\]", library)
    for number, name in enumerate(reductions.split(", ")):
        short = {"Product": "Prod", "Average": "Avg"}.get(name, name)
        assert value(f"nccl{short}") == number, name
    for number, (letters, bits) in enumerate(re.findall(r"(\w+?)(\d+)", types)):
        assert value(f"nccl{spelling[letters]}{bits}") == number, letters + bits
    assert fields("ncclUniqueId") == ["char internal[128]"] and "[u8; 128]" in library
    # Ours is the start of the structure, and says how long it is.
    config = fields(re.findall(r"ctypedef (\w+) ncclConfig_t", THEIRS)[0])[:9]
    assert [kind(field) for field in config] == ["word", *["int"] * 6, "word", "int"]
    assert (config[3], config[8]) == ("int blocking", "int splitShare")


if __name__ == "__main__":
    check_hipblaslt()
    check_rccl()
    print("hipBLASLt and RCCL are declared as AMD declares them")
