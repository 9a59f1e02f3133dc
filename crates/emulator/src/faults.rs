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

/// From version 12 on, the parser turns `0 - x` into `-x` if `x` cannot be -0, as with a converted integer. That gives -0
/// where +0 is right. No report shows it, so this looks whether more such differences are left with the remedy than without.
///
/// `parse` runs GCC with more flags, and hands over each line of its output.
pub(crate) fn remedy_for_parser(
    parse: impl Fn(&[&str], &mut dyn FnMut(&str)),
    version: Option<u32>,
) -> Option<&'static str> {
    const REMEDY: &str = "-frounding-math";
    if version < Some(12) {
        return None;
    }
    let differences = |flag| {
        let mut count = 0;
        let flags = ["-fsyntax-only", "-fdump-tree-original=stdout", flag];
        parse(&flags, &mut |line| count += line.matches("0.0 - ").count());
        count
    };
    let with_remedy = differences(REMEDY);
    (with_remedy > 0 && with_remedy > differences("-fno-rounding-math")).then_some(REMEDY)
}
