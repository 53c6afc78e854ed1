//! Adding, listing and removing the names of adapters.
