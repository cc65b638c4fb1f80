//! The viewer's page, as a reader sees it in the [`Browser`].

use serde_json::json;

use crate::browser::Browser;
use crate::process::Running;

/// A frame on the canvas.
#[derive(Clone, Debug)]
pub struct DrawnFrame {
    pub name: String,
    pub middle: [f64; 2],
    /// As a part of the graph's width.
    pub width: f64,
    /// Red, green and blue, read from the canvas.
    pub colour: [u8; 3],
}

impl Browser {
    /// The frames that are in sight, row by row.
    pub fn frames(&mut self) -> Vec<DrawnFrame> {
        let script = "{
            const canvas = document.querySelector('#flame'), area = canvas.getBoundingClientRect();
            const { scrollTop } = document.querySelector('#scroller'), { func, functions } = app.flame.scene.graph.tree;
            const pixels = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height).data;
            app.flame.rows.flat().flatMap(({ node, x, width, row }) => {
                const top = row * ROW_HEIGHT - scrollTop, middle = x + width / 2;
                if (node < 0 || top < 0 || top + ROW_HEIGHT > area.height) return [];
                const pixel = 4 * ((top + 2) * canvas.width + Math.floor(middle));
                const point = [area.x + middle, area.y + top + ROW_HEIGHT / 2];
                return [[functions[func[node]].name, point, width / area.width, [...pixels.slice(pixel, pixel + 3)]]];
            })
        }";
        let frames: Vec<_> = serde_json::from_value(self.evaluate(script)).unwrap();
        frames
            .into_iter()
            .map(|(name, middle, width, colour)| DrawnFrame { name, middle, width, colour })
            .collect()
    }

    /// The widest of that name.
    pub fn frame(&mut self, name: &str) -> DrawnFrame {
        let frames = self.frames();
        let widest =
            frames.iter().filter(|frame| frame.name == name).max_by(|a, b| a.width.total_cmp(&b.width));
        widest.unwrap_or_else(|| panic!("no frame {name} in {frames:?}")).clone()
    }

    pub fn has_frame(&mut self, name: &str) -> bool {
        self.frames().iter().any(|frame| frame.name == name)
    }

    pub fn tooltip_of(&mut self, name: &str) -> String {
        let frame = self.frame(name);
        self.hover(frame.middle);
        self.text("#tooltip")
    }

    /// The self and total figures in a function's row of the table: shares, or changes of them.
    pub fn figures_of(&mut self, name: &str) -> [f64; 2] {
        let script = format!(
            "[...[...document.querySelectorAll('tbody tr')].find((row) => row.cells[0].textContent == {}).querySelectorAll('.share')]\
             .map((cell) => parseFloat(cell.textContent.replace('−', '-').replace(/[<>]/, '')))",
            json!(name)
        );
        serde_json::from_value(self.evaluate(&script)).unwrap()
    }
}

impl Running {
    /// Waits for the URL that `view`, `diff` or the `viewer` exporter prints.
    pub fn viewer_url(&mut self) -> String {
        self.wait_for_output("/?token=");
        self.output().split_whitespace().find(|word| word.contains("/?token=")).unwrap().into()
    }
}
