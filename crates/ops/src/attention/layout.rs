//! Where heads lie in buffers.

use anyaccel_core::{Buffer, View, ViewMut};

/// Where one tensor's heads lie in a buffer, in elements. A head's own elements are always next to each other.
///
/// A GPU is fastest when all four, and the buffer's address, are multiples of 16 bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Strides {
    /// Where the first head of the first token starts.
    pub start: usize,
    /// From one sequence to the next.
    pub sequence: usize,
    /// From one token to the next.
    pub token: usize,
    /// From one head to the next.
    pub head: usize,
}

impl Strides {
    /// `[batch, tokens, heads, size]`, as a linear layer gives it.
    pub const fn tokens_first(tokens: usize, heads: usize, size: usize) -> Self {
        let token = heads.saturating_mul(size);
        Self { start: 0, sequence: tokens.saturating_mul(token), token, head: size }
    }

    /// `[batch, heads, tokens, size]`, as PyTorch's attention takes it.
    pub const fn heads_first(tokens: usize, heads: usize, size: usize) -> Self {
        let head = tokens.saturating_mul(size);
        Self { start: 0, sequence: heads.saturating_mul(head), token: size, head }
    }
}

/// The buffers of the queries, keys and values, or of their gradients. Write one buffer or range, or a tuple of three.
#[derive(Debug, Clone, Copy)]
pub enum Qkv<B> {
    /// All in one. By default each token has its query heads, then its key heads and then its value heads.
    Packed(B),
    /// One each, by default as `[batch, tokens, heads, size]`.
    Apart([B; 3]),
}

impl<'a, T> Qkv<View<'a, T>> {
    pub(super) fn each(&self) -> [View<'a, T>; 3] {
        match *self {
            Self::Packed(all) => [all; 3],
            Self::Apart(each) => each,
        }
    }
}

impl<B> Qkv<B> {
    /// The buffer of the queries (0), keys (1) or values (2).
    pub(super) fn get(&self, index: usize) -> &B {
        match self {
            Self::Packed(all) => all,
            Self::Apart(each) => &each[index],
        }
    }

    pub(super) fn get_mut(&mut self, index: usize) -> &mut B {
        match self {
            Self::Packed(all) => all,
            Self::Apart(each) => &mut each[index],
        }
    }

    /// The queries' buffer, and those of the keys and values unless they are in it.
    pub(super) fn first_and_others(&mut self) -> (&mut B, [Option<&mut B>; 2]) {
        match self {
            Self::Packed(all) => (all, [None, None]),
            Self::Apart([queries, keys, values]) => (queries, [Some(keys), Some(values)]),
        }
    }
}

macro_rules! conversions {
    ($($view:ident: $buffer:ty;)*) => {$(
        impl<'a, T> From<$buffer> for Qkv<$view<'a, T>> {
            fn from(all: $buffer) -> Self {
                Self::Packed(all.into())
            }
        }

        impl<'a, T> From<$view<'a, T>> for Qkv<$view<'a, T>> {
            fn from(all: $view<'a, T>) -> Self {
                Self::Packed(all)
            }
        }

        impl<'a, T, Q, K, V> From<(Q, K, V)> for Qkv<$view<'a, T>>
        where
            Q: Into<$view<'a, T>>,
            K: Into<$view<'a, T>>,
            V: Into<$view<'a, T>>,
        {
            fn from((queries, keys, values): (Q, K, V)) -> Self {
                Self::Apart([queries.into(), keys.into(), values.into()])
            }
        }
    )*};
}

conversions! {
    View: &'a Buffer<T>;
    ViewMut: &'a mut Buffer<T>;
}

/// One tensor's extents, and where it lies.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Heads {
    pub strides: Strides,
    pub batch: usize,
    pub tokens: usize,
    pub heads: usize,
    pub size: usize,
}

impl Heads {
    /// The count and the stride of the sequences, the tokens and the heads.
    pub fn axes(&self) -> [(usize, usize); 3] {
        [
            (self.batch, self.strides.sequence),
            (self.tokens, self.strides.token),
            (self.heads, self.strides.head),
        ]
    }

