// Takes the place of the CPU's own elementary functions of floats: here they are the runtime's.
#pragma once

namespace anyaccel::elementary {
#define ANYACCEL_EACH(name) inline float name(float x) { return __builtin_##name##f(x); }
ANYACCEL_EACH(exp) ANYACCEL_EACH(exp2) ANYACCEL_EACH(exp10) ANYACCEL_EACH(log) ANYACCEL_EACH(log2) ANYACCEL_EACH(log10)
ANYACCEL_EACH(sin) ANYACCEL_EACH(cos) ANYACCEL_EACH(tanh) ANYACCEL_EACH(erf)
#undef ANYACCEL_EACH
inline float pow(float x, float y) { return __builtin_powf(x, y); }
}
