//! A prompt as the scheduler sees it: hashes of its prefixes, and no text.

/// The start of a prompt, up to some point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prefix {
    pub hash: u64,
    /// Estimated tokens.
    pub tokens: f64,
    /// The provider would cache the prompt up to here. Other prefixes are only looked up.
    pub is_written: bool,
    /// If the prefix ends with a message, how many more messages the prompt has.
    pub messages_after: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prompt {
    /// Shortest first.
    pub prefixes: Vec<Prefix>,
    /// Estimated tokens of the whole prompt.
    pub tokens: f64,
    pub messages: u32,
    /// The request marks what to cache. Otherwise the provider may cache every prefix.
    pub has_marks: bool,
}

impl Prefix {
    /// Whether a later turn of `prompt`'s conversation would start with this. Some agents replace their last message.
    pub(super) fn ends_turn(&self, prompt: &Prompt) -> bool {
        self.messages_after == Some(0) || (self.messages_after == Some(1) && prompt.messages > 3)
    }

    /// Whether an answer and a new message follow.
    pub(super) fn is_followed_by_turn(&self) -> bool {
        self.messages_after >= Some(2)
    }
}
