//! The engine's errors name fields of its `Config`. This module rewords them for the server's users,
//! who know the same settings as flags and as keys of the configuration file.

use bulkhead_engine::{Error, Setting};

/// The setting's key in the configuration file, which is the field's name without its unit.
pub fn key(setting: Setting) -> &'static str {
    match setting {
        Setting::Devices => "device",
        _ => setting.field().trim_end_matches("_bytes"),
    }
}

/// The error's message as the server shows it.
///
/// A setting with a wrong value is shown as its key, since the value may have come from a flag, a
/// variable or the file. A setting that is offered as a remedy is shown as its flag. Limits have no flags.
pub fn message(error: &Error) -> String {
    error.message_with(|setting| {
        if error.setting() == Some(setting) || setting.is_limit() {
            format!("`{}`", key(setting))
        } else {
            format!("--{}", key(setting).replace('_', "-"))
        }
    })
}

/// An error and its causes on one line, with any of the engine's errors reworded by [`message`].
pub fn message_with_causes(error: &anyhow::Error) -> String {
    let causes = error.chain().map(|cause| cause.downcast_ref().map_or_else(|| cause.to_string(), message));
    causes.collect::<Vec<_>>().join(": ")
}

#[cfg(test)]
mod tests {
    use bulkhead_engine::{Config, Device, Engine};

    use super::*;

    fn refusal(change: impl FnOnce(&mut Config)) -> Error {
        let mut config = Config::default();
        config.device = Device::Cpu;
        change(&mut config);
        Engine::new(config).err().expect("the config is wrong")
    }

    #[test]
    fn a_library_user_reads_fields_and_a_server_user_reads_keys_and_flags() {
        let error = refusal(|config| config.gpu_memory_bytes = Some(1 << 30));
        assert_eq!((error.setting(), error.field()), (Some(Setting::GpuMemoryBytes), Some("gpu_memory")));
        assert_eq!(
            error.to_string(),
            "`gpu_memory_bytes` is set, but no GPU is in use; leave it out, or see `Config::device`"
        );
        let reworded = "`gpu_memory` is set, but no GPU is in use; leave it out, or see --device";
        assert_eq!(message(&error), reworded);
        let with_context = anyhow::Error::from(error).context("line 3");
        assert_eq!(message_with_causes(&with_context), format!("line 3: {reworded}"));
    }

    #[test]
    fn a_list_of_devices_is_the_same_key_as_one_device() {
        let error = refusal(|config| config.devices = vec![Device::Cuda(0), Device::Cuda(0)]);
        assert_eq!(error.to_string(), "`devices` lists cuda:0 twice");
        assert_eq!(message(&error), "`device` lists cuda:0 twice");
    }
}
