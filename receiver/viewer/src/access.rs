//! Who may see the profiles: a client that has the token, and that asked for this server by one of its own
//! names. The second check stops DNS rebinding attacks from other sites.

use std::net::IpAddr;

use http::header::{AUTHORIZATION, HOST};
use http::uri::Authority;
use http::{Request, StatusCode};
use sha2::{Digest, Sha256};

pub struct Access {
    /// Digests are compared rather than tokens, so the time of a comparison reveals nothing about the token.
    token_digest: Vec<u8>,
    hosts: Vec<String>,
}

pub type Refusal = (StatusCode, &'static str);

pub fn random_token() -> Result<String, getrandom::Error> {
    let mut bytes = [0; 16];
    getrandom::getrandom(&mut bytes)?;
    Ok(hex::encode(bytes))
}

pub fn parameter<B>(request: &Request<B>, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(request.uri().query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
}

impl Access {
    pub fn new(token: &str, hosts: Vec<String>) -> Self {
        Self { token_digest: Sha256::digest(token).to_vec(), hosts }
    }

    /// `local` is the address that the client connected to.
    pub fn check<B>(&self, request: &Request<B>, local: IpAddr) -> Result<(), Refusal> {
        let mut hosts =
            request.headers().get_all(HOST).iter().map(|host| Authority::try_from(host.as_bytes()));
        let is_ours =
            matches!((hosts.next(), hosts.next()), (Some(Ok(host)), None) if self.is_ours(&host, local));
        if !is_ours || request.uri().authority().is_some_and(|host| !self.is_ours(host, local)) {
            return Err((
                StatusCode::FORBIDDEN,
                "This is not a name of this server. Use localhost, or add the name to allowed_hosts.",
            ));
        }
        let bearer =
            || Some(request.headers().get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("Bearer ")?.into());
        match parameter(request, "token").or_else(bearer) {
            Some(token) if Sha256::digest(&token)[..] == self.token_digest => Ok(()),
            _ => Err((
                StatusCode::UNAUTHORIZED,
                "The token is missing or wrong. Open the whole URL that stacktap printed, with its ?token=.",
            )),
        }
    }

    /// Any port is accepted, since a tunnel has a port of its own.
    fn is_ours(&self, authority: &Authority, local: IpAddr) -> bool {
        let name = authority.host().trim_matches(['[', ']']);
        let is_own_address = |address: IpAddr| address.is_loopback() || address == local.to_canonical();
        let mut names = self.hosts.iter().map(|host| host.trim_matches(['[', ']'])).chain(["localhost"]);
        !authority.as_str().contains('@')
            && (name.parse().is_ok_and(is_own_address) || names.any(|known| known.eq_ignore_ascii_case(name)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(uri: &str, headers: &[(&str, &str)]) -> Option<u16> {
        let request =
            headers.iter().fold(Request::get(uri), |request, (key, value)| request.header(*key, *value));
        let access = Access::new("s3 cret", vec!["node.example".into()]);
        access
            .check(&request.body(()).unwrap(), [192, 0, 2, 1].into())
            .err()
            .map(|(status, _)| status.as_u16())
    }

    #[test]
    fn only_the_servers_own_names_pass() {
        for host in ["localhost", "LOCALHOST:9", "127.0.0.1:7117", "[::1]:1", "192.0.2.1", "Node.example:80"]
        {
            assert_eq!(refusal("/?token=s3%20cret", &[("host", host)]), None, "{host}");
        }
        for host in
            ["other.example", "localhost.example", "127.0.0.1.example", "192.0.2.2", "a@localhost", ""]
        {
            assert_eq!(refusal("/?token=s3%20cret", &[("host", host)]), Some(403), "{host}");
        }
        assert_eq!(refusal("/?token=s3%20cret", &[]), Some(403));
        assert_eq!(
            refusal("/?token=s3%20cret", &[("host", "localhost"), ("host", "other.example")]),
            Some(403)
        );
        assert_eq!(refusal("http://other.example/?token=s3%20cret", &[("host", "localhost")]), Some(403));
    }

    #[test]
    fn only_the_whole_token_passes() {
        let host = ("host", "localhost");
        assert_eq!(refusal("/", &[host, ("authorization", "Bearer s3 cret")]), None);
        for uri in ["/", "/?token=", "/?token=s3", "/?token=s3+crets", "/?a=s3+cret"] {
            assert_eq!(refusal(uri, &[host]), Some(401), "{uri}");
        }
    }
}
