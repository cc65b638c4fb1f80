//! An opt-out holds while the source that knows it is silent, slow or unusable.
