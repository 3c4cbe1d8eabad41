//! Matches error messages against phrases that vendors and self-hosted servers commonly use.
//!
//! A message can quote the prompt, which can contain any phrase. So quoted text is ignored. A phrase about the
//! account, such as "invalid API key", is also ignored if earlier words blame the input: the phrase may be an echo.

use std::sync::LazyLock;

use regex_lite::Regex;

/// Only this much of a message is read. The reason comes first, and megabytes of echoed input may follow.
const MAX_MESSAGE_BYTES: usize = 2000;

macro_rules! any_of {
    ($($pattern:literal),+ $(,)?) => {
        LazyLock::new(|| Regex::new(&[$($pattern),+].join("|")).expect("a valid pattern"))
    };
}

type Pattern = LazyLock<Regex>;

static QUOTATION: Pattern =
    any_of![r#""(?:\\.|[^"\\])*(?:"|$)"#, r"`[^`]*(?:`|$)", r"\B'(?s:.*?)(?:'\B|$)", r"“[^”]*”"];
/// Matches the start of an upstream message nested in a proxy's, in JSON or as Python prints it.
static INNER_MESSAGE: Pattern = any_of![r#"['"]message['"]: ?['"]"#];
static INPUT_ERROR: Pattern = any_of![
    r"\b(?:invalid|unsupported|unknown|unrecognized|unexpected|expected|malformed|validation|parse|parsing|got)\b",
    r"\b(?:messages|contents?|input|prompt|tools?|function|schema|template|mcp|image|url)\b",
];

static NO_CREDIT: Pattern = any_of![
    r"(?:insufficient|not enough|not have enough|n't have enough|out of) (?:\w+ )?(?:balance|credits?|funds)\b",
    r"\b(?:balance|credits?|funds) (?:\w+ ){0,2}(?:too low|insufficient|not enough|depleted|exhausted|used up|run out)",
    r"\b(?:no|zero|negative) (?:remaining |available )?(?:balance|credits?)\b(?: left| remaining|[.,;]|$)",
    r"used all (?:\w+ ){0,2}credits|spending cap|reached your specified [^.]*usage limits",
    r"(?:reach|exceed|hit)\w* (?:\w+ ){0,3}(?:spend(?:ing)?|billing) limit",
    r"(?:spend(?:ing)?|billing) limit (?:\w+ ){0,2}(?:reached|exceeded)",
    r"payment required|in arrears|overdue (?:balance|payment)|(?:account|payment) is (?:overdue|past due)",
    r"余额不足|欠费",
];
static BAD_KEY: Pattern = any_of![
    r"\b(?:invalid|incorrect|wrong|missing|expired|revoked) (?:x-)?api[ _-]?(?:key|token)",
    r"\bapi[ _-]?key (?:\w+ ){0,3}(?:invalid|not valid|incorrect|expired|revoked|not found|missing)",
];
static UNKNOWN_MODEL: Pattern = any_of![
    r"\b(?:unknown|invalid|unsupported|no such) model(?: name| id|[:.,]|$| \S*[-/\d'])",
    r"\bmodel:?(?: \S+)? (?:is |was )?(?:not found|does not exist|doesn't exist|not exist)",
    r"not a valid model|model identifier is invalid|模型不存在",
];
static CONTEXT_LENGTH: Pattern = any_of![
    r"\b(?:prompt|input|messages|conversation|context) (?:is |was |are )?too long|input is too large to process",
    r"(?:exceed|overflow|(?:longer|greater|larger|more) than|too (?:long|large) for)[^.]{0,50}context[ _](?:length|window|size|limit)",
    r"exceed[^.]{0,30}(?:(?:input|prompt|sequence|model) length|model token limit|max_model_len)",
    r"context[ _](?:length|window|size|limit)[^.]{0,30}exceed|context (?:the )?overflow",
    r"max(?:imum)? (?:context|prompt|model) length|reduce the length of the (?:messages|prompt|input)",
    r"\b(?:input|prompt) (?:token count|tokens|length)[^.]{0,40}exceed|prompt exceeds max|range of input length",
    r"too many (?:input |prompt )tokens|too many tokens:|`inputs` (?:tokens \+|must have less than)",
    r"(?:prompt|输入|上下文).{0,12}(?:超长|过长)",
];
static FILTERED: Pattern = any_of![
    r"content (?:management |filtering )?policy|violat\w+ our usage polic|content exists risk",
    r"(?:inappropriate|sensitive|unsafe) content|敏感内容",
];
/// Input that a model or its chat template does not support, which self-hosted servers report as a 500.
static UNSUPPORTED_INPUT: Pattern = any_of![
    r"jinja exception|templateerror|template error|error rendering prompt|roles must alternate",
    r"(?:image|audio|video) input is not supported|not a multimodal model|does not support (?:tools|images|vision)",
    r"requires --jinja|failed to parse (?:messages|tools)",
];
static OVERLOADED: Pattern = any_of![
    r"overloaded|high demand|temporarily unable|capacity exceeded|\bat capacity|(?:server|service) (?:is )?(?:too )?busy",
    r"resource (?:has been )?exhausted",
];
static THROTTLED: Pattern = any_of![r"rate limit|too many requests|throttl|concurren"];
/// A limit per minute or second. `#token-limit` is from a link in Alibaba's per-minute error, whose text is otherwise
/// the same as OpenAI's out-of-credit error.
static SHORT_PERIOD: Pattern = any_of![r"(?:per[ -]|/ ?)(?:min|minute|sec|second)\b|\b[rtq]p[ms]\b|#token-limit"];
static LONG_PERIOD: Pattern = any_of![
    r"(?:per[ -]|/ ?)(?:hour|day|week|month)\b|\b[rt]p[hd]\b",
    r"(?:hourly|daily|weekly|monthly) (?:\w+ ){0,2}(?:limit|quota|cap|allowance)",
];
static ZERO_LIMIT: Pattern = any_of![r"limit: 0(?:$|[^.\d]|\.(?:$|\D))"];
static LIMIT: Pattern =
    any_of![r"\blimit(?: is| of|:)? (\d+(?:,\d{3})*)(\.\d| ?(?:k|m|million|requests?|rpm|calls)\b)?"];
static REQUESTED: Pattern = any_of![r"\brequested(?: tokens)?:? ~?(\d+(?:,\d{3})*)"];

pub(super) struct Wording<'a> {
    /// In lower case.
    message: &'a str,
    /// The message, or the upstream message nested in it, with its quotations emptied.
    unquoted: String,
    /// Whether the error is of a kind that can echo the input without quoting it.
    may_echo: bool,
}

fn blames_input(text: &str) -> bool {
    INPUT_ERROR.is_match(&text.replace("invalid request", ""))
}

fn number(digits: &str) -> Option<u64> {
    digits.replace(',', "").parse().ok()
}

impl<'a> Wording<'a> {
    pub fn new(message: &'a str, may_echo: bool) -> Wording<'a> {
        let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
        let inner = INNER_MESSAGE.find(message).filter(|found| !blames_input(&message[..found.start()]));
        let inner_message = &message[inner.map_or(0, |found| found.end())..];
        // Keep a quotation of only one word: it is a name, and too short to match a phrase.
        let unquoted = QUOTATION.replace_all(inner_message, |found: &regex_lite::Captures| {
            if found[0].bytes().all(|byte| byte.is_ascii_graphic()) { found[0].to_owned() } else { "''".to_owned() }
        });
        Wording { message, unquoted: unquoted.into_owned(), may_echo }
    }

    fn matches_outside_echo(&self, pattern: &Regex) -> bool {
        pattern
            .find(&self.unquoted)
            .is_some_and(|found| !(self.may_echo && blames_input(&self.unquoted[..found.start()])))
    }

    /// Whether the account is out of credit. False for a rate-limit error that merely suggests buying credit.
    pub fn no_credit(&self) -> bool {
        self.matches_outside_echo(&NO_CREDIT) && !self.throttled() && !self.short_period()
    }

    pub fn bad_key(&self) -> bool {
        self.matches_outside_echo(&BAD_KEY)
    }

    pub fn unknown_model(&self) -> bool {
        self.matches_outside_echo(&UNKNOWN_MODEL)
    }

    pub fn throttled(&self) -> bool {
        self.matches_outside_echo(&THROTTLED)
    }

    pub fn overloaded(&self) -> bool {
        self.matches_outside_echo(&OVERLOADED)
    }

    pub fn context_length(&self) -> bool {
        CONTEXT_LENGTH.is_match(&self.unquoted)
    }

    pub fn filtered(&self) -> bool {
        FILTERED.is_match(&self.unquoted)
    }

    /// Searches quoted text too: a chat template's error follows a cut-off excerpt, which may leave a quote open.
    pub fn unsupported_input(&self) -> bool {
        UNSUPPORTED_INPUT.is_match(self.message)
    }

    pub fn short_period(&self) -> bool {
        SHORT_PERIOD.is_match(self.message)
    }

    /// Whether the message mentions a limit per hour or longer, and no shorter one.
    pub fn long_period(&self) -> bool {
        LONG_PERIOD.is_match(self.message) && !self.short_period()
    }

    pub fn zero_limit(&self) -> bool {
        ZERO_LIMIT.is_match(self.message)
    }

    /// Whether the request alone is larger than every limit in the message, so that no wait would help.
    pub fn request_exceeds_limit(&self) -> bool {
        let text = &self.unquoted;
        let Some(requested) = REQUESTED.captures(text).and_then(|found| number(&found[1])) else { return false };
        // Skip limits such as "30k" or "60 requests", which cannot be compared with a plain token count.
        let limits = LIMIT.captures_iter(text).filter(|found| found.get(2).is_none());
        text.contains("request too large")
            || limits.filter_map(|found| number(&found[1])).max().is_some_and(|limit| (1..requested).contains(&limit))
    }
}
