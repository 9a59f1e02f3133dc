//! The layer that every anyaccel backend shares.
