//! `--device`, which names one device or several GPUs.

use std::str::FromStr;

use bulkhead_engine::{Config, Device, Error};
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};

use super::values::one_or_many;

/// Written with commas, as in `cuda:0,cuda:1`. The file may also give a list.
#[derive(Clone, PartialEq)]
pub struct DeviceList(Vec<Device>);

impl DeviceList {
    pub(super) fn apply(&self, config: &mut Config) {
        match self.0.as_slice() {
            &[device] => config.device = device,
            several => config.devices = several.to_vec(),
        }
    }
}

impl FromStr for DeviceList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let devices: Result<_, Error> = text.split(',').map(str::parse).collect();
        devices.map(Self).map_err(|error| format!("{error}; several GPUs are written cuda:0,cuda:1"))
    }
}

impl<'de> Deserialize<'de> for DeviceList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        one_or_many(from)?.join(",").parse().map_err(D::Error::custom)
    }
}
