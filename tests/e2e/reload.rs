//! Reading the configuration file again.
