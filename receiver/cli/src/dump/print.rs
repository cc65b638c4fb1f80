//! A snapshot as text and as JSON.

use std::fmt;

use serde_json::{Value, json};

use super::snapshot::{Call, Place, Process, Snapshot};

const NAMED_THREADS: usize = 8;

impl Snapshot<'_> {
    pub fn json(&self) -> Value {
        let process = |(pid, Process { resource, threads, tasks }): (&u32, &Process<'_>)| {
            let attributes = resource.attributes.iter().filter(|attribute| !attribute.is_label);
            let threads = threads.iter().map(|(place, members)| {
                let mut group = place.json(members.len() as u64);
                group["members"] =
                    members.iter().map(|(id, name)| json!({ "id": id, "name": name })).collect();
                group
            });
            json!({
                "pid": pid,
                "name": resource.name,
                "attributes": Value::from_iter(attributes.map(|attribute| (&*attribute.key, attribute.value.to_string()))),
                "threads": Value::from_iter(threads),
                "tasks": Value::from_iter(tasks.iter().map(|(place, count)| place.json(*count))),
            })
        };
        json!({ "processes": Value::from_iter(self.processes.iter().map(process)) })
    }
}

impl Place<'_> {
    fn json(&self, count: u64) -> Value {
        let known = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let call = |&Call { function, file, line, module, kind }: &Call<'_>| json!({ "function": function, "file": known(file), "line": (line > 0).then_some(line), "module": known(module), "kind": kind });
        json!({
            "count": count,
            "state": self.state,
            "wait": self.wait,
            "labels": Value::from_iter(self.labels.iter().copied()),
            "stack": Value::from_iter(self.stack.iter().map(call)),
        })
    }

    fn write(&self, subject: &str, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{subject}: {}", self.state)?;
        self.wait.iter().try_for_each(|wait| write!(out, " ({wait})"))?;
        self.labels.iter().try_for_each(|(key, value)| write!(out, ", {key}={value}"))?;
        for &Call { function, file, line, module, .. } in &self.stack {
            write!(out, "\n    {function}")?;
            match (file, line) {
                ("", _) if module.is_empty() || function.starts_with(module) => Ok(()),
                ("", _) => write!(out, "  {module}"),
                (_, 0) => write!(out, "  {file}"),
                _ => write!(out, "  {file}:{line}"),
            }?;
        }
        out.write_str(if self.stack.is_empty() { "\n    [no stack]\n\n" } else { "\n\n" })
    }
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Snapshot<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (pid, Process { resource, threads, tasks }) in &self.processes {
            let thread_count =
                counted(threads.iter().map(|(_, members)| members.len() as u64).sum(), "thread");
            write!(out, "Process {pid} ({}): {thread_count}", resource.name)?;
            if !tasks.is_empty() {
                write!(out, ", {}", counted(tasks.iter().map(|(_, count)| count).sum(), "suspended task"))?;
            }
            writeln!(out, "\n")?;
            for (place, members) in threads {
                let mut names: Vec<_> =
                    members.iter().take(NAMED_THREADS).map(|(id, name)| format!("{id} ({name})")).collect();
                names.extend((members.len() > NAMED_THREADS).then(|| "…".into()));
                let subject =
                    if members.len() == 1 { "Thread".into() } else { format!("{} threads,", members.len()) };
                place.write(&format!("{subject} {}", names.join(", ")), out)?;
            }
            tasks.iter().try_for_each(|(place, count)| place.write(&counted(*count, "task"), out))?;
        }
        Ok(())
    }
}
