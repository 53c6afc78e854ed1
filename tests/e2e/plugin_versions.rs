//! Upgrading a plugin, and going back.
