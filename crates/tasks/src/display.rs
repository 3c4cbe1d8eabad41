//! Shows and parses enums by their names in JSON.

use serde::{Deserialize, Serialize};

use crate::{Choice, Effect, Reason, State};

/// Implements `Display` and `FromStr` with the JSON names of unit variants.
macro_rules! display_as_json {
    ($($kind:ty),*) => {$(
        impl std::fmt::Display for $kind {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.serialize(f)
            }
        }

        impl std::str::FromStr for $kind {
            type Err = serde::de::value::Error;

            fn from_str(name: &str) -> Result<$kind, Self::Err> {
                <$kind>::deserialize(serde::de::value::StrDeserializer::new(name))
            }
        }
    )*};
}

display_as_json!(Reason, Choice, State, Effect);
