//! Draws the view.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Paragraph, Row, Table, Wrap};
use stacktap_model::clean_text;
use stacktap_query::{Frames, words};

use super::view::{Subject, View};

const KEYS: &str = "Enter open  Esc back  / search  p pause  a all functions  f frames  t type  q quit";

pub fn draw(frame: &mut Frame<'_>, view: &mut View, is_live: bool) {
    let heights = [Constraint::Length(2), Constraint::Fill(1), Constraint::Length(2), Constraint::Length(1)];
    let [head, body, detail, foot] = Layout::vertical(heights).areas(frame.area());
    let heading = match view.problems.iter().flatten().next() {
        Some(problem) => Line::from(clean_text(problem.as_bytes())).red(),
        None => Line::from(view.table.heading()),
    };
    frame.render_widget(Paragraph::new(vec![title(view, is_live), heading]), head);
    let selected = draw_rows(frame, view, body);
    // A long name is cut in its row, so it is repeated here.
    frame.render_widget(Paragraph::new(selected).wrap(Wrap { trim: false }).dim(), detail);
    let search = &view.level().search;
    let footer = match view.is_searching {
        true => Line::from(format!("/{search}▏")),
        false if !search.is_empty() => Line::from(vec![format!("/{search}  ").into(), KEYS.dim()]),
        false => Line::from(KEYS).dim(),
    };
    frame.render_widget(footer, foot);
}

fn title(view: &View, is_live: bool) -> Line<'static> {
    let state = match view.problems[0] {
        _ if view.is_paused => " paused ".black().on_yellow(),
        Some(_) => " stale ".white().on_red(),
        None if is_live => " live ".black().on_green(),
        None => " saved ".reversed(),
    };
    let frames = match view.filter.frames {
        Frames::All => "",
        Frames::Script => " script frames:",
        Frames::Native => " native frames:",
    };
    let steps = view.levels.iter().map(|level| match &level.subject {
        Subject::Services => "services".into(),
        Subject::Functions(None) => "all functions".into(),
        Subject::Functions(Some((_, service))) => format!("functions of {}", service.name),
        Subject::Callers(function) => format!("callers of {}", function.name),
    });
    let steps: Vec<_> = steps.skip(view.levels.len().saturating_sub(3)).collect();
    Line::from(vec![state, format!("{frames} {}", steps.join(" › ")).bold()])
}

/// Returns the whole name of the selected row.
fn draw_rows(frame: &mut Frame<'_>, view: &mut View, area: Rect) -> String {
    let page = usize::from(area.height).saturating_sub(1).max(1);
    let ((rows, position), table) = (view.rows(), &view.table);
    let offset = view.level().offset.clamp(position.saturating_sub(page - 1), position);
    let shown = if table.has_own_amounts() { 0 } else { 1 };
    let line = |sums: [String; 2], name: Line<'static>| {
        Row::new(sums.into_iter().skip(shown).map(|sum| Line::from(sum).right_aligned()).chain([name]))
    };
    let sum =
        |amount| format!("{}{:>7}", words::amount(amount, table.unit), words::share(table.share(amount)));
    let lines = rows.iter().enumerate().skip(offset).take(page).map(|(index, row)| {
        let name = Line::from(vec![Span::from(format!("{}  ", row.label.name)), row.label.place().dim()]);
        let style = if index == position { Style::new().reversed() } else { Style::new() };
        line([sum(row.own.amount), sum(row.total.amount)], name).style(style)
    });
    let widths = [Constraint::Length(16), Constraint::Length(16), Constraint::Fill(1)];
    let header = line(["self".into(), "total".into()], table.subject().into()).bold();
    frame.render_widget(Table::new(lines, &widths[shown..]).header(header).column_spacing(2), area);

    let selected = match rows.get(position) {
        Some(row) => format!("{}  {}", row.label.name, row.label.place()),
        None if table.rows.is_empty() => String::new(),
        None => "Nothing matches the search.".into(),
    };
    (view.page, view.level_mut().offset) = (page, offset);
    selected
}
