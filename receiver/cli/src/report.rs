//! `stacktap report`: a table of some profiles, or the profiles in another format.

use std::path::PathBuf;
use std::process::ExitCode;

use stacktap_query::{Answer, Format, Query, Question};

use crate::output::Output;
use crate::process;
use crate::sources::Origin;

#[derive(clap::Args)]
pub struct Arguments {
    /// A file, a history's folder or an agent's URL; several are merged [default: this host's history]
    #[arg(value_name = "SOURCE")]
    sources: Vec<Origin>,
    #[command(flatten)]
    question: Question,
    /// The file to write
    #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
    output: PathBuf,
}

pub fn report(Arguments { sources, question, output }: &Arguments) -> anyhow::Result<ExitCode> {
    let format = Output::format_of(output, question.format, Format::Text)?;
    let (query, output) = (Query::new(&question.filter)?, Output::prepare(output, format, None)?);
    let origins = if sources.is_empty() { &[Origin::ThisHost][..] } else { sources };
    let answer =
        query.answer(question, format, &mut origins.iter().map(|origin| origin.open(&query.range)))?;
    if matches!(&answer, Answer::Profile(profile) if profile.samples.is_empty()) {
        process::say("There are no such samples, so the profile is empty.");
    }
    output.write(&answer)?;
    Ok(ExitCode::SUCCESS)
}
