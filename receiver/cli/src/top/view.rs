//! What the user has chosen, and the rows that follow from it.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use stacktap_formats::Recording;
use stacktap_model::Profile;
use stacktap_query::{By, Callee, Condition, Filter, Frames, Label, Query, Result, Row, Source, Table};

const SERVICE: &str = "service.name";

#[derive(Clone, PartialEq)]
pub enum Subject {
    Services,
    /// Of one value of an attribute, or of all.
    Functions(Option<(&'static str, Label)>),
    Callers(Label),
}

pub struct Level {
    pub subject: Subject,
    pub search: String,
    /// The selection follows its row as the rows change places. Until a key moves it, it is on the first.
    selected: Option<Label>,
    /// The first row on the screen.
    pub offset: usize,
}

impl Level {
    fn of(subject: Subject) -> Self {
        Self { subject, search: String::new(), selected: None, offset: 0 }
    }
}

pub struct View {
    pub filter: Filter,
    profile: Profile,
    /// Never empty. The last is shown.
    pub levels: Vec<Level>,
    pub table: Table,
    /// Why the profile is not new, and why there is no table.
    pub problems: [Option<String>; 2],
    pub is_paused: bool,
    pub is_searching: bool,
    /// How many rows the screen has room for.
    pub page: usize,
}

impl View {
    /// The profile has been narrowed by time and attributes already.
    pub fn new(filter: Filter, profile: Profile) -> Self {
        let idle = Some(filter.wants_idle());
        let filter = Filter { from: None, to: None, conditions: Vec::new(), idle, ..filter };
        let (levels, table) = (vec![Level::of(Subject::Services)], Table::default());
        let mut view = Self {
            filter,
            profile,
            levels,
            table,
            problems: [None, None],
            is_paused: false,
            is_searching: false,
            page: 1,
        };
        view.count();
        view
    }

    pub fn update(&mut self, profile: Result<Profile>) {
        self.problems[0] = profile.map(|profile| self.profile = profile).err().map(|error| error.to_string());
        self.count();
    }

    pub fn level(&self) -> &Level {
        self.levels.last().expect("there is always a level")
    }

    pub fn level_mut(&mut self) -> &mut Level {
        self.levels.last_mut().expect("there is always a level")
    }

    /// Other tools' files know no services.
    fn service_key(&self) -> &'static str {
        if self.profile.resources.iter().any(|resource| resource.get(SERVICE).is_some()) {
            SERVICE
        } else {
            "process"
        }
    }

    fn count(&mut self) {
        let mut filter = self.filter.clone();
        filter.conditions.extend(self.levels.iter().find_map(|level| match &level.subject {
            Subject::Functions(Some((key, label))) => {
                Some(Condition::exactly(key, Some(&*label.name).filter(|&name| name != Label::NONE)))
            }
            _ => None,
        }));
        let (by, callee) = match &self.level().subject {
            Subject::Services => (By::from(self.service_key()), None),
            Subject::Functions(_) => (By::Function, None),
            Subject::Callers(Label { name, file, .. }) => (By::Function, Some(Callee::exactly(name, file))),
        };
        let source = Source::File(Recording { title: String::new(), profile: self.profile.clone() }.into());
        let table =
            Query::new(&filter).and_then(|query| query.table(&by, callee.as_ref(), &mut source.alone()));
        self.problems[1] = table.as_ref().err().map(ToString::to_string);
        self.table = table.unwrap_or_default();
    }

    /// The rows that match the search, and the position of the selected one.
    pub fn rows(&self) -> (Vec<&Row>, usize) {
        let Level { search, selected, .. } = self.level();
        let search = search.to_lowercase();
        let matches = |row: &&Row| search.is_empty() || row.label.name.to_lowercase().contains(&search);
        let rows: Vec<_> = self.table.rows.iter().filter(matches).collect();
        let position = rows.iter().position(|row| Some(&row.label) == selected.as_ref());
        (rows, position.unwrap_or(0))
    }

    /// Returns false to quit.
    pub fn press(&mut self, KeyEvent { code, modifiers, .. }: KeyEvent) -> bool {
        let page = self.page as isize;
        match code {
            KeyCode::Char('c') if modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char(_) if modifiers.contains(KeyModifiers::CONTROL) => {}
            KeyCode::Char(letter) if self.is_searching => {
                self.edit_search(|search| search.extend(Some(letter).filter(|letter| !letter.is_control())))
            }
            KeyCode::Backspace if self.is_searching => self.edit_search(|search| _ = search.pop()),
            KeyCode::Enter if self.is_searching => self.is_searching = false,
            KeyCode::Esc if self.is_searching || !self.level().search.is_empty() => {
                self.is_searching = false;
                self.edit_search(String::clear);
            }
            KeyCode::Char('q') => return false,
            KeyCode::Char('/') => self.is_searching = true,
            KeyCode::Char('p' | ' ') => self.is_paused = !self.is_paused,
            KeyCode::Up | KeyCode::Char('k') => self.step(-1),
            KeyCode::Down | KeyCode::Char('j') => self.step(1),
            KeyCode::PageUp => self.step(-page),
            KeyCode::PageDown => self.step(page),
            KeyCode::Home => self.step(isize::MIN),
            KeyCode::End => self.step(isize::MAX),
            other => self.change_table(other),
        }
        true
    }

    fn change_table(&mut self, code: KeyCode) {
        self.is_searching = false;
        match code {
            KeyCode::Enter | KeyCode::Right | KeyCode::Char('l') => self.open(),
            KeyCode::Esc | KeyCode::Left | KeyCode::Backspace | KeyCode::Char('h') => {
                self.levels.truncate(self.levels.len().max(2) - 1)
            }
            KeyCode::Char('a') => {
                self.levels = [Subject::Services, Subject::Functions(None)].map(Level::of).into()
            }
            KeyCode::Char('f') => {
                self.filter.frames = match self.filter.frames {
                    Frames::All => Frames::Script,
                    Frames::Script => Frames::Native,
                    Frames::Native => Frames::All,
                }
            }
            KeyCode::Char('t') => {
                let others = &self.table.other_events;
                let next = others.iter().find(|&other| *other > self.table.event).or(others.first());
                self.filter.event = next.cloned();
            }
            _ => return,
        }
        self.count();
    }

    fn edit_search(&mut self, edit: impl FnOnce(&mut String)) {
        let level = self.level_mut();
        edit(&mut level.search);
        (level.selected, level.offset) = (None, 0);
    }

    fn step(&mut self, distance: isize) {
        let (rows, position) = self.rows();
        let row = rows.get(position.saturating_add_signed(distance)).or(rows.last());
        self.level_mut().selected = row.map(|row| row.label.clone());
    }

    fn open(&mut self) {
        self.step(0);
        let Some(label) = self.level().selected.clone() else { return };
        let subject = match self.level().subject {
            Subject::Services => Subject::Functions(Some((self.service_key(), label))),
            _ => Subject::Callers(label),
        };
        self.levels.push(Level::of(subject));
    }
}

#[cfg(test)]
mod tests {
    use stacktap_model::{Attribute, Wait};

    use super::*;

    #[test]
    fn a_condition_on_the_wait_brings_idle_time_back() {
        let mut profile = Recording::decode("p.folded", b"shop;[off_cpu];poll 7").unwrap().profile;
        profile.resources[0].attributes.push(Attribute::label(Wait::KEY, "idle"));
        let rows = |filter| View::new(filter, profile.clone()).table.rows.len();
        let conditions = vec![Condition::exactly(Wait::KEY, Some("idle"))];
        assert_eq!([Filter::default(), Filter { conditions, ..Filter::default() }].map(rows), [0, 1]);
    }
}
