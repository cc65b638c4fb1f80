//! Base images for the private Docker daemon, made of this machine's files in place of a registry's.

use crate::docker::Docker;
use crate::process::{run, shell};
use crate::{built, repository};

impl Docker {
    pub const PYTHON_IMAGE: &str = "example.invalid/python";
    pub const RUBY_IMAGE: &str = "example.invalid/ruby";
    pub const CERTIFICATES_IMAGE: &str = "example.invalid/certificates";

    /// With the modules that the demo needs.
    pub fn import_python(&self) {
        let modules = "/usr/bin/python3 -c 'import encodings.idna, http.server, json, random, sys; \
                       print(*(getattr(module, \"__file__\", None) or \"\" for module in sys.modules.values()))'";
        self.import(Self::PYTHON_IMAGE, &format!("/usr/bin/python3 $({modules})"));
    }

    pub fn import_ruby(&self) {
        let features = "/usr/bin/ruby --disable-gems -rsocket -e 'puts $LOADED_FEATURES.grep(%r{^/})'";
        self.import(Self::RUBY_IMAGE, &format!("/usr/bin/ruby $({features})"));
    }

    pub fn import_certificates(&self) {
        self.import(Self::CERTIFICATES_IMAGE, "/etc/ssl/certs/ca-certificates.crt");
    }

    /// Builds `docker/Dockerfile`'s image of the agent, under each of these names.
    pub fn build_agent(&self, names: &[&str]) {
        self.import_certificates();
        shell(&format!("mkdir context; cp {} context", built("release/stacktap")));
        run(Self::tool(&["docker", "build", "--network=none", "--target=stacktap", "context", "--file"])
            .arg(repository().join("docker/Dockerfile"))
            .arg(format!("--build-arg=CERTIFICATES_IMAGE={}", Self::CERTIFICATES_IMAGE))
            .args(names.iter().map(|name| format!("--tag={name}"))));
    }

    /// `files` is expanded by the shell. Their libraries come with them.
    fn import(&self, name: &str, files: &str) {
        shell(&format!(
            "set -- {files}; mkdir -p base/tmp; \
             cp --parents -L \"$@\" $(printf '%s\\n' \"$@\" | grep -E '/bin/|\\.so$' | xargs -r ldd | grep -o '\t.*' | grep -o '/[^ ]*' | sort -u) base; \
             tar -C base -cf base.tar .; rm -r base"
        ));
        self.cli(&["import", "base.tar", name]);
    }
}
