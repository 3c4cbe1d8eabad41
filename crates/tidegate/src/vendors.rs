//! A backend type for each provider API, and one for configured routes.

use std::ops::Deref;

use tidegate_engine::config::Kind;

use crate::{Backend, BackendBuilder, Error};

macro_rules! backends {
    ($($(#[$doc:meta])* $name:ident($subject:ident) $vendor:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug)]
        pub struct $name(Backend);

        impl $name {
            /// Creates a backend with the base URL and API key from the environment, and the default retry policy.
            pub fn new($subject: &str) -> Result<$name, Error> {
                $name::builder($subject).build()
            }

            /// Starts building a backend with custom settings.
            pub fn builder($subject: &str) -> BackendBuilder<$name> {
                BackendBuilder::new($vendor, $subject, $name)
            }
        }

        impl Deref for $name {
            type Target = Backend;

            fn deref(&self) -> &Backend {
                &self.0
            }
        }

        impl From<$name> for Backend {
            fn from(backend: $name) -> Backend {
                backend.0
            }
        }
    )*};
}

backends! {
    /// OpenAI, or any server with its chat API, such as Ollama, vLLM or Groq.
    OpenAIBackend(model) Some(Kind::Openai);
    /// Anthropic's messages API.
    AnthropicBackend(model) Some(Kind::Anthropic);
    /// Google's Gemini API.
    GeminiBackend(model) Some(Kind::Gemini);
    /// A route from the [configuration](crate::configure), with its fallbacks and its cache. It also takes a name that
    /// matches a pattern, or `provider/model`, as for Bedrock and Vertex.
    RouteBackend(route) None;
}
