/// An image reference: `registry:5000/shop/cart:1.2@sha256:…`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Image(pub Box<str>);

impl Image {
    /// The name, the tag and the digest. A bare image id has none of them.
    fn parts(&self) -> [Option<&str>; 3] {
        if self.0.is_empty() || self.0.starts_with("sha256:") {
            return [None; 3];
        }
        let (rest, digest) =
            self.0.split_once('@').map_or((&*self.0, None), |(rest, digest)| (rest, Some(digest)));
        match rest.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((name, tag)) => [Some(name), Some(tag), digest],
            None => [Some(rest), None, digest],
        }
    }

    pub fn name(&self) -> Option<&str> {
        self.parts()[0]
    }

    /// A reference with neither a tag nor a digest means `latest`.
    pub fn tag(&self) -> Option<&str> {
        match self.parts() {
            [Some(_), None, None] => Some("latest"),
            [_, tag, _] => tag,
        }
    }

    /// As the semantic conventions derive `service.version`.
    pub fn version(&self) -> Option<String> {
        match self.parts() {
            [_, Some(tag), Some(digest)] => Some(format!("{tag}@{digest}")),
            [_, tag, digest] => digest.or(tag).map(String::from),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Image;

    #[test]
    fn references_are_taken_apart() {
        for (reference, name, tag, version) in [
            ("cart", Some("cart"), Some("latest"), None),
            ("host:5000/shop/cart", Some("host:5000/shop/cart"), Some("latest"), None),
            ("host:5000/cart:1.2", Some("host:5000/cart"), Some("1.2"), Some("1.2")),
            ("cart:1.2@sha256:ab", Some("cart"), Some("1.2"), Some("1.2@sha256:ab")),
            ("cart@sha256:ab", Some("cart"), None, Some("sha256:ab")),
            ("sha256:ab", None, None, None),
        ] {
            let image = Image(reference.into());
            assert_eq!(
                (image.name(), image.tag(), image.version().as_deref()),
                (name, tag, version),
                "{reference}"
            );
        }
    }
}
