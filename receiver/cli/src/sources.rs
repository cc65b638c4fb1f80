//! Opens what `report` and `top` are given: files, histories and running agents.

use std::ffi::OsString;
use std::io::{ErrorKind, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::Uri;
use stacktap_formats::Recording;
use stacktap_history::{DEFAULT_DIRECTORY, Snapshot};
use stacktap_model::clean_text;
use stacktap_query::{Error, Result, Source, words};

use crate::config::variable;

/// So that the token need not be among a command's arguments, which every user can read.
const TOKEN_VARIABLE: &str = "STACKTAP_TOKEN";
const ANSWER_TIME: Duration = Duration::from_secs(15);
/// The agent ends a connection sooner.
const TRANSFER_TIME: Duration = Duration::from_secs(130);

#[derive(Clone)]
pub enum Origin {
    ThisHost,
    Path(PathBuf),
    Agent(String),
}

impl From<OsString> for Origin {
    fn from(text: OsString) -> Self {
        match text.to_str().filter(|text| text.starts_with("http://") || text.starts_with("https://")) {
            Some(url) => Self::Agent(url.into()),
            None => Self::Path(text.into()),
        }
    }
}

impl Origin {
    pub fn open(&self, range: &Range<u64>) -> Result<Source> {
        match self {
            Self::ThisHost => history(Path::new(DEFAULT_DIRECTORY)),
            Self::Path(path) if path.is_dir() => history(path),
            Self::Path(path) => Ok(Source::File(read_file(path)?.into())),
            Self::Agent(url) => agent(url, range),
        }
    }
}

pub fn read_file(path: &Path) -> Result<Recording> {
    Recording::read(path).map_err(|error| Error::Source(path.display().to_string(), error.to_string()))
}

fn history(folder: &Path) -> Result<Source> {
    let name = folder.display().to_string();
    let snapshot = Snapshot::open(folder).map_err(|error| {
        let remedy = match &error {
            stacktap_history::Error::Missing => "; the `viewer` exporter of `stacktap run` keeps one",
            stacktap_history::Error::Io(error) if error.kind() == ErrorKind::PermissionDenied => {
                "; only its owner can read it"
            }
            _ => "",
        };
        Error::Source(name.clone(), format!("{error}{remedy}"))
    })?;
    Ok(Source::History(name, snapshot))
}

/// Takes the URL of the page, or that of the API.
fn agent(url: &str, range: &Range<u64>) -> Result<Source> {
    let url = url.split('#').next().unwrap_or_default();
    let (address, query) = url.split_once('?').unwrap_or((url, ""));
    // A message must not repeat the token.
    let failure = |cause: String| Error::Source(address.into(), cause);
    address.parse::<Uri>().map_err(|error| failure(error.to_string()))?;
    let mut token = variable(TOKEN_VARIABLE);
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        (key == "token")
            .then_some(())
            .ok_or_else(|| failure(format!("give {key:?} as an option, not in the URL")))?;
        token = Some(value.into());
    }
    let token =
        token.ok_or_else(|| failure(format!("it needs its token, as ?token= or in {TOKEN_VARIABLE}")))?;

    let mut options =
        stacktap_binary::http_options().http_status_as_error(false).max_redirects(0).proxy(None);
    options = options.timeout_connect(Some(ANSWER_TIME)).timeout_recv_response(Some(ANSWER_TIME));
    let client = ureq::Agent::from(options.timeout_recv_body(Some(TRANSFER_TIME)).build());
    let root = address.trim_end_matches('/').trim_end_matches("/api/v1/profile");
    let times = [("from", range.start), ("to", range.end)]
        .map(|(key, time)| (key, words::timestamp(time).to_string()));
    let request = client
        .get(format!("{root}/chunks"))
        .query_pairs(times)
        .header("authorization", format!("Bearer {token}"));
    let response = request.call().map_err(|error| failure(error.to_string()))?;
    let (status, body) = (response.status(), response.into_body().into_reader());
    if status.is_success() {
        return Ok(Source::Chunks(address.into(), Box::new(body)));
    }
    let mut message = Vec::new();
    let _ = body.take(200).read_to_end(&mut message);
    Err(failure(format!("{status}: {}", clean_text(message.trim_ascii()))))
}
