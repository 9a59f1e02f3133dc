//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::{Single, Vector};

pub(crate) fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub(crate) fn has_avx512() -> bool {
    has_avx2()
        && is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512vl")
}

/// Defines methods that are always inlined, and whose bodies use the instructions that the caller vouches for.
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        unsafe fn $name($($parameters)*) $(-> $result)? {
            // SAFETY: passed on to the caller.
            unsafe { $body }
        }
    )*};
}
pub(crate) use methods;

/// A constant vector whose 16-bit lanes follow from their index.
macro_rules! table {
    ($vector:ty, |$at:ident| $lane:expr) => {
        const {
            let (mut lanes, mut $at) = ([0u16; size_of::<$vector>() / 2], 0);
            while $at < lanes.len() as u16 {
                lanes[$at as usize] = $lane;
                $at += 1;
            }
            std::mem::transmute::<[u16; size_of::<$vector>() / 2], $vector>(lanes)
        }
    };
}
pub(crate) use table;

/// AVX2's mask for the first `count` of eight lanes.
#[inline(always)]
unsafe fn first_lanes(count: usize) -> __m256i {
    // SAFETY: passed on to the caller.
    unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(count as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
}

impl Vector for __m256 {
    type Scalar = f32;
    const HAS_MANY: bool = false;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    methods! {
        fn splat(value: f32) -> Self { _mm256_set1_ps(value) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm256_fmadd_ps(self, factor, term) }
        fn load_first(from: *const f32, count: usize) -> Self { _mm256_maskload_ps(from, first_lanes(count)) }
        fn store_first(self, to: *mut f32, count: usize) { _mm256_maskstore_ps(to, first_lanes(count), self) }
        // Masks select whole pairs, so the last element moves by itself.
        fn read_halves(from: *const u16, count: usize) -> [u16; 16] {
            let pairs = _mm_maskload_epi32(from.cast(), _mm256_castsi256_si128(first_lanes(count / 2)));
            let is_last = _mm_cmpeq_epi16(_mm_set1_epi16(count as i16 - 1), _mm_setr_epi16(0, 1, 2, 3, 4, 5, 6, 7));
            let last = _mm_and_si128(_mm_set1_epi16(from.add(count - 1).read() as i16), is_last);
            transmute::<[__m128i; 2], [u16; 16]>([_mm_or_si128(pairs, last), _mm_setzero_si128()])
        }
        fn write_halves(halves: [u16; 16], to: *mut u16, count: usize) {
            let mask = _mm256_castsi256_si128(first_lanes(count / 2));
            _mm_maskstore_epi32(to.cast(), mask, _mm_loadu_si128(halves.as_ptr().cast()));
            to.add(count - 1).write(halves[(count - 1) % 8]);
        }
        fn zip(self, other: Self) -> [Self; 2] {
            let (low, high) = (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
        fn sum(self) -> f32 {
            let four = _mm_add_ps(_mm256_castps256_ps128(self), _mm256_extractf128_ps::<1>(self));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }
}

impl Single for __m256 {
    methods! {
        fn load_bf16(from: *const bf16) -> Self {
            // A byte with its highest bit set selects zero.
            let places = table!(__m256i, |at| if at % 2 == 0 { 0x8080 } else { 0x0100 + 0x0101 * (at - 1) });
            let both = _mm256_broadcastsi128_si256(_mm_loadu_si128(from.cast()));
            _mm256_castsi256_ps(_mm256_shuffle_epi8(both, places))
        }
        fn store_bf16(self, to: *mut bf16) {
            let bits = _mm256_castps_si256(self);
            let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), _mm256_set1_epi32(1));
            let rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
            // Each half of the vector gathers the upper bytes of its lanes.
            let places = table!(__m256i, |at| 0x0302 + 0x0404 * (at % 4));
            let packed = _mm256_permute4x64_epi64::<0b1000>(_mm256_shuffle_epi8(rounded, places));
            _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(packed))
        }
        fn load_f16(from: *const f16) -> Self { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
        fn store_f16(self, to: *mut f16) {
            _mm_storeu_si128(to.cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self))
        }
    }
}

impl Vector for __m256d {
    type Scalar = f64;
    const HAS_MANY: bool = false;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    methods! {
        fn splat(value: f64) -> Self { _mm256_set1_pd(value) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm256_fmadd_pd(self, factor, term) }
        fn load_first(from: *const f64, count: usize) -> Self { _mm256_maskload_pd(from, first_lanes(2 * count)) }
        fn store_first(self, to: *mut f64, count: usize) { _mm256_maskstore_pd(to, first_lanes(2 * count), self) }
        fn zip(self, other: Self) -> [Self; 2] {
            let (low, high) = (_mm256_unpacklo_pd(self, other), _mm256_unpackhi_pd(self, other));
            [_mm256_permute2f128_pd::<0x20>(low, high), _mm256_permute2f128_pd::<0x31>(low, high)]
        }
        fn sum(self) -> f64 {
            let two = _mm_add_pd(_mm256_castpd256_pd128(self), _mm256_extractf128_pd::<1>(self));
            _mm_cvtsd_f64(_mm_add_sd(two, _mm_unpackhi_pd(two, two)))
        }
    }
}

impl Vector for __m512 {
    type Scalar = f32;
    const HAS_MANY: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    methods! {
        fn splat(value: f32) -> Self { _mm512_set1_ps(value) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_ps(self, factor, term) }
        fn load_first(from: *const f32, count: usize) -> Self { _mm512_maskz_loadu_ps((1 << count) - 1, from) }
        fn store_first(self, to: *mut f32, count: usize) { _mm512_mask_storeu_ps(to, (1 << count) - 1, self) }
        fn read_halves(from: *const u16, count: usize) -> [u16; 16] {
            transmute::<__m256i, [u16; 16]>(_mm256_maskz_loadu_epi16((1 << count) - 1, from.cast()))
        }
        fn write_halves(halves: [u16; 16], to: *mut u16, count: usize) {
            _mm256_mask_storeu_epi16(to.cast(), (1 << count) - 1, transmute::<[u16; 16], __m256i>(halves))
        }
        fn sum(self) -> f32 { _mm512_reduce_add_ps(self) }
        fn zip(self, other: Self) -> [Self; 2] {
            let first = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let second = _mm512_add_epi32(first, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(self, first, other), _mm512_permutex2var_ps(self, second, other)]
        }
    }
}

impl Single for __m512 {
    methods! {
        fn load_bf16(from: *const bf16) -> Self {
            // A masked permutation looks shorter, but is compiled to one of two vectors, which is slow on a Xeon.
            let wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast()));
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(wide))
        }
        fn store_bf16(self, to: *mut bf16) {
            let bits = _mm512_castps_si512(self);
            let is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(1 << 16));
            let if_even = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
            let rounded = _mm512_mask_add_epi32(if_even, is_odd, bits, _mm512_set1_epi32(0x8000));
            let places = table!(__m512i, |at| 2 * at + 1);
            _mm256_storeu_si256(to.cast(), _mm512_castsi512_si256(_mm512_permutexvar_epi16(places, rounded)))
        }
        fn load_f16(from: *const f16) -> Self { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
        fn store_f16(self, to: *mut f16) {
            _mm256_storeu_si256(to.cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self))
        }
    }
}

impl Vector for __m512d {
    type Scalar = f64;
    const HAS_MANY: bool = true;

    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    methods! {
        fn splat(value: f64) -> Self { _mm512_set1_pd(value) }
        fn mul_add(self, factor: Self, term: Self) -> Self { _mm512_fmadd_pd(self, factor, term) }
        fn load_first(from: *const f64, count: usize) -> Self { _mm512_maskz_loadu_pd((1 << count) - 1, from) }
        fn store_first(self, to: *mut f64, count: usize) { _mm512_mask_storeu_pd(to, (1 << count) - 1, self) }
        fn sum(self) -> f64 { _mm512_reduce_add_pd(self) }
        fn zip(self, other: Self) -> [Self; 2] {
            let first = _mm512_setr_epi64(0, 8, 1, 9, 2, 10, 3, 11);
            let second = _mm512_add_epi64(first, _mm512_set1_epi64(4));
            [_mm512_permutex2var_pd(self, first, other), _mm512_permutex2var_pd(self, second, other)]
        }
    }
}
