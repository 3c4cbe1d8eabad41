//! English phrase tables for normalizing prompts. A missing entry only causes a cache miss, but an entry that changes
//! a prompt's meaning can make the cache serve a wrong answer.

/// Phrases with `|` between them.
pub(super) type Phrases = &'static str;

/// Pairs of phrases and their normalized form. The first match wins, so list a phrase before its own prefix.
pub(super) type Rewrites = &'static [(Phrases, &'static str)];

/// Words that identify a text as English. In other languages, "a", "do" or "me" mean something else.
pub(super) const SIGNS_OF_ENGLISH: Phrases = "the|what|what's|how|why|who|who's|where|where's|when|which|you|your|my|\
    with|from|about|and|this|that|does|should|could|would|please|explain|define|describe|write|give|tell|show|list|\
    can i|can't|cannot|is it|is there|i am|i'm|i need|i want|i'd|convert|summarize|summarise|suggest|recommend";

/// Words that mark a prompt as being about its own wording, so that it must not be rephrased.
pub(super) const ABOUT_WORDING: Phrases = "translate|translation|say|saying|says|spell|spelled|spelt|spelling|grammar|\
    grammatical|grammatically|proofread|rewrite|rephrase|paraphrase|repeat|echo|pronounce|rhyme|rhymes|word|words|\
    letters|characters|sentence|phrase|verbatim|synonym|synonyms|titled|called|named|song|lyrics|regex";

pub(super) const GREETINGS: Phrases = "hi|hello|hey|hi there|hello there|hey there|excuse me|quick question|please";
pub(super) const THANKS: Phrases = "thanks|thank you|thanks a lot|many thanks|thanks in advance|please";
pub(super) const COURTESIES: Phrases = "please|kindly|can you|could you|would you please|i would like you to|\
    i want you to|i need you to";

/// What can precede a question without changing it, as in "tell me why".
pub(super) const LEAD_INS: Phrases = "tell me|explain to me|explain|describe|show me|teach me|do you know|let me know|\
    i want to know|i would like to know|i need to know|i wonder|i was wondering|i am wondering|i am curious|\
    help me understand";

pub(super) const QUESTION_WORDS: Phrases = "what|which|who|why|how|when|where";
pub(super) const PLACE_PREPOSITIONS: Phrases = "in|on|for|with|at|using";
pub(super) const DEMONSTRATIVES_AND_POSSESSIVES: Phrases = "the|this|that|these|those|my|your|our|his|her|their|its|it";

/// After one of these, "a" or "the" is a real article, not a label like the "a" of "vitamin a".
pub(super) const BEFORE_ARTICLE: Phrases =
    "is|are|was|do|does|of|in|on|for|to|with|from|at|about|me|how|why|what|when|where";

/// Words whose meaning depends on the article: "a few" is not "few", and "a third" is not "the third".
pub(super) const CHANGED_BY_ARTICLE: Phrases = "few|little|second|third|fourth|fifth|quarter|number|most|last|next";

pub(super) const ANYWHERE: Rewrites = &[
    ("what's|whats", "what is"),
    ("who's", "who is"),
    ("where's", "where is"),
    ("when's", "when is"),
    ("how's", "how is"),
    ("it's", "it is"),
    ("that's", "that is"),
    ("there's", "there is"),
    ("i'm", "i am"),
    ("i've", "i have"),
    ("i'd like", "i would like"),
    ("you're", "you are"),
    ("we're", "we are"),
    ("they're", "they are"),
    ("can't|cant|cannot|am unable to|am not able to", "can not"),
    ("won't", "will not"),
    ("don't|dont", "do not"),
    ("doesn't|doesnt", "does not"),
    ("didn't|didnt", "did not"),
    ("isn't|isnt", "is not"),
    ("aren't", "are not"),
    ("wasn't", "was not"),
    ("haven't", "have not"),
    ("hasn't", "has not"),
    ("shouldn't", "should not"),
    ("are there in", "are in"),
    ("are there on", "are on"),
    ("check whether", "check if"),
    ("how frequently", "how often"),
    ("an", "a"),
    ("two", "2"),
    ("three", "3"),
    ("four", "4"),
    ("five", "5"),
    ("six", "6"),
    ("seven", "7"),
    ("eight", "8"),
    ("nine", "9"),
    ("ten", "10"),
    ("how large", "how big"),
    ("largest", "biggest"),
    ("closest", "nearest"),
    ("quickest", "fastest"),
    ("difficult to", "hard to"),
    ("dangers of", "risks of"),
    ("advantages of", "benefits of"),
    ("drawbacks of|downsides of", "disadvantages of"),
    ("typically|normally", "usually"),
    ("colour", "color"),
    ("favourite", "favorite"),
    ("centre", "center"),
    ("behaviour", "behavior"),
    ("litres", "liters"),
    ("metres", "meters"),
    ("kilometres", "kilometers"),
    ("summarise", "summarize"),
    ("analyse", "analyze"),
    ("organise", "organize"),
    ("e-mail", "email"),
];

pub(super) const OPENINGS: Rewrites = &[
    ("how do i|how can i|how could i|how should i|how would i|how does one|how can one", "how to"),
    ("what are the steps to|what is the way to", "how to"),
    ("where do i|where could i", "where can i"),
    ("what do i do|what can i do", "what should i do"),
    ("could i|may i|is it possible to|is it possible for me to", "can i"),
    ("i would like to|i wish to", "i want to"),
    ("what time does", "when does"),
    ("what are the causes of|what is the cause of", "what causes"),
    ("what is the definition of|give me the definition of", "define"),
    ("give me a summary of|write a summary of|provide a summary of|sum up", "summarize"),
    ("what can you tell me about|what do you know about", "tell me about"),
    ("tell me the|list the|what are the|which is the|which are the", "what is the"),
    ("give me some|provide me with|provide|i need some", "give me"),
    ("write me", "write"),
];

/// Synonyms only as the main verb of a request: elsewhere "remove" and "delete" may name two functions.
pub(super) const VERBS: Rewrites = &[
    ("make a", "create a"),
    ("compose a|draft a", "write a"),
    ("remove", "delete"),
    ("repair", "fix"),
    ("purchase", "buy"),
    ("pick a", "choose a"),
    ("suggest", "recommend"),
    ("compute|work out", "calculate"),
    ("begin", "start"),
    ("describe", "explain"),
    ("turn on|switch on", "enable"),
    ("turn off|switch off", "disable"),
];

pub(super) const BEFORE_VERB: Phrases = "how to|where can i|can i|i want to|help me";
