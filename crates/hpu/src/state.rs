//! A card's condition, through HLML, which does not tell who holds it.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use anyaccel_core::driver::{DeviceInfo, DeviceState, Throttle};
use anyaccel_core::{Settings, function_table};

use crate::hlml::{self, Memory};

const CHIP_SENSOR: c_int = 0;
const UNCORRECTED: c_int = 1;
const SINCE_DRIVER_LOAD: c_int = 0;
const THROTTLES: [(u64, Throttle); 2] = [(1, Throttle::Power), (2, Throttle::Thermal)];

type Handle = *mut c_void;

function_table! {
    pub(crate) struct Monitor {
        required {
            fn hlml_device_get_handle_by_UUID(*const c_char, *mut Handle) -> c_int;
        }
        optional {
            fn hlml_device_get_memory_info(Handle, *mut Memory) -> c_int;
            // Its structure starts with the percentage, and has grown since.
            fn hlml_device_get_utilization_rates(Handle, *mut [c_uint; 16]) -> c_int;
            fn hlml_device_get_temperature(Handle, c_int, *mut c_uint) -> c_int;
            fn hlml_device_get_power_usage(Handle, *mut c_uint) -> c_int;
            fn hlml_device_get_power_management_limit(Handle, *mut c_uint) -> c_int;
            fn hlml_device_get_current_clocks_throttle_reasons(Handle, *mut u64) -> c_int;
            fn hlml_device_get_total_ecc_errors(Handle, c_int, c_int, *mut u64) -> c_int;
        }
    }
}

impl Monitor {
    pub(crate) fn find(settings: &Settings) -> Option<Self> {
        // SAFETY: these are HLML's file names, and the table declares its signatures.
        unsafe { hlml::search().load(settings, |library| Self::load(library)) }.0
    }

    /// Only HLML lists a UUID, so a card that has one shows that the library has started.
    pub(crate) fn state(&self, info: &DeviceInfo) -> Option<DeviceState> {
        let (uuid, mut card) = (CString::new(info.uuid.as_deref()?).ok()?, std::ptr::null_mut());
        let (mut memory, mut rates, mut number, mut wide) = (Memory::default(), [0; 16], 0, 0);
        let (mut state, works) = (DeviceState::default(), |status: Option<c_int>| status == Some(0));
        // SAFETY: `card` comes from the first call, and the other pointers are to locals of the declared types.
        unsafe {
            works(Some((self.hlml_device_get_handle_by_UUID)(uuid.as_ptr(), &mut card))).then_some(())?;
            state.memory_used = works(self.hlml_device_get_memory_info.map(|get| get(card, &mut memory)))
                .then_some(memory.used);
            state.utilization =
                works(self.hlml_device_get_utilization_rates.map(|get| get(card, &mut rates)))
                    .then_some(rates[0]);
            state.temperature =
                works(self.hlml_device_get_temperature.map(|get| get(card, CHIP_SENSOR, &mut number)))
                    .then_some(number.into());
            [state.power, state.power_limit] =
                [self.hlml_device_get_power_usage, self.hlml_device_get_power_management_limit].map(|get| {
                    works(get.map(|get| get(card, &mut number))).then_some(f64::from(number) / 1000.0)
                });
            state.power_limit = state.power_limit.filter(|&watts| watts > 0.0);
            state.throttling =
                works(self.hlml_device_get_current_clocks_throttle_reasons.map(|get| get(card, &mut wide)))
                    .then(|| Throttle::from_bits(wide, &THROTTLES));
            // HLML does not count corrected errors.
            state.uncorrected_errors = works(
                self.hlml_device_get_total_ecc_errors
                    .map(|get| get(card, UNCORRECTED, SINCE_DRIVER_LOAD, &mut wide)),
            )
            .then_some(wide);
        }
        Some(state)
    }
}
