//! stacktap on a pseudo-terminal, and the screen that a user would see.

use crate::{Running, built, command, wait_until};

const ROWS: u16 = 24;
const COLUMNS: u16 = 120;

pub struct Terminal(pub Running);

impl Terminal {
    /// When stacktap has ended, the terminal's settings are printed.
    pub fn start(arguments: &str) -> Self {
        let binary = built("release/stacktap");
        let script = format!(
            "stty rows {ROWS} cols {COLUMNS}; {binary} {arguments}; status=$?; stty -a; exit $status"
        );
        Self(Running::start(command(&["script", "-qefc", &script, "/dev/null"]).env("TERM", "xterm")))
    }

    fn parser(&self) -> vt100::Parser {
        let mut parser = vt100::Parser::new(ROWS, COLUMNS, 0);
        parser.process(self.0.output().as_bytes());
        parser
    }

    pub fn screen(&self) -> String {
        self.parser().screen().rows(0, COLUMNS).collect::<Vec<_>>().join("\n")
    }

    /// Returns the first screen of which the condition holds.
    #[track_caller]
    pub fn wait_for(&mut self, what: &str, condition: impl Fn(&str) -> bool) -> String {
        let mut screen = String::new();
        wait_until(what, || {
            let is_alive = self.0.is_alive();
            let before = std::mem::replace(&mut screen, self.screen());
            if screen != before {
                println!("{screen}");
            }
            assert!(is_alive || condition(&screen), "it has ended before {what}");
            condition(&screen)
        });
        screen
    }

    #[track_caller]
    pub fn wait_for_text(&mut self, text: &str) -> String {
        self.wait_for(text, |screen| screen.contains(text))
    }

    /// Checks that stacktap ends well, and leaves the terminal as it found it.
    pub fn finish(mut self) {
        let (status, screen) = (self.0.wait(), self.screen());
        let is_restored = !self.parser().screen().alternate_screen() && !self.parser().screen().hide_cursor();
        assert!(
            status.success() && is_restored && screen.split_whitespace().any(|word| word == "icanon"),
            "{screen}"
        );
    }
}
