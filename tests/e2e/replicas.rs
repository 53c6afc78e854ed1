//! Servers that share a data folder.
