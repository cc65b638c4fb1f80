//! The attributes of a sampled process.

use stacktap_model::{Attribute, Resource};

/// How finely samples are told apart, and so how many series a backend must keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupBy {
    #[default]
    Service,
    Process,
    Thread,
}

pub struct Owner {
    pub pid: u32,
    pub name: String,
    /// Kernel threads have none.
    pub executable: Option<String>,
}

impl Owner {
    pub fn resource(&self, group_by: GroupBy, shared: &[Attribute]) -> Resource {
        let program = match &self.executable {
            Some(path) => path.rsplit('/').next(),
            // `kworker/u8:2` and its like would each be a service.
            None => self.name.split('/').next(),
        };
        let program = program.unwrap_or_default();
        let mut attributes = vec![
            Attribute::text("service.name", format!("unknown_service:{program}")),
            Attribute::text("process.executable.name", program),
        ];
        attributes
            .extend(self.executable.as_ref().map(|path| Attribute::text("process.executable.path", path)));
        let name = if group_by == GroupBy::Service { program } else { &self.name };
        attributes
            .extend((group_by != GroupBy::Service).then(|| Attribute::integer("process.pid", self.pid)));

        let mut resource = Resource { name: name.into(), attributes };
        shared.iter().for_each(|attribute| resource.insert(attribute.clone()));
        resource
    }
}
