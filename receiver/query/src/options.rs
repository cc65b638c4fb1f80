//! The options of a question. They are both the flags of the commands and the parameters of the API.

use std::path::Path;
use std::str::FromStr;

use clap::{Args, CommandFactory, FromArgMatches, Parser, ValueEnum};
use regex_lite::Regex;
use wildmatch::WildMatch;

use crate::{Error, Moment, Result};

/// Which samples count, and which of their frames.
#[derive(Args, Clone, Debug, Default)]
pub struct Filter {
    /// The profile type, such as cpu, off_cpu, or wall for the sum of both
    #[arg(long = "type", value_name = "TYPE")]
    pub event: Option<String>,
    /// Only the samples whose attribute matches. Repeated, every KEY must match one of its globs
    #[arg(long = "where", value_name = "KEY=GLOB")]
    pub conditions: Vec<Condition>,
    /// Only the stacks that have a function whose name matches; may be repeated
    #[arg(long = "match", value_name = "REGEX", value_parser = Regex::new)]
    pub patterns: Vec<Regex>,
    /// 15m (ago), 03:00, or RFC 3339
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub from: Option<Moment>,
    /// As --from
    #[arg(long, value_name = "TIME", allow_hyphen_values = true)]
    pub to: Option<Moment>,
    /// Which frames of each stack to show
    #[arg(long, default_value = "all")]
    pub frames: Frames,
    /// In a table, also count the time spent waiting for work
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub idle: Option<bool>,
}

#[derive(Parser, Clone, Debug, Default)]
pub struct Question {
    #[command(flatten)]
    pub filter: Filter,
    /// function, line, file, or an attribute such as service.name [default: function]
    #[arg(long, value_name = "WHAT")]
    pub by: Option<By>,
    /// List who calls this function; `*` stands for any text
    #[arg(long, value_name = "FUNCTION")]
    pub callers: Option<Callee>,
    /// The most rows to list, or 0 for all [default: 20 as text, and all as JSON]
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// [default: by FILE's ending, or text]
    #[arg(long)]
    pub format: Option<Format>,
}

impl Question {
    pub fn of_parameters(parameters: impl Iterator<Item = (String, String)>) -> Result<Self> {
        let command = Self::command().no_binary_name(true).disable_help_flag(true);
        let matches = command.try_get_matches_from(parameters.map(|(key, value)| format!("--{key}={value}")));
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|error| {
            let message = error.to_string();
            let cause = message.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            Error::Question(cause.replace("'--", "'").replace("argument", "parameter"))
        })
    }

    pub fn shapes_a_table(&self) -> bool {
        self.by.is_some() || self.callers.is_some() || self.limit.is_some()
    }
}

#[derive(Clone, Debug)]
pub struct Condition {
    pub key: String,
    /// `None` asks for the samples that lack the attribute.
    pub(crate) pattern: Option<Pattern>,
}

/// A glob, or a text that is taken as it is.
#[derive(Clone, Debug)]
pub(crate) enum Pattern {
    Glob(WildMatch),
    Exact(String),
}

impl Pattern {
    pub fn matches(&self, text: &str) -> bool {
        match self {
            Self::Glob(glob) => glob.matches(text),
            Self::Exact(exact) => exact == text,
        }
    }
}

impl Condition {
    pub fn exactly(key: &str, value: Option<&str>) -> Self {
        Self { key: key.into(), pattern: value.map(|value| Pattern::Exact(value.into())) }
    }
}

impl FromStr for Condition {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        let pair = text
            .split_once('=')
            .map(|(key, glob)| (key.trim(), glob.trim()))
            .filter(|pair| !pair.0.is_empty());
        let (key, glob) = pair.ok_or("expected KEY=GLOB, such as service.name=cart")?;
        Ok(Self { key: key.into(), pattern: (!glob.is_empty()).then(|| Pattern::Glob(WildMatch::new(glob))) })
    }
}

#[derive(Clone, Debug)]
pub struct Callee {
    pub(crate) text: String,
    pub(crate) name: Pattern,
    pub(crate) file: Option<String>,
}

impl Callee {
    pub fn exactly(name: &str, file: &str) -> Self {
        Self { text: name.into(), name: Pattern::Exact(name.into()), file: Some(file.into()) }
    }
}

impl From<&str> for Callee {
    fn from(text: &str) -> Self {
        Self { text: text.into(), name: Pattern::Glob(WildMatch::new(text)), file: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub enum Frames {
    #[default]
    All,
    /// Only those of Python, Ruby, Java, JavaScript and the like
    Script,
    /// All others
    Native,
}

/// What a row of a table stands for.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum By {
    #[default]
    Function,
    Line,
    File,
    Attribute(String),
}

impl From<&str> for By {
    fn from(text: &str) -> Self {
        [Self::Function, Self::Line, Self::File]
            .into_iter()
            .find(|by| by.name() == text)
            .unwrap_or(Self::Attribute(text.into()))
    }
}

impl By {
    pub fn name(&self) -> &str {
        match self {
            Self::Function => "function",
            Self::Line => "line",
            Self::File => "file",
            Self::Attribute(key) => key,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Folded,
    Pprof,
    Otlp,
    Html,
    Speedscope,
}

impl Format {
    /// A format's first is its usual one.
    const ENDINGS: [(&str, Self); 10] = [
        (".speedscope.json", Self::Speedscope),
        (".speedscope", Self::Speedscope),
        (".txt", Self::Text),
        (".json", Self::Json),
        (".folded", Self::Folded),
        (".pb.gz", Self::Pprof),
        (".pprof", Self::Pprof),
        (".pb", Self::Pprof),
        (".otlp", Self::Otlp),
        (".html", Self::Html),
    ];

    pub fn of(path: &Path) -> Option<Self> {
        Self::ENDINGS.iter().find(|(ending, _)| path.to_string_lossy().ends_with(ending)).map(|found| found.1)
    }

    pub fn ending(self) -> &'static str {
        Self::ENDINGS.iter().find(|(_, format)| *format == self).expect("each format has an ending").0
    }

    pub fn is_table(self) -> bool {
        matches!(self, Self::Text | Self::Json)
    }

    pub fn media_type(self) -> &'static str {
        match self {
            Self::Text | Self::Folded => "text/plain; charset=utf-8",
            Self::Json | Self::Speedscope => "application/json",
            Self::Pprof | Self::Otlp => "application/octet-stream",
            Self::Html => "text/html; charset=utf-8",
        }
    }
}
