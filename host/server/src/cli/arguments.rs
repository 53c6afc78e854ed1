//! Parses the command line, together with the `BULKHEAD_*` variables that stand in for flags.

use std::error::Error as _;

use clap::error::{ContextKind, ErrorKind};
use clap::{Arg, Command, Parser};

use crate::type_errors::reword_number;

const PORT_VARIABLE: &str = "BULKHEAD_PORT";

/// Like [`Parser::parse`], but without the variables that were not meant as settings.
pub fn parse<T: Parser>() -> T {
    let mut command = without_ignored_variables(T::command());
    let matches = command.try_get_matches_from_mut(std::env::args_os());
    matches.and_then(|matches| T::from_arg_matches(&matches)).unwrap_or_else(|error| reword(error).exit())
}

/// Warns if `BULKHEAD_PORT` was ignored. Call this once the log has started.
pub fn warn_of_service_link() {
    if let Some(link) = std::env::var(PORT_VARIABLE).ok().filter(|value| is_service_link(value)) {
        tracing::warn!(
            "ignoring {PORT_VARIABLE}={link}, which Kubernetes and Docker set for a service named \
             `bulkhead`; choose the port with --port or the configuration file"
        );
    }
}

fn without_ignored_variables(command: Command) -> Command {
    command
        .mut_args(|arg| if has_ignored_variable(&arg) { arg.env(None) } else { arg })
        .mut_subcommands(without_ignored_variables)
}

fn has_ignored_variable(arg: &Arg) -> bool {
    let Some((name, Ok(value))) = arg.get_env().map(|name| (name, std::env::var(name))) else { return false };
    // Compose files and Helm charts write an option that is not set as an empty variable. An empty key is
    // kept, and later refused, because ignoring a secret that failed to arrive would leave the server open.
    let is_key = arg.is_hide_env_values_set();
    (value.trim().is_empty() && !is_key) || (name == PORT_VARIABLE && is_service_link(&value))
}

/// A link also sets `BULKHEAD_SERVICE_HOST`, `BULKHEAD_NAME` and others, but none of those is a setting.
fn is_service_link(value: &str) -> bool {
    value.split_once("://").is_some_and(|(protocol, _)| ["tcp", "udp", "sctp"].contains(&protocol))
}

/// Says in plain words why a value was refused, and names its variable, where clap names only the flag.
fn reword(error: clap::Error) -> clap::Error {
    let context = error.get(ContextKind::InvalidArg).zip(error.get(ContextKind::InvalidValue));
    let (Some((usage, value)), Some(reason)) = (context, error.source()) else { return error };
    let (usage, value, reason) = (usage.to_string(), value.to_string(), reword_number(&reason.to_string()));
    let flag = usage.split([' ', '[']).next().unwrap_or_default().trim_start_matches('-');
    let variable = format!("BULKHEAD_{}", flag.to_uppercase().replace('-', "_"));
    let origin = match std::env::var(&variable) {
        Ok(set) if set == value => format!(" in {variable}"),
        _ => String::new(),
    };
    let message = format!("invalid value {value:?}{origin} for '{usage}': {reason}\n");
    clap::Error::raw(ErrorKind::ValueValidation, message)
}