    /// The elements that its buffer needs.
    pub fn end(&self) -> u128 {
        if self.batch == 0 || self.tokens == 0 {
            return 0;
        }
        self.strides.start as u128 + reach(&self.axes(), self.size)
    }
}

/// The elements from the first to the last of a block with these axes, none of which is empty.
fn reach(axes: &[(usize, usize)], size: usize) -> u128 {
    let steps = axes.iter().map(|&(count, stride)| (count as u128 - 1) * stride as u128);
    steps.sum::<u128>() + size as u128
}

/// Whether tensors that fit in one buffer surely share no element, among themselves or with each other.
///
/// That holds for any slices of one array with permuted axes. Axes that interleave in another way are not recognized.
pub(super) fn are_apart(tensors: &[Heads]) -> bool {
    let mut tensors: Vec<Heads> = tensors.iter().copied().filter(|tensor| tensor.end() > 0).collect();
    tensors.sort_by_key(|tensor| tensor.strides.start);
    let Some(first) = tensors.first() else { return true };
    let ends_before =
        |&at: &usize| tensors[..at].iter().all(|before| before.end() <= tensors[at].strides.start as u128);
    if let Some(at) = (1..tensors.len()).find(ends_before) {
        return are_apart(&tensors[..at]) && are_apart(&tensors[at..]);
    }
    // Each head is then the same block of sequences and tokens, at a start of its own.
    let block = |tensor: &Heads| {
        let mut axes = tensor.axes()[..2].to_vec();
        axes.retain(|&(count, _)| count > 1);
        axes.sort_by_key(|&(_, stride)| std::cmp::Reverse(stride));
        axes
    };
    let mut starts = Vec::new();
    for Heads { strides, heads, .. } in &tensors {
        starts.extend((0..*heads).map(|head| strides.start + head * strides.head));
    }
    starts.sort_unstable();
    let axes = block(first);
    tensors.iter().all(|tensor| block(tensor) == axes) && blocks_are_apart(&starts, &axes, first.size)
}

/// `starts` rise, and the strides of `axes` fall.
fn blocks_are_apart(starts: &[usize], axes: &[(usize, usize)], size: usize) -> bool {
    let whole = reach(axes, size);
    starts.chunk_by(|before, after| ((after - before) as u128) < whole).all(|close| match axes {
        [] => close.len() == 1,
        // Blocks within each other's reach must all end one step of the outer axis before the first takes its next.
        [(_, stride), inner @ ..] => {
            let spread = (close[close.len() - 1] - close[0]) as u128;
            spread + reach(inner, size) <= *stride as u128 && blocks_are_apart(close, inner, size)
        }
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn queries_before_interleaved_keys_and_values_are_apart() {
        let tensor = |(start, token, tokens)| Heads {
            strides: Strides { start, sequence: 0, token, head: 8 },
            batch: 1,
            tokens,
            heads: 1,
            size: 8,
        };
        assert!(are_apart(&[(0, 8, 9), (72, 16, 16), (80, 16, 16)].map(tensor)));
    }

    #[test]
    fn tensors_that_count_as_apart_share_no_element() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let (batch, tokens, size) = (random.usize(1..3), random.usize(1..4), random.usize(1..3));
            let (sequence, token) = (random.usize(..60), random.usize(..20));
            let tensors: Vec<Heads> = (0..random.usize(1..4))
                .map(|_| {
                    let token = if random.u8(..8) == 0 { random.usize(..20) } else { token };
                    let strides =
                        Strides { start: random.usize(..12), sequence, token, head: random.usize(..8) };
                    Heads { strides, batch, tokens, heads: random.usize(1..3), size }
                })
                .collect();
            if !are_apart(&tensors) {
                continue;
            }
            accepted += 1;
            let mut seen = BTreeSet::new();
            for Heads { strides, heads, .. } in &tensors {
                for row in 0..batch * tokens * heads {
                    let (sequence, token, head) = (row / heads / tokens, row / heads % tokens, row % heads);
                    let at = strides.start
                        + sequence * strides.sequence
                        + token * strides.token
                        + head * strides.head;
                    assert!((at..at + size).all(|element| seen.insert(element)), "{tensors:?}");
                }
            }
        }
        assert!(accepted > 5_000, "{accepted}");
    }
}
