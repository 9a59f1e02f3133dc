//! What GCC gets wrong. Each flag that prevents a fault also keeps some loops from being vectorized, so a unit gets it
//! only if GCC's reports show that it is needed.

/// A wrong `.TRUNC` of a constant is gone a few passes later, so the code is shown at several points.
pub(crate) const REPORTS: [&str; 4] = [
    "-fdump-tree-forwprop=stdout",
    "-fdump-tree-release_ssa=stdout",
    "-fdump-tree-vect-note=stdout",
    "-fdump-tree-optimized=stdout",
];

/// The flag that a line of the reports calls for.
pub(crate) fn remedy(line: &str, version: Option<u32>) -> Option<&'static str> {
    // GCC 12 loads from the wrong place when it vectorizes a loop that reads neighbouring elements under a condition.
    if version < Some(15) && line.contains(".MASK_LOAD") && line.contains("\tstmt 1 ") {
        return Some("-fno-tree-loop-if-convert");
    }
    // It turns `(float)(int)x` into `.TRUNC`, which gives -0 where +0 is right. A call of `trunc` has that name only once
    // it is vectorized.
    if line.contains("= .TRUNC (") && !line.contains("= .TRUNC (vect") {
        return Some("-ftrapping-math");
    }
    None
}
